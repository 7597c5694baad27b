"""The error that users see."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Something that a user caused or can mend. The message names the cause and, where there is one, the remedy."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> Error:
    """An error for a name that is not among `known`, with the nearest one suggested."""
    choices = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {choices[nearest[0]]}?" if nearest else ""
    return Error(f"Unknown {what} {name!r}.{hint} Supported: {', '.join(choices.values())}.")
