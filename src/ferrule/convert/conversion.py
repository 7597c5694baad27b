"""Carrying out a plan. Weights pass through in slices, so memory does not grow with the model."""

import contextlib
import math
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ferrule import gguf
from ferrule.base.errors import Error
from ferrule.convert.plan import Plan, Step
from ferrule.convert.source import Source
from ferrule.formats.encode import quantize
from ferrule.gguf.writer import written_size

_WEIGHTS_A_SLICE = 1 << 22
_IMPORTANCE_KEYS = "quantize.imatrix."
Item = TypeVar("Item")


class _Slice(NamedTuple):
    step: Step
    weights: NDArray[Any]
    importance: NDArray[np.float32] | None


def write_converted(
    source: Source, plan: Plan, output: Path, progress: str | None = None, threads: int | None = None
) -> None:
    """Write the file that `plan` describes. `progress` labels a bar on standard error."""
    importance = plan.request.importance
    # One slice is read while the one before it is encoded and the one before that is written.
    with (
        contextlib.closing(_ahead(_slices(source, (step for step in plan.steps if not step.copied)))) as slices,
        contextlib.closing(_ahead(_encode(part, threads) for part in slices)) as encoded,
    ):
        tensors: dict[str, gguf.Tensor | gguf.TensorData] = {
            step.name: source.stored[step.name]
            if step.copied
            else gguf.TensorData(step.shape, step.type, partial(_take, encoded, step.nbytes))
            for step in plan.steps
        }
        inputs = [*source.files, importance.path] if importance else source.files
        gguf.write(output, _metadata(source, plan), tensors, inputs=inputs, progress=progress)


def file_size(source: Source, plan: Plan) -> int:
    return written_size(
        _metadata(source, plan), {step.name: gguf.TensorData(step.shape, step.type, list) for step in plan.steps}
    )


def _metadata(source: Source, plan: Plan) -> dict[str, Any]:
    metadata = {key: value for key, value in source.metadata.items() if not key.startswith(_IMPORTANCE_KEYS)}
    metadata |= {"general.file_type": plan.request.file_type.id, "general.quantization_version": 2}
    if importance := plan.request.importance:
        metadata[_IMPORTANCE_KEYS + "file"] = importance.path.name
        metadata[_IMPORTANCE_KEYS + "entries_count"] = len(importance.columns)
    return metadata


def _slices(source: Source, steps: Iterable[Step]) -> Iterator[_Slice]:
    for step in steps:
        if not step.nbytes:
            continue
        length, read = step.shape[0], (step.packed or source.tensors[step.name]).read
        stride = max(_WEIGHTS_A_SLICE // math.prod(step.shape[1:]), 1)
        for start in range(0, length, stride):
            weights = read(start, min(start + stride, length))
            if step.importance is None or len(step.shape) == 2:
                yield _Slice(step, weights, None if step.importance is None else step.importance[0])
            else:  # each expert has importance of its own
                for index, matrix in enumerate(weights.reshape(-1, *step.shape[-2:])):
                    yield _Slice(step, matrix, step.importance[start * math.prod(step.shape[1:-2]) + index])


def _encode(part: _Slice, threads: int | None) -> NDArray[np.uint8]:
    if part.step.packed:
        return np.ascontiguousarray(part.weights)
    try:
        return quantize(part.weights, part.step.type, part.importance, threads=threads)
    except Error as error:
        raise Error(f"Tensor {part.step.name!r} cannot be written as {part.step.type}: {error}") from None


def _take(pieces: Iterator[NDArray[np.uint8]], nbytes: int) -> Iterator[NDArray[np.uint8]]:
    while nbytes > 0:
        piece = next(pieces)
        nbytes -= piece.nbytes
        yield piece


def _ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items, each made in another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, thread_name_prefix="convert") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
