"""llama.cpp's GBNF to Lark. llguidance converts the rules, but would misread many strings, classes and names."""

import contextlib
import graphlib
import itertools
import re
from collections.abc import Iterator

from ferrule.base.errors import Error

MOST_RULES = 2000
MOST_DEPTH = 24  # of parentheses
MOST_CHAIN = 128  # of rules that each use the next. The converter goes over the whole grammar once for each

_CLOSED = re.compile(r'(?s)"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]')  # a string or a class
_WORD = re.compile(_CLOSED.pattern + r'|["\[].*|#[^\r\n]*|\{[\s\d,]*\}|[\w-]+|::=|\s+|.')
_CHARACTER = r"(?:\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\])"
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {each: each for each in '\\"[]-'}
_ANY = "[\\x00-\U0010ffff]"  # a line break too
_NAME = re.compile(r"[\w-]+")
_RENAMED = re.compile(r"r\d+-([\w-]+)")
_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*"|/(?:[^/\\\n]|\\.)*/')


def to_lark(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    words = _WORD.findall(text.removeprefix("\ufeff"))
    if words.count("::=") > MOST_RULES:
        raise Error(f"The grammar has more than {MOST_RULES:,} rules, which is the limit.")
    _check_chains(words)
    plain = "".join(_respelled(words))
    try:
        lark = gbnf_to_lark(plain)
    except Exception as error:  # the converter raises nothing more exact
        if place := re.match(r"(?s)(.*?) at line (\d+), ", str(error)):  # it goes on to quote what was respelled
            line = text.split("\n")[int(place[2]) - 1]
            raise _invalid(f"{place[1]} in line {place[2]}, {line.strip()!r}") from None
        raise _invalid(_RENAMED.sub(r"\1", str(error))) from None
    # A grammar with no recursion is a regular expression. As one it is exact; in parts, each takes all that it can.
    if re.findall(r"(?<![\w-])[a-z][\w-]*", _LITERAL.sub("", lark)) == ["llguidance", "start"]:
        return re.sub("(?m)^start:", "start: WHOLE_REPLY_\nWHOLE_REPLY_:", lark)
    return lark


def _check_chains(words: list[str]) -> None:
    rules, rule = graphlib.TopologicalSorter[str](), ""
    for word, following in itertools.pairwise([*(each for each in words if each.strip()), ""]):
        if following == "::=":
            rule = word
        elif _NAME.fullmatch(word):
            rules.add(rule, word)
    with contextlib.suppress(graphlib.CycleError):  # recursive rules never become ready, and cost nothing
        rules.prepare()
    for _ in range(MOST_CHAIN):
        rules.done(*rules.get_ready())
    if rules.get_ready():
        raise Error(f"The grammar has a chain of more than {MOST_CHAIN} rules, which is the limit.")


def _respelled(words: list[str]) -> Iterator[str]:
    names, depth = {"root": "root"}, 0
    for word in words:
        if (depth := depth + (word == "(") - (word == ")")) > MOST_DEPTH:
            raise Error(f"The grammar is nested too deeply. The limit is {MOST_DEPTH} levels of parentheses.")
        if word[0] in '"[' and not _CLOSED.fullmatch(word):
            raise _invalid(f"{word!r:.40} is never closed.")
        if word[0] == '"':
            yield '"' + "".join(map(_spelled, re.findall(f"(?s){_CHARACTER}", word[1:-1]))) + '"'
        elif word[0] == "[":
            opening = "[^" if word[1] == "^" else "["
            spans = re.findall(f"(?s)({_CHARACTER})(?:-({_CHARACTER}))?", word[len(opening) : -1])
            yield opening + "".join("-".join(map(_spelled, filter(None, span))) for span in spans) + "]"
        elif _NAME.fullmatch(word):  # in Lark, letter case has a meaning, and `start` is taken
            yield names.setdefault(word, f"r{len(names)}-{word}")
        elif word[0] != "#":
            yield _ANY if word == "." else word


def _spelled(written: str) -> str:
    """One character, in a form that means only itself, both in a string and in a regular expression."""
    if len(written) > 2:
        code = int(written[2:], 16)
    elif character := _ESCAPES.get(written[1]) if len(written) == 2 else written:
        code = ord(character)
    else:
        raise _invalid(f"{written} is not a known escape.")
    if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
        raise _invalid(f"{written} is not a whole character.")
    return chr(code) if code >= 0x80 or chr(code).isalnum() else f"\\x{code:02x}"


def _invalid(reason: str) -> Error:
    return Error(f"The grammar is not valid GBNF: {reason:.300}")
