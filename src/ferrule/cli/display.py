"""Plain text, to and from the terminal."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from ferrule.base.errors import Error


def read_text(source: BinaryIO, what: str, limit: int, *, keep_line_ends: bool = False) -> str:
    try:
        text = io.TextIOWrapper(source, encoding="utf-8-sig", newline="" if keep_line_ends else None).read(limit + 1)
    except UnicodeDecodeError:
        raise Error(f"{what} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > limit:
        raise Error(f"{what} has more than {limit:,} characters, which is the limit.")
    return text


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print aligned columns. Integers go to the right."""
    rows = list(rows)
    cells = [[f"{cell:,}" if type(cell) is int else printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 64) for column in zip(*cells, strict=True)]
    for row, texts in zip(rows, cells, strict=True):
        aligned = (
            text.rjust(width) if type(cell) is int else text.ljust(width)
            for cell, text, width in zip(row, texts, widths, strict=True)
        )
        print(indent + "  ".join(aligned).rstrip())
