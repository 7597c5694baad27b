"""A calibrated conversion from start to end: survey the model, choose the types, round the matrices, write the file."""

import glob
import math
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import numpy as np

from ferrule.base.errors import Error
from ferrule.base.machine import free_memory
from ferrule.base.progress import Step, run_steps
from ferrule.calibration import sizing
from ferrule.calibration.fitting import Fitting
from ferrule.calibration.folders import delete, digest
from ferrule.calibration.subject import matrices_of, weight_of
from ferrule.calibration.survey import Survey
from ferrule.calibration.workshop import Workshop, open_workshop, refuse_codec
from ferrule.convert import plan as plans
from ferrule.convert.conversion import file_size, write_converted
from ferrule.convert.plan import Plan, Request, make_plan
from ferrule.convert.source import Source
from ferrule.formats.compensation import BYTES_A_PAIR_OF_COLUMNS
from ferrule.formats.encoders.kernels import LONGEST_FED_ROW
from ferrule.formats.file_types import identify
from ferrule.formats.tensor_types import TensorType
from ferrule.gguf import layout
from ferrule.models.lazy import LazyTensor


class Calibration:
    """With `size`, the request's file type is only for matrices that the text does not pass through."""

    def __init__(self, workshop: Workshop, request: Request, size: int | None) -> None:
        """Refuses what it can without measuring."""
        self._workshop, self._source = workshop, workshop.source
        self._request = replace(request, calibrated=frozenset(matrices_of(workshop.graph)))
        self.plan = make_plan(self._source, self._request)
        self._free = self._free_steps() if size else []
        self._budget = self._bytes_for_free_steps(size) if size else 0
        if not (names := {*self._types(), *(step.name for step in self._free)}):
            raise Error(f"As {request.file_type}, no matrix of this model is rounded, so there is none to calibrate.")
        if (row := max(self._source.tensors[name].shape[-1] for name in names)) > LONGEST_FED_ROW:
            raise Error(f"This model has rows of {row:,} weights, and calibration takes up to {LONGEST_FED_ROW:,}.")
        if (needed := BYTES_A_PAIR_OF_COLUMNS * row**2) > (free := free_memory()):
            raise Error(f"Rows of {row:,} weights take {needed / 1e9:.1f} GB to calibrate, of {free / 1e9:.1f} free.")

    def measure(self, text: str | None, tokens: int) -> None:
        self._subject, self._folder = self._workshop.subject(text, tokens)
        self._survey = Survey(self._subject, self._folder)
        self._workshop.run("Measuring what matters", self._survey.steps(), self._survey.disk_bytes)
        if self._free:
            self.plan = self._sized(self._free, self._budget)

    def _types(self) -> dict[str, TensorType]:
        """Of the matrices to be rounded."""
        return {
            step.name: step.type
            for step in self.plan.steps
            if step.name in self._request.calibrated and step.type.quantized and not (step.copied or step.packed)
        }

    def _free_steps(self) -> list[plans.Step]:
        """Those whose type is to be chosen."""
        return [
            step
            for step in self.plan.steps
            if step.name in self._request.calibrated
            and plans.is_matrix(self._source, step.name)
            and not step.packed
            and not any(fnmatchcase(step.name, pattern) for pattern, _ in self._request.overrides)
        ]

    def _bytes(self, step: plans.Step, kind: TensorType) -> int:
        return layout.padded(replace(step, type=kind).nbytes, layout.alignment(self._source.metadata))

    def _with_types(self, types: Mapping[str, TensorType]) -> Plan:
        overrides = [*self._request.overrides, *((glob.escape(name), kind) for name, kind in types.items())]
        return make_plan(self._source, replace(self._request, overrides=overrides))

    def _bytes_for_free_steps(self, size: int) -> int:
        free = self._free
        smallest = {step.name: sizing.candidates(step.shape[-1])[0] for step in free}
        if size < (least := file_size(self._source, self._with_types(smallest))):
            raise Error(f"This model takes {math.ceil(least / 1e5) / 10:.1f}MB in its smallest types. Raise --size.")
        return size - least + sum(self._bytes(step, smallest[step.name]) for step in free)

    def _sized(self, free: list[plans.Step], budget: int) -> Plan:
        options: dict[str, list[sizing.Option]] = {}

        def measure(step: plans.Step) -> None:
            weight = weight_of(self._subject.uses[step.name][0])
            found = sizing.divergences(weight, self._survey.of(step.name), self._subject.threads)
            options[step.name] = [sizing.Option(kind, self._bytes(step, kind), harm) for kind, harm in found.items()]

        run_steps("Trying types", [Step(step.shape[-1], partial(measure, step)) for step in free])
        chosen = sizing.choose(options, budget)
        plan = self._with_types({name: each.type for name, each in chosen.items()})
        label, _ = identify(None, ((chosen[step.name].type.id, math.prod(step.shape)) for step in free))
        return replace(plan, request=replace(plan.request, file_type=label or plan.request.file_type))

    def write(self, output: Path) -> None:
        types = self._types()
        (folder := self._folder / digest(types)).mkdir(exist_ok=True)
        fitting = Fitting(self._subject, self._survey, types, folder)
        self._workshop.run("Rounding", fitting.steps(), fitting.disk_bytes)
        steps = [
            replace(step, importance=None, packed=_stored(fitting.path(step.name), step))
            if step.name in types
            else step
            for step in self.plan.steps
        ]
        write_converted(self._source, replace(self.plan, steps=steps), output, "Writing", self._subject.threads)
        delete(folder)


def _stored(path: Path, step: plans.Step) -> LazyTensor:
    stride = step.nbytes // step.shape[0]
    return LazyTensor(
        (step.shape[0], stride),
        lambda start, stop: np.fromfile(path, np.uint8, (stop - start) * stride, "", start * stride),
    )


def convert_calibrated(
    source: Source, request: Request, output: Path | None, size: int | None, text: str | None, tokens: int, threads: int
) -> Plan:
    """Without `output`, it stops once the types are known."""
    refuse_codec(source)
    if size:  # models are trained in MXFP4, so other types only lose
        trained = [(glob.escape(name), each.type) for name, each in source.stored.items() if each.type.name == "MXFP4"]
        request = replace(request, overrides=[*request.overrides, *trained])
    if not source.stored:  # a checkpoint takes long to read, and text passes through all of it
        plan = make_plan(source, replace(request, calibrated=frozenset(source.tensors)))
        if not (output or size):
            return plan
    with open_workshop(source, output, threads) as workshop:
        calibration = Calibration(workshop, request, size)
        if output or size:
            calibration.measure(text, tokens)
        if output:
            calibration.write(output)
    return calibration.plan
