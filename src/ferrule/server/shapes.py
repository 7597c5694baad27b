"""The base of every request's shape. A field is honoured, known to be harmless, or refused by name."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from ferrule.base.errors import Error
from ferrule.server.errors import Refusal
from ferrule.server.settings import MOST_SIGNS, duration

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or each of a million wrong items would get its own error
Object = dict[str, Any]
Neutral = Mapping[str, tuple[object, ...]]


class Shape(BaseModel):
    """A null is the same as a field that is left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    HARMLESS: ClassVar[set[str]] = set()  # they do not change what the model reads or writes
    NEUTRAL: ClassVar[Neutral] = {}  # what Ferrule lacks, and the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _sorted_out(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known, kept = _names(cls), {}
        for name, value in given.items():
            if value is None or name in cls.HARMLESS or value in cls.NEUTRAL.get(name, ()):
                continue
            if name not in known:
                other = f" other than {cls.NEUTRAL[name][0]!r}" if name in cls.NEUTRAL else ""
                raise ValueError(f"Ferrule does not support `{name:.80}`{other}. Leave it out")
            kept[name] = value
        return kept

    def given(self, *names: str) -> Object:
        """Those of these fields that the request has."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


@functools.cache
def _names(shape: type[Shape]) -> set[str]:
    return {field.alias or name for name, field in shape.model_fields.items()}


def text_or(whole: Any, wrap: Callable[[str], object]) -> BeforeValidator:
    """For a list that may be written as a single text."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value, str | whole)


def _seconds(value: object) -> float:
    try:
        return duration(value)
    except Error as error:
        raise ValueError(str(error).rstrip(".")) from None


Texts = Annotated[Many[str], text_or(list[str], str)]
Duration = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(_seconds, float | str)]
S = TypeVar("S", bound=Shape)
_UNION_MEMBER = re.compile(r"str|int|float|bool|.*\[.*")


def parse(shape: type[S], body: bytes) -> S:
    for name, (signs, most) in MOST_SIGNS.items():
        if sum(map(body.count, signs)) > most:  # each costs far more memory than it has bytes
            raise Refusal(413, f"The request has more than {most:,} {name}, which is the limit.")
    try:
        data = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        hint = " Half of a surrogate pair is not text." * ("escape" in str(error))
        raise Error(f"The request is not valid JSON in UTF-8: {error}.{hint}") from None
    return checked(shape, data)


def checked(shape: type[S], data: object) -> S:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        # Of a union's members, the one that got furthest is the one that was meant.
        problem = max(error.errors(), key=lambda each: (len(each["loc"]), each["type"] == "value_error"))
        place = ".".join(part for part in map(str, problem["loc"]) if not _UNION_MEMBER.fullmatch(part))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] != "value_error" and isinstance(problem["input"], str | int | float):
            message += f", not {problem['input']!r:.80}"
        raise Refusal(400, f"{place or 'The request'}: {message:.500}.", param=place or None) from None
