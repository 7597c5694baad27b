"""`ferrule convert`."""

from pathlib import Path
from typing import Annotated

import typer

from ferrule.base.errors import Error
from ferrule.cli.arguments import Model, Output, Threads, assignment, byte_count
from ferrule.cli.calibrating import TOKENS, Text, Tokens, calibration_text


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
    size: Annotated[
        str | None,
        typer.Option(metavar="BYTES", help="In place of --type: calibrate, with the best types that fit, say, 4.5GB."),
    ] = None,
    calibrate: Annotated[
        bool,
        typer.Option("--calibrate", help="Run the model while rounding, for a better file. It takes minutes or hours."),
    ] = False,
    text: Text = None,
    tokens: Tokens = None,
    imatrix: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An importance matrix, from `ferrule imatrix` or llama-imatrix.")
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
    from ferrule.convert.conversion import file_size, write_converted
    from ferrule.convert.importance import read_importance
    from ferrule.convert.plan import Request, make_plan
    from ferrule.convert.source import open_source
    from ferrule.formats import file_types, tensor_types
    from ferrule.gguf.writer import check_destination
    from ferrule.store.conversions import usual_type
    from ferrule.store.resolve import original, parse

    # Whatever can be refused is refused before a download.
    name, most = parse(model), None if size is None else byte_count(size)
    if most and type_name:
        raise Error("--size chooses the types itself. Give either --size or --type.")
    overrides = [assignment(override, "GLOB=TYPE") for override in tensor_type or ()]
    request = Request(
        file_types.file_type("Q8_0" if most else type_name or name.tag or usual_type(original(name))),
        [(glob, tensor_types.tensor_type(kind)) for glob, kind in overrides],
        read_importance(imatrix) if imatrix else None,
        requantize,
    )
    content, cores = calibration_text(text, output), thread_count(threads)

    with open_source(original(name), name.title) as source:
        if calibrate or most or text or tokens:
            from ferrule.calibration.conversion import convert_calibrated

            check_destination(output, [*source.files, *filter(None, [imatrix])])
            wanted = None if dry_run else output
            plan = convert_calibrated(source, request, wanted, most, content, tokens or TOKENS, cores)
        else:
            plan = make_plan(source, request)
            if not dry_run:
                write_converted(source, plan, output, progress=f"Converting to {request.file_type}", threads=cores)
        written = size_text(file_size(source, plan) if dry_run else output.stat().st_size)
    if dry_run:
        print_table((step.name, list(step.shape), step.type.name, step.nbytes) for step in plan.steps)
    for remark in plan.remarks:
        note(remark)
    subject, kind = "It would be" if dry_run else f"{output}:", plan.request.file_type
    what = f"mixed types, labelled {kind}" if most else kind.description
    print(f"{subject} {what}, {written}, {plan.bits_per_weight:.2f} bits a weight")
