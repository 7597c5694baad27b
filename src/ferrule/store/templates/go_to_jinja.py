"""A Go template as a Jinja template that writes what Ollama does. Messages keep their usual form and field names."""

import itertools
import re
from collections import ChainMap

from ferrule.store.templates.go_syntax import Action, Call, Expression, Literal, Node, Path, parse, unsupported

Scope = ChainMap[str, str]  # from "." and each variable to its Jinja

_SAME = "Role Content Thinking Images Function Name Arguments Description Parameters Properties Required Type Enum ID"
_FIELDS = {name: name.lower() for name in _SAME.split()}
_FIELDS |= {"ToolCalls": "tool_calls", "ToolName": "name", "ToolCallID": "tool_call_id", "AnyOf": "anyOf"}
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# Each is added only to a template that calls it. A missing field is `undefined`, and stands for Go's empty value.
_MACROS = {
    "typescript(": """{% macro typescript(p) %}{% if p['anyOf'] %}
        {% for each in p['anyOf'] %}{{ ' | ' if not loop.first else '' }}{{ typescript(each) }}{% endfor %}
        {% else %}{% for kind in ([p['type']] if p['type'] is string else p['type'] or ['']) %}
        {{ ' | ' if not loop.first else '' }}{{ {'integer': 'number', 'array': 'any[]', 'object': 'Record<string, any>'}
        .get(kind, kind if kind in ['string', 'number', 'boolean', 'null'] else 'any') }}{% endfor %}
        {% endif %}{% endmacro %}""",
    "yesterday(": """{% macro yesterday() %}{% set y, m, d = strftime_now('%Y %m %d').split() | map('int') %}
        {% set last = [31, 31, 28 + (y % 4 == 0), 31, 30, 31, 30, 31, 31, 30, 31, 30][m - 1] %}
        {{ '%d-%02d-%02d' % ((y, m, d - 1) if d > 1 else (y - (m == 1), m - 1 or 12, last)) }}{% endmacro %}""",
    "spaced(": """{% macro spaced(all) %}{% for x in all %}
        {{ '' if loop.first or x is string or loop.previtem is string else ' ' }}{{ show(x) }}
        {% endfor %}{% endmacro %}""",
    "show(": """{% macro show(x) %}{% if x is string %}{{ x }}{% elif x is undefined or x is none %}
        {% elif x is sequence and x is not mapping and x[0] is not mapping %}
        {{ '[' }}{% for each in x %}{{ ' ' if not loop.first else '' }}{{ show(each) }}{% endfor %}{{ ']' }}
        {% else %}{{ x | tojson(separators=[',', ':']) }}{% endif %}{% endmacro %}""",
}
# Neighbours of one role become one message, apart from tools' results. The list is copied only where there are any.
_JOINED = """{% set v = namespace(turns=[], done=0, System='', Prompt='', Response='') %}{% for m in messages %}
    {% if not loop.first and m.role == loop.previtem.role and m.role != 'tool' %}
    {% set v.turns = v.turns + messages[v.done:loop.index0] %}{% set v.done = loop.index %}
    {% set v.turns = v.turns[:-1] + [dict(v.turns[-1], content=v.turns[-1].content ~ '\\n\\n' ~ m.content)] %}
    {% endif %}{% endfor %}{% set turns = v.turns + messages[v.done:] %}"""
_WHOLE = """{% set system = messages | selectattr('role', '==', 'system') | map(attribute='content') | join('\\n\\n') %}
    {% set root = dict(settings, System=system, Messages=turns, Response='') %}"""
# A template without .Messages writes one exchange at a time, and the last only as far as its .Response.
_EXCHANGE = "{% set root = dict(settings, System=v.System, Prompt=v.Prompt, Response=v.Response) %}"
_BEFORE_EXCHANGE = """{% for m in turns %}
    {% if m.role == 'system' and v.Prompt or m.role in ['system', 'user'] and v.Response %}"""
_AFTER_EXCHANGE = """{% set v.System = '' %}{% set v.Prompt = '' %}{% set v.Response = '' %}{% endif %}
    {% if m.role == 'system' %}{% set v.System = m.content %}{% elif m.role == 'user' %}{% set v.Prompt = m.content %}
    {% elif m.role == 'assistant' %}{% set v.Response = m.content %}{% endif %}{% endfor %}"""


def to_jinja(source: str) -> str:
    nodes, writer = parse(source), _Writer()
    body = writer.template(nodes)
    if "Messages" in writer.fields:
        body = _one_line(_WHOLE) + body
    else:
        if "Response" not in writer.fields:
            nodes.append(Action(value=Path(".", ["Response"])))
        each, last = _Writer().template(nodes), _Writer(stops_at_response=True).template(nodes)
        body = _one_line(_BEFORE_EXCHANGE) + _EXCHANGE + each + _one_line(_AFTER_EXCHANGE) + _EXCHANGE + last
    # With Phi's markup, a template is handed its tools as JSON in the first message.
    settings = ["Tools=tools or messages[0]['tools']"] if {"Tools", "Messages"} <= writer.fields else []
    if writer.fields & {"Think", "IsThinkSet", "ThinkLevel"}:
        # Ollama turns reasoning on, unless it is told otherwise, for a template that shows it.
        usual = str("Thinking" in writer.fields).lower()
        settings += [f"Think=enable_thinking | default({usual})", f"IsThinkSet={usual} or enable_thinking is defined"]
        settings += ["ThinkLevel=reasoning_effort | default('medium' if enable_thinking | default(true) else '')"] * (
            "ThinkLevel" in writer.fields
        )
    macros = "".join(macro for call, macro in _MACROS.items() if call in body or call == "show(")
    return _one_line(macros + _JOINED) + f"{{% set settings = dict({', '.join(settings)}) %}}" + body


