"""`ferrule export`."""

from typing import Annotated

import typer

from ferrule.cli.arguments import Model, Output
from ferrule.cli.display import note, size_text


def export(
    model: Model,
    output: Output,
    soc: Annotated[str, typer.Option(help="The chip: SM8450, SM8475, SM8550, SM8650, SM8750 or X-Elite.")],
    context: Annotated[int | None, typer.Option(help="The most tokens in a sequence; by default 4,096.")] = None,
) -> None:
    """Compile a language model for a Snapdragon's NPU.

    The result is a package that `run` and `serve` accept.
    """
    from ferrule.api import packages

    package = packages.export(model, output, soc, context)
    note(f"Wrote {output} ({size_text(output.stat().st_size)}): for {package.chip}, {package.context:,} tokens.")
