"""The error that users see, and the checks that raise it most often."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class Error(Exception):
    """Something that a user caused or can mend. The message names the cause and, where there is one, the remedy."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> Error:
    """An error for a name that is not among `known`, with the nearest one suggested."""
    choices = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {choices[nearest[0]]}?" if nearest else ""
    return Error(f"Unknown {what} {name!r}.{hint} Supported: {', '.join(choices.values())}.")


def whole_number(name: str, value: Any, lowest: float, highest: float = math.inf) -> int:
    return int(_in_range(name, value, Integral, lowest, highest))


def real_number(name: str, value: Any, lowest: float, highest: float) -> float:
    return float(_in_range(name, value, Real, lowest, highest))


def _in_range(name: str, value: Any, kind: Any, lowest: float, highest: float) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value <= highest:
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest:,.10g} to {highest:,.10g}"
        raise Error(f"{name} must be a {'whole ' if kind is Integral else ''}number {span}, not {value!r:.40}.")
    return value