def quoted(text: str) -> str:
    """With few escapes, because a template's markup tells how its model writes reasoning and calls."""
    return "'" + text.translate({ord("\\"): r"\\", ord("'"): r"\'", ord("\r"): r"\r", ord("\n"): r"\n"}) + "'"


def _one_line(jinja: str) -> str:
    return re.sub(r"\n *", "", jinja)


class _Writer:
    """All variables live in the namespace `v`, since only there does Jinja let a loop assign to them."""

    def __init__(self, stops_at_response: bool = False) -> None:
        self.fields: set[str] = set()
        self._numbers, self._stops, self._stopped = itertools.count(), stops_at_response, False

    def template(self, nodes: list[Node]) -> str:
        return self._block(nodes, Scope({".": "root", "$": "root"}))

    def _block(self, nodes: list[Node], outer: Scope) -> str:
        scope = outer.new_child()
        return "".join("" if self._stopped else self._node(node, scope) for node in nodes)

    def _node(self, node: Node, scope: Scope) -> str:
        if isinstance(node, str):
            return f"{{{{ {quoted(node)} }}}}"
        if node.keyword in ("break", "continue"):
            return f"{{% {node.keyword} %}}"
        value = self._value(node.value, scope)
        if not node.keyword:
            self._stopped = self._stops and "root['Response']" in value
            return self._assigned(node, [value], scope) if node.variables else f"{{{{ show({value}) }}}}"
        scope, held = scope.new_child(), self._fresh()
        opening = f"{{% set {held} = {_listed(value) if node.keyword == 'range' else value} %}}"
        if node.keyword != "range":
            opening += self._assigned(node, [held], scope) + f"{{% if {held} %}}"
            body = self._block(node.body, scope.new_child({".": held} if node.keyword == "with" else {}))
        else:
            item, inner = self._fresh(), scope.new_child()
            keys = f"{held} | sort(case_sensitive=true) if {held} is mapping else range({held} | length)"
            opening += f"{{{{ raise_exception('it ranges over a text') if {held} is string else '' }}}}"
            opening += f"{{% if {held} %}}{{% for key in ({keys}) %}}{{% set {item} = {held}[key] %}}"
            opening += self._assigned(node, ["key", item][2 - len(node.variables) :], inner)
            body = self._block(node.body, inner.new_child({".": item})) + "{% endfor %}"
        return f"{opening}{body}{{% else %}}{self._block(node.otherwise, scope)}{{% endif %}}"

    def _fresh(self) -> str:
        return f"v.x{next(self._numbers)}"

    def _assigned(self, action: Action, values: list[str], scope: Scope) -> str:
        if action.declares:
            scope.update({name: self._fresh() for name in action.variables})
        targets = (self._value(Path(name, []), scope) for name in action.variables)
        return "".join(f"{{% set {target} = {value} %}}" for target, value in zip(targets, values, strict=False))

    def _value(self, expression: Expression, scope: Scope) -> str:
        match expression:
            case Literal(value):
                return quoted(value) if isinstance(value, str) else f"({value})"
            case Call(function, arguments):
                return f"({_call(function, [self._value(each, scope) for each in arguments])})"
            case Path(start, fields):
                if isinstance(start, str) and start not in scope:
                    raise unsupported(f"the variable {start}, which it does not declare")
                self.fields.update(fields)
                value = scope[start] if isinstance(start, str) else self._value(start, scope)
                for name in fields:  # a dict has a method called `items`
                    value = (
                        f"dict({value}).get('items')" if name == "Items" else f"{value}['{_FIELDS.get(name, name)}']"
                    )
                return value


def _listed(value: str) -> str:
    """To Ollama a parameter's type is a list, also where its schema names only one."""
    return f"([{value}] if {value} is string else {value})" if value.endswith("['type']") else value


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "and" | "or", [_, *_]:
            return f" {function} ".join(arguments)
        case "not", [value]:
            return f"not {value}"
        case "eq", [value, first, *others]:
            return f"({value} | default('')) in [{', '.join([first, *others])}]"
        case _, [left, right] if function in _COMPARISONS:
            return f"({left} | default('')) {_COMPARISONS[function]} {right}"
        case "len", [value]:
            return f"({_listed(value)} or '') | length"
        case "index", [value, *indices]:
            return _listed(value) + "".join(f"[{index}]" for index in indices)
        case "slice", [value, *bounds] if len(bounds) < 3:
            return f"{value}[{':'.join([*bounds, '', ''][:2])}]"
        case "json", [value]:
            return f"{value} | default(none) | tojson(separators=[',', ':'])"
        case "print", [_, *_]:
            return f"spaced([{', '.join(arguments)}])"
        case "printf", [form, *values] if re.fullmatch(r"'([^%]|%[sdv%])*'", form):
            shown = "".join(f"show({each}), " for each in values)
            return re.sub("%(.)", lambda verb: "%%" if verb[1] == "%" else "%s", form) + f" % ({shown})"
        case "toTypeScriptType", [value]:
            return f"typescript({value})"
        case "currentDate", _:
            return "strftime_now('%Y-%m-%d')"
        case "yesterdayDate", _:
            return "yesterday()"
    raise unsupported(f"its use of `{function}`")
