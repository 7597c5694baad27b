"""The `ferrule` command. Commands import heavy libraries themselves, so that each pays only for its own."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from ferrule.base.errors import Error
from ferrule.base.version import __version__
from ferrule.cli.batch import batch
from ferrule.cli.bench import bench
from ferrule.cli.codec import decode, encode
from ferrule.cli.compare import compare
from ferrule.cli.convert import convert
from ferrule.cli.devices import devices
from ferrule.cli.display import printable
from ferrule.cli.edit import edit
from ferrule.cli.export import export
from ferrule.cli.imatrix import imatrix
from ferrule.cli.inspect import inspect
from ferrule.cli.plan import plan
from ferrule.cli.run import run
from ferrule.cli.serve import serve
from ferrule.cli.shards import merge, split
from ferrule.cli.store import list_models, pull, rm

COMMANDS: list[Callable[..., None]] = [
    run,
    serve,
    batch,
    pull,
    list_models,
    rm,
    encode,
    decode,
    convert,
    imatrix,
    compare,
    inspect,
    edit,
    split,
    merge,
    devices,
    plan,
    export,
    bench,
]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command({list_models: "list"}.get(command))(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ferrule {__version__}")
        raise typer.Exit


@app.callback()
def _ferrule(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Convert, quantize, run and serve GGUF models."""


def _unwind(number: int, frame: object) -> NoReturn:
    """Leave by an exception, so that unfinished files are removed."""
    sys.exit(128 + number)


def _fail(message: str) -> NoReturn:
    print("Error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    with contextlib.suppress(OSError):
        sys.stdout.close()  # or output that cannot be written fails again at exit
    sys.exit(1)


def main() -> None:
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "1")  # or the threads that NumPy starts spin while a model loads
    atexit.register(gc.freeze)  # spares the last collection, a tenth of a short command's time
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:  # respects nohup
            signal.signal(getattr(signal, name), _unwind)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="ferrule")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        sys.exit(1)
    except Error as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except MemoryError:
        _fail("Out of memory. Close other programs, lower --context, or choose a smaller model or file type.")
