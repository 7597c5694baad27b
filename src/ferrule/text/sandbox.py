"""Jinja as transformers sets it up for chat templates, with limits on time and size.

Jinja's sandbox keeps a template away from Python but lets it run for ever. Here a template checks itself as it goes,
which needs no signal and no second process, and so works in any thread on any system.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ferrule.base.errors import Error
from ferrule.text.tokenizer import MAX_CHARACTERS

MAX_SOURCE = 1 << 18
_MAX_WRITTEN = 8 * MAX_CHARACTERS  # text is written again by each macro that it passes through
_ITEM_SIZE = 16  # what an entry of a list counts for, in characters
_MAX_BITS = 1 << 14
_BUDGET = "$budget"  # no template can spell this name


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise _unusable(f"has {len(source):,} characters, and the limit is {MAX_SOURCE:,}")
        environment = _Environment()
        try:
            tree = _AddChecks().visit(environment.parse(source))
            self._compiled = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateError, SyntaxError, RecursionError, MemoryError, ValueError) as error:
            raise _unusable(f"is not valid Jinja ({error})") from None

    def render(self, variables: Mapping[str, Any], seconds: float) -> str:
        """`seconds` is of this thread's processor time, so a busy machine does not use it up."""
        try:
            text = self._compiled.render({**variables, _BUDGET: _Budget(seconds)})
        except Error:
            raise
        except RecursionError:
            raise _unusable("recursed too deeply and was stopped") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise _unusable(f"failed on these messages ({type(error).__name__}: {error})") from None
        _check_size(len(text))
        return text


def _unusable(problem: str) -> Error:
    return Error(
        f"The model's chat template {problem}. "
        "To do without it, write the prompt yourself and use LLM.generate or `ferrule run --raw`."
    )


class _Budget:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.thread_time() + seconds
        self._written = 0

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise _unusable(f"ran for more than {self._seconds:.2g} s and was stopped")

    def write(self, size: int) -> None:
        self._written += size + _ITEM_SIZE
        _check_size(self._written, _MAX_WRITTEN)


def _check_size(size: int, limit: int = MAX_CHARACTERS) -> int:
    if size > limit:
        raise _unusable(f"built more than {MAX_CHARACTERS:,} characters and was stopped")
    return size


def _size(value: Any) -> int:
    """About how long `value` is when written out. An item that is shared counts each time."""
    if isinstance(value, str | bytes):
        return _check_size(len(value))
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, Namespace):
            pending.append(item._Namespace__attrs)
        elif isinstance(item, list | tuple | dict):
            total += _ITEM_SIZE * (len(item) + 1)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
        _check_size(total)
    return total


def _field_widths(pattern: str, arguments: Sequence[Any]) -> int:
    fields = re.findall(r"%[^a-zA-Z%]{0,64}|\{[^{}]*\{?", pattern)
    widths = [int(digits) for field in fields for digits in re.findall(r"\d{1,12}", field)]
    if any("*" in field or field[1:].endswith("{") for field in fields):  # a width that is itself an argument
        widths += [abs(argument) for argument in arguments if isinstance(argument, int)]
    return sum(widths) + len(fields) * max(map(_size, arguments), default=0)


def _widest(arguments: Sequence[Any]) -> int:
    return max((abs(value) if isinstance(value, int) else _size(value) for value in arguments), default=0)


# The filters and methods whose result can dwarf their input: (subject, arguments) -> about how much they would add.
_GROWTH: dict[str, Callable[[Any, Sequence[Any]], int]] = {
    **dict.fromkeys(
        ("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice", "round"),
        lambda subject, arguments: _widest(arguments) * _ITEM_SIZE**2,
    ),
    **dict.fromkeys(
        ("expandtabs", "translate", "wordwrap"), lambda subject, arguments: _size(subject) * _widest(arguments)
    ),
    **dict.fromkeys(("format", "format_map"), lambda subject, arguments: _field_widths(str(subject), arguments)),
    "indent": lambda subject, arguments: (str(subject).count("\n") + 1) * _widest(arguments),
    "join": lambda subject, arguments: len(subject) * _widest(arguments[:1]),
    "replace": lambda subject, arguments: str(subject).count(str(arguments[0])) * _size(arguments[1]),
    "tojson": lambda subject, arguments: (_size(subject) // _ITEM_SIZE + 1) * _widest(arguments),
}


def _measured(items: Iterator[Any]) -> Iterator[Any]:
    total = 0
    for item in items:
        total = _check_size(total + _size(item) + _ITEM_SIZE)
        yield item


def _listed(value: Any) -> Any:
    """An iterator as a list, so that its length is known before it is used."""
    return list(_measured(value)) if isinstance(value, Iterator) else value


def _with_growth_check(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_index = int(hasattr(function, "jinja_pass_arg"))  # Jinja hands some filters its own state first

    @functools.wraps(function)
    def checked(*positional: Any, **named: Any) -> Any:
        listed = [_listed(value) for value in positional]
        _check_size(_GROWTH[name](listed[subject_index], [*listed[subject_index + 1 :], *named.values()]))
        return function(*listed, **named)

    return checked


@jinja2.pass_context
def _checked_value(context: Context, value: Any) -> Any:
    context[_BUDGET].check_time()
    _size(value)
    return _measured(value) if isinstance(value, GeneratorType) else value


@jinja2.pass_context
def _checked_output(context: Context, value: Any) -> Any:
    context[_BUDGET].write(_size(value))
    return value


class _AddChecks(NodeTransformer):
    """Checks each turn of a loop, each value that is built and everything that is written."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)

        def through(name: str, value: nodes.Node) -> nodes.Filter:
            return nodes.Filter(value, name, [], [], None, None, lineno=node.lineno)

        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(through("$value", nodes.Const("")), lineno=node.lineno))
            node.test = node.test and through("$value", node.test)
        elif isinstance(node, nodes.Output):
            node.nodes = [through("$output", child) for child in node.nodes]
        elif isinstance(node, nodes.Filter | nodes.Concat | nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return through("$value", node)
        return node


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and changes nothing in the prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: object) -> NoReturn:
    raise Error(f"The model's chat template refuses these messages: {reason}")


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        # Without `optimized=False`, constant expressions would run while compiling, where nothing is checked.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        self.filters.update({"tojson": _to_json, "$value": _checked_value, "$output": _checked_output})
        for name in _GROWTH.keys() & self.filters.keys():
            self.filters[name] = _with_growth_check(name, self.filters[name])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise _unusable(f"built a number of more than {_MAX_BITS:,} bits and was stopped")
        elif operator == "*":
            _check_size(_size(left) * _widest([right]) + _size(right) * _widest([left]))
        elif operator == "%" and isinstance(left, str):
            _check_size(_field_widths(left, right if isinstance(right, tuple) else [right]))
        return _checked_value(context, super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *positional: Any, **named: Any) -> Any:
        context[_BUDGET].check_time()
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        subject, name = getattr(method, "__self__", None), getattr(method, "__name__", None)
        if isinstance(subject, str | bytes | int) and name in _GROWTH:
            positional = tuple(map(_listed, positional))
            # Jinja passes the variables of the enclosing loop or block under such names.
            arguments = [*positional, *(value for key, value in named.items() if not key.startswith("_"))]
            if name == "join":  # the method and the filter take their operands in opposite orders
                subject, arguments = arguments[0], [subject]
            _check_size(_GROWTH[name](subject, arguments))
        return _checked_value(context, super().call(context, function, *positional, **named))
