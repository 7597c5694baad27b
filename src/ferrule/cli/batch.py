"""`ferrule batch`."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ferrule.base.errors import Error
from ferrule.base.progress import progress_bar
from ferrule.cli.arguments import Model, Parallel
from ferrule.cli.cluster import Ray, Workers, check_ray
from ferrule.cli.display import note
from ferrule.cli.loading import Loading, with_loading

if TYPE_CHECKING:
    from ferrule.batch.job import Tally


@with_loading
def batch(
    model: Model,
    source: Annotated[
        Path,
        typer.Argument(metavar="IN", help="JSON Lines in OpenAI's batch format, or for a codec a folder of audio."),
    ],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="JSON Lines, or for a codec a folder.")],
    parallel: Parallel = 64,
    codebooks: Annotated[int | None, typer.Option(help="Of a codec, use only the first so many.")] = None,
    ray: Ray = None,
    workers: Workers = None,
    *,
    loading: Loading,
) -> None:
    """Answer many requests, or encode many recordings.

    If it is stopped or killed, the same command resumes.
    """
    from ferrule.batch.job import Job, in_this_process, run
    from ferrule.server.settings import Settings

    check_ray(ray, workers)
    if codebooks is not None and not source.is_dir():
        raise Error("--codebooks is for a codec, with a folder of audio as IN.")
    place = {name: getattr(loading, name) for name in ("device", "threads", "context", "cache_type")}
    settings = Settings([model], parallel=parallel, adapters=loading.adapters(), **place)
    job = Job(settings, source, output.resolve(), source.is_dir(), codebooks)
    if ray is None:
        tally = run(job, in_this_process, _progress)
    else:
        from ferrule.cluster.crew import joined
        from ferrule.cluster.data import on_cluster

        with joined(ray, settings, workers) as crew:
            tally = run(job, partial(on_cluster, crew), _progress)
    earlier = f", {tally.earlier:,} of them in an earlier run" * bool(tally.earlier)
    print(f"{output}: {tally.rows - tally.failed:,} of {tally.rows:,} rows succeeded{earlier}")
    if first := tally.first_failure:
        cause = f"The first is row {first.number:,}: {json.loads(first.json)['message']}"
        if tally.failed == tally.rows:
            raise Error(f"Every row failed. {cause}")
        note(f"{tally.failed:,} failed, and the same command tries them again. {cause}")


def _progress(tally: "Tally") -> AbstractContextManager[Callable[[int], None]]:
    if tally.earlier:
        note(f"Resuming: {tally.earlier:,} of {tally.rows:,} rows are done.")
    return progress_bar("Rows", tally.rows - tally.earlier, "items")
