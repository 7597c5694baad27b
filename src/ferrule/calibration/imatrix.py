"""Importance matrices, in the GGUF form that llama-imatrix writes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ferrule import gguf
from ferrule.base.progress import Step
from ferrule.calibration.folders import digest
from ferrule.calibration.pieces import Array
from ferrule.calibration.subject import Subject, weight_of
from ferrule.calibration.walk import Walk, by_input
from ferrule.calibration.workshop import Workshop
from ferrule.graph.nodes import Tensor


def write_importance(workshop: Workshop, output: Path, text: str | None, dataset: str, tokens: int) -> tuple[int, int]:
    """Returns the number of matrices and of tokens."""
    subject, folder = workshop.subject(text, tokens)
    (scratch := folder / digest("importance")).mkdir(exist_ok=True)
    sums, (count, size) = _Sums(subject, scratch), subject.windows.shape
    workshop.run("Measuring", sums.steps(), sums.walk.shelf_bytes)
    metadata = {"imatrix.datasets": [dataset], "imatrix.chunk_count": count, "imatrix.chunk_size": size}
    gguf.write(output, {"general.type": "imatrix", **metadata}, sums.tensors)
    return len(sums.tensors) // 2, count * size


class _Sums:
    """For each matrix but the embedding tables: the sums of its inputs' squares, and how many inputs there were."""

    def __init__(self, subject: Subject, folder: Path) -> None:
        self._subject = subject
        self.walk = Walk(subject, [name for name in subject.uses if not subject.is_table(name)], folder)
        self.tensors: dict[str, Array] = {}

    def steps(self) -> Iterator[Step]:
        for stage, wave in enumerate(self.walk.waves):
            yield Step(self.walk.work(stage), partial(self.walk.advance, stage))
            yield from (Step(0, partial(self._measure, group)) for group in by_input(wave))

    def _measure(self, group: list[Tensor]) -> None:
        (x, *ids), shelf = group[0].inputs, self.walk.original
        experts = weight_of(group[0]).shape[0] if ids else 1
        sums, counts = np.zeros((experts, x.shape[-1])), np.zeros((experts, 1))
        for window in range(len(self._subject.windows)):
            squares = np.square(shelf.window(x, window))
            chosen = shelf.window(ids[0], window) if ids else np.zeros((len(squares), 1), np.int32)
            pairs = np.broadcast_to(squares.reshape(len(chosen), -1, x.shape[-1]), (*chosen.shape, x.shape[-1]))
            for expert in np.unique(chosen):
                sums[expert] += (own := pairs[chosen == expert]).sum(axis=0)
                counts[expert] += len(own)
        for name in (weight_of(node).name for node in group):
            self._subject.check_finite(sums, name)
            self.tensors |= {f"{name}.in_sum2": sums.astype(np.float32), f"{name}.counts": counts.astype(np.float32)}
