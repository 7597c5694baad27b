"""A bulk job on Ray Data, which places the blocks of rows, and runs those of a lost worker again."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow
import ray
import ray.data

from ferrule.base.errors import Error
from ferrule.batch.job import Job
from ferrule.batch.rows import Outcome, Work, Worker
from ferrule.cluster.crew import Crew, on_this_node, portable

_BLOCKS_AT_ONCE = 3  # in one engine, so that its batch stays full while a block's last rows end
_WORK = pyarrow.schema({"number": pyarrow.int64(), "content": pyarrow.large_binary()})
_OUTCOMES = pyarrow.schema({"number": pyarrow.int64(), "failed": pyarrow.bool_(), "json": pyarrow.large_binary()})
_UNFIT = -1  # in place of a row's number, from a worker that could not start


class _Engine:
    def __init__(self, job: Job, model: str, crew: Crew) -> None:
        self._held, self._problem = contextlib.ExitStack(), ""
        try:
            if job.is_audio and not (job.source.is_dir() and job.results.exists()):
                raise Error(f"{job.source} and {job.output} must both be on a file system that all nodes share.")
            if job.model_digest() != model:
                raise Error(f"{job.settings.models[0]} differs from the model where the command runs. Copy it again.")
            self._worker = self._held.enter_context(replace(job, settings=crew.settled(job.settings)).worker())
        except (Error, OSError) as error:  # Ray would bury it in tracebacks
            self._problem = on_this_node(error)

    def __call__(self, block: Any) -> Any:
        if self._problem:
            return _table([Outcome(_UNFIT, True, self._problem.encode(errors="backslashreplace"))], _OUTCOMES)
        return _table(list(self._worker(Work(**row) for row in block.to_pylist())), _OUTCOMES)


def _table(rows: list[Work] | list[Outcome], schema: Any) -> Any:
    return pyarrow.Table.from_pylist([row._asdict() for row in rows], schema)


@contextlib.contextmanager
def on_cluster(crew: Crew, job: Job, model: str, rows: int) -> Iterator[Worker]:
    job = replace(job, settings=portable(job.settings), source=job.source.absolute())
    size = min(job.settings.parallel, -(-rows // (crew.workers * _BLOCKS_AT_ONCE)))
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    def work_through(pending: Iterable[Work]) -> Generator[Outcome, None, None]:
        # Blocks wait in this node's object store, which spills to disk, so they outlive any other node.
        pending, blocks = iter(pending), []
        while some := list(itertools.islice(pending, size)):
            blocks.append(ray.put(_table(some, _WORK)))
        if not blocks:
            return
        pool = ray.data.ActorPoolStrategy(
            size=min(crew.workers, len(blocks)),
            max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE,
            max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
            enable_true_multi_threading=True,
        )
        options: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}
        try:
            results = ray.data.from_arrow_refs(blocks).map_batches(
                _Engine,
                fn_constructor_args=(job, model, crew),
                compute=pool,
                **options | crew.resources,
            )
            for block in results.iter_batches(prefetch_batches=0, **options):
                for outcome in (Outcome(**row) for row in block.to_pylist()):
                    if outcome.number == _UNFIT:
                        raise Error(outcome.json.decode())
                    yield outcome
        except ray.exceptions.RayError as error:
            raise Error(f"Ray could not finish the job. The same command resumes it.\n{error}") from None

    yield work_through
