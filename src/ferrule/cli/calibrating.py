"""The options that `convert` and `imatrix` share."""

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli.display import read_text

TOKENS = 32768
Text = Annotated[
    Path | None, typer.Option(metavar="FILE", help="UTF-8 text to calibrate on. Without it, the model writes its own.")
]
Tokens = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        max=1 << 21,
        help=f"The most tokens to calibrate on, in windows of 512: {TOKENS:,} by default.",
    ),
]


def calibration_text(path: Path | None, output: Path) -> str | None:
    """Also refuses an output that cannot be written, or would replace the text."""
    from ferrule.gguf.writer import check_destination
    from ferrule.text.tokenizer import MAX_CHARACTERS

    check_destination(output, [path] if path else [])
    if not path:
        return None
    with path.open("rb") as source:
        return read_text(source, str(path), MAX_CHARACTERS).removesuffix("\n")
