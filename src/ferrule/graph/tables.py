"""The tables through which kernels learn about a batch, where back ends agree on their layout."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ferrule.graph.batch import Batch

Number = TypeVar("Number")


class SpanRecord(NamedTuple, Generic[Number]):
    """A run, for the kernels with slot state."""

    first_row: Number
    rows: Number
    position: Number
    slot: Number  # its address
    snapshot_rows: Number  # or 0
    snapshot_slot: Number
    length_numerator: Number  # of the rows that are not padding
    length_denominator: Number


def spans_by_run(batch: Batch, address: Callable[[int], int]) -> NDArray[np.int64]:
    """`address` gives a slot's."""
    spans = []
    for start, run in zip(batch.starts, batch.runs, strict=True):
        snapshot = (run.snapshot.rows, address(run.snapshot.slot)) if run.snapshot else (0, 0)
        length = (run.rows - run.padding).as_integer_ratio()
        spans.append(SpanRecord(start, run.rows, run.position, address(run.slot), *snapshot, *length))
    return np.array(spans, np.int64)


def spans_by_row(batch: Batch, address: Callable[[int], int]) -> NDArray[np.int64]:
    return spans_by_run(batch, address).repeat([run.rows for run in batch.runs], axis=0)


def pooled_rows(batch: Batch, first: bool) -> NDArray[np.int64]:
    """[run, first row then number of rows]: what a `Pool` takes the mean of."""
    assert all(run.outputs == 1 for run in batch.runs)
    return np.stack([batch.starts, [1 if first else run.rows for run in batch.runs]], axis=1, dtype=np.int64)
