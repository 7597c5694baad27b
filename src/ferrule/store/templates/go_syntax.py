"""Parsing Go's text/template, without `define`, `template` and `block`."""

from __future__ import annotations

import ast
import re
from collections import deque
from dataclasses import dataclass, field

from ferrule.base.errors import Error

MAX_SOURCE = 1 << 16
MAX_DEPTH = 32

_SPACE = " \t\r\n"
_OPENING = re.compile(r"\{\{(-[ \t\r\n])?")
_CLOSING = re.compile(r"[ \t\r\n]*?(?:([ \t\r\n]-)\}\}|\}\})")
_COMMENT = re.compile(r"(?s)/\*.*?\*/")
_TOKEN = re.compile(
    r"""(?ax) [ \t\r\n]* ( "(?:[^"\\\n]|\\.)*" | `[^`]*` | -?\d{1,18}(?![\w.]) | := | [=,|(]
    | (?:\)|\$\w*)(?:\.\w+)* | (?:\.\w+)+ | \. | [A-Za-z]\w* )"""
)


def unsupported(what: str) -> Error:
    return Error(f"it is one of Ollama's, and Ferrule cannot follow {what}.")


@dataclass(frozen=True)
class Literal:
    value: str | int | bool | None


@dataclass(frozen=True)
class Path:
    start: str | Expression  # ".", a variable, or a pipeline in brackets
    fields: list[str]


@dataclass(frozen=True)
class Call:
    function: str
    arguments: list[Expression]


Expression = Literal | Path | Call


@dataclass
class Action:
    keyword: str = ""  # if, with, range, break or continue; with none, it prints or assigns
    value: Expression = Literal(None)
    variables: list[str] = field(default_factory=list)
    declares: bool = True
    body: list[Node] = field(default_factory=list)
    otherwise: list[Node] = field(default_factory=list)


Node = str | Action
_Tokens = deque[str]


def parse(source: str) -> list[Node]:
    if len(source) > MAX_SOURCE:
        raise unsupported(f"a template of more than {MAX_SOURCE:,} characters")
    nodes, ending = _nodes(_pieces(source), 0)
    if ending:
        raise unsupported(f"an `{ending[0]}` outside any block")
    return nodes


def _pieces(source: str) -> deque[str | _Tokens]:
    """Texts, with the white space that the actions around them ask to lose taken off, and each action's tokens."""
    pieces, position, trims = deque[str | _Tokens](), 0, False
    while True:
        opening = _OPENING.search(source, position)
        text = source[position : opening.start() if opening else None].lstrip(_SPACE * trims)
        pieces.append(text.rstrip(_SPACE * bool(opening and opening[1])))
        if not opening:
            return pieces
        position, tokens = (_COMMENT.match(source, opening.end()) or opening).end(), _Tokens()
        while not (closing := _CLOSING.match(source, position)):
            if not (token := _TOKEN.match(source, position)):
                raise unsupported(f"what it has at {source[position : position + 30]!r}")
            tokens.append(token[1])
            position = token.end()
        if tokens:
            pieces.append(tokens)
        position, trims = closing.end(), bool(closing[1])


def _nodes(pieces: deque[str | _Tokens], depth: int) -> tuple[list[Node], _Tokens | None]:
    """Up to an `else` or an `end`, which is returned too."""
    nodes: list[Node] = []
    while pieces:
        if isinstance(piece := pieces.popleft(), str):
            nodes += [piece] * bool(piece)
        elif piece[0] in ("else", "end"):
            return nodes, piece
        else:
            nodes.append(_action(piece, pieces, depth + 1))
    return nodes, None


def _action(tokens: _Tokens, pieces: deque[str | _Tokens], depth: int) -> Action:
    action = Action(tokens.popleft() if tokens[0] in ("if", "with", "range", "break", "continue") else "")
    if action.keyword in ("break", "continue"):
        return action
    if tokens and tokens[0] in ("define", "template", "block"):
        raise unsupported(f"its use of `{tokens[0]}`")
    while len(tokens) > 2 and tokens[0].startswith("$") and tokens[1] in (",", ":=", "="):
        action.variables.append(tokens.popleft())
        action.declares = tokens.popleft() != "="
    action.value = _pipeline(tokens, depth)
    if tokens or len(action.variables) > 1 + (action.keyword == "range"):
        raise unsupported(f"an action that has `{tokens[0] if tokens else ','}` where it does")
    if action.keyword:
        action.body, ending = _nodes(pieces, depth)
        if ending and len(ending) > 1 and ending.popleft() == "else" and ending[0] in ("if", "with"):
            action.otherwise = [_action(ending, pieces, depth + 1)]  # which shares this block's `end`
            return action
        if ending == deque(["else"]):
            action.otherwise, ending = _nodes(pieces, depth)
        if ending != deque(["end"]):
            raise unsupported(f"`{action.keyword}` without its `end`")
    return action


def _pipeline(tokens: _Tokens, depth: int) -> Expression:
    if depth > MAX_DEPTH:
        raise unsupported(f"more than {MAX_DEPTH} levels of blocks and brackets")
    piped: list[Expression] = []
    while True:
        words: list[Expression] = []
        while tokens and tokens[0][0] not in "|)":
            words.append(_operand(tokens, depth))
        match words:
            case [Call(function, []), *arguments]:
                piped = [Call(function, [*arguments, *piped])]
            case [alone] if not piped:
                piped = [alone]
            case _:
                raise unsupported("a command that does not begin with a function")
        if not tokens or tokens[0] != "|":
            return piped[0]
        tokens.popleft()
        if (depth := depth + 1) > MAX_DEPTH:
            raise unsupported(f"a pipeline of more than {MAX_DEPTH} commands")


def _operand(tokens: _Tokens, depth: int) -> Expression:
    match (token := tokens.popleft())[0]:
        case "(":
            inner = _pipeline(tokens, depth + 1)
            if not tokens:
                raise unsupported("a bracket that is not closed")
            return Path(inner, tokens.popleft().split(".")[1:])
        case "." | "$":
            start, *fields = token.split(".")
            return Path(start or ".", [name for name in fields if name])
        case "`":
            return Literal(token[1:-1].replace("\r", ""))
        case '"' if re.fullmatch(r'"([^\\\0\r]|\\[abfnrtv\\"]|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4})*"', token):
            return Literal(ast.literal_eval(token))  # these escapes mean the same in both languages
    if re.fullmatch(r"-?(0|[1-9]\d*)", token):
        return Literal(int(token))
    if token in (constants := {"true": True, "false": False, "nil": None}):
        return Literal(constants[token])
    if not token[0].isalpha():
        raise unsupported(f"what it has at {token!r:.30}")
    return Call(token, [])
