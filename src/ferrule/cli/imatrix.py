"""`ferrule imatrix`."""

from ferrule.cli.arguments import Model, Output, Threads
from ferrule.cli.calibrating import TOKENS, Text, Tokens, calibration_text


def imatrix(model: Model, output: Output, text: Text = None, tokens: Tokens = None, threads: Threads = None) -> None:
    """Write an importance matrix, for `ferrule convert` or llama-quantize."""
    from ferrule.base.machine import thread_count
    from ferrule.calibration.imatrix import write_importance
    from ferrule.calibration.workshop import open_workshop
    from ferrule.convert.source import open_source
    from ferrule.gguf.writer import check_destination
    from ferrule.store.resolve import original, parse

    name, content, cores = parse(model), calibration_text(text, output), thread_count(threads)
    with open_source(original(name), name.title) as source:
        check_destination(output, source.files)
        with open_workshop(source, output, cores) as workshop:
            dataset = text.name if text else "written by the model"
            matrices, count = write_importance(workshop, output, content, dataset, tokens or TOKENS)
    print(f"{output}: {matrices} matrices, measured on {count:,} tokens")
