"""`ferrule convert`."""

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli.arguments import Model, Output, Threads, assignment


def convert(
    model: Model,
    output: Output,
    type_name: Annotated[
        str | None,
        typer.Option(
            "--type",
            metavar="TYPE",
            help="The file type, such as Q4_K_M. Without it: MODEL's :TYPE, or Q8_0 (F16 for codecs).",
        ),
    ] = None,
    imatrix: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An importance matrix, as llama-imatrix writes them.")
    ] = None,
    tensor_type: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB=TYPE", help="Another type for matching matrices. Repeatable; the first match wins."),
    ] = None,
    requantize: Annotated[
        bool, typer.Option("--requantize", help="Allow a model that is already quantized, at a loss of quality.")
    ] = False,
    threads: Threads = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List each tensor's type and write nothing.")] = False,
) -> None:
    """Convert a checkpoint or a GGUF file to any file type."""
    from ferrule.base.machine import thread_count
    from ferrule.cli.display import note, print_table, size_text
    from ferrule.convert.conversion import write_converted
    from ferrule.convert.importance import read_importance
    from ferrule.convert.plan import Request, make_plan
    from ferrule.convert.source import open_source
    from ferrule.formats import file_types, tensor_types
    from ferrule.gguf.writer import check_destination
    from ferrule.store.conversions import usual_type
    from ferrule.store.resolve import original, parse

    # Whatever can be refused is refused before a download.
    name = parse(model)
    overrides = [assignment(override, "GLOB=TYPE") for override in tensor_type or ()]
    request = Request(
        file_types.file_type(type_name or name.tag or usual_type(original(name))),
        [(glob, tensor_types.tensor_type(kind)) for glob, kind in overrides],
        read_importance(imatrix) if imatrix else None,
        requantize,
    )
    check_destination(output)
    cores = thread_count(threads)

    with open_source(original(name), name.title) as source:
        plan = make_plan(source, request)
        if dry_run:
            print_table((step.name, list(step.shape), step.type.name, step.nbytes) for step in plan.steps)
        else:
            write_converted(source, plan, output, progress=f"Converting to {request.file_type}", threads=cores)
    for remark in plan.remarks:
        note(remark)
    size = size_text(plan.nbytes if dry_run else output.stat().st_size)
    subject = "It would be" if dry_run else f"{output}:"
    print(f"{subject} {request.file_type.description}, {size}, {plan.bits_per_weight:.2f} bits a weight")
