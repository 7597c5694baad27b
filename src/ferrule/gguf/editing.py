"""Metadata values and their types, as people type them."""

import json
from typing import Any

import numpy as np

from ferrule.base.errors import Error, unknown_name
from ferrule.gguf import layout

_SINGLE_TYPES = ["string", *(dtype.name for dtype in layout.NUMBER_TYPES.values())]
_PYTHON_TYPES = {"b": (bool,), "i": (int,), "u": (int,), "f": (int, float)}  # by NumPy's kind


def type_name(value: Any) -> str:
    """The type of a value in `File.typed_metadata`: string, uint32, float32[] and so on."""
    if isinstance(value, str | list):
        return "string" if isinstance(value, str) else "string[]"
    return value.dtype.name + "[]" * value.ndim


def parse_value(key: str, text: str, kind: str | None) -> Any:
    """`text` as a value of the named type. Numbers, truth values and arrays are written as in JSON."""
    if kind == "string":
        return text
    try:
        value = json.loads(text.lower() if text.strip().lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        value = None
    if kind is None:
        # Readers insist on a number's type, and 1.0 may as well be a version.
        if type(value) in (int, float, list):
            raise Error(f"{key} is new, so name its type, such as {key}:uint32, :float32, :string or :int32[].")
        return np.bool_(value) if isinstance(value, bool) else text

    single, is_array = kind.removesuffix("[]"), kind.endswith("[]")
    if single not in _SINGLE_TYPES:
        raise unknown_name("value type", single, _SINGLE_TYPES)
    allowed = (str,) if single == "string" else _PYTHON_TYPES[np.dtype(single).kind]
    items: Any = value if is_array else [value]
    if not isinstance(items, list) or any(type(item) not in allowed for item in items):
        example = ', written like [1, 2] or ["a", "b"]' if is_array else ""
        raise Error(f"{key} takes a value of type {kind}{example}, not {text[:60]!r}. KEY:TYPE=VALUE changes the type.")
    if single == "string":
        return items
    try:
        with np.errstate(over="raise"):
            return np.array(value, single)[()]
    except (OverflowError, FloatingPointError):
        raise Error(f"{text[:60]} does not fit {key}, of type {kind}. KEY:TYPE=VALUE changes the type.") from None
