"""Choosing each matrix's type, for the least KL divergence within a size."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.calibration.sensitivity import ACTIVATION_GROUPS, Sensitivity
from ferrule.formats.decode import dequantize
from ferrule.formats.encode import quantize
from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType
from ferrule.graph.ops import Weight

# Those that llama.cpp has long read. The types with blocks of 32 round weights worse, and activations better.
_TYPES = (
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS Q4_K Q4_0 IQ4_NL Q4_1 Q5_K Q5_0 Q5_1 Q6_K Q8_0"
)
_SAMPLED_ROWS = 64


class Option(NamedTuple):
    type: TensorType
    nbytes: int
    divergence: float


def candidates(row: int) -> list[TensorType]:
    """The smallest first."""
    return [kind for name in (*_TYPES.split(), "F16") if row % (kind := TENSOR_TYPES[name]).block_size == 0]


def divergences(weight: Weight, sensitivity: Sensitivity, threads: int) -> dict[TensorType, float]:
    """What each type would add to the model's, from rounding rows that are drawn by how much they matter."""
    marks = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS
    drawn = np.searchsorted(np.cumsum(sensitivity.rows), marks).clip(max=len(sensitivity.rows) - 1)
    rows = dequantize(weight.raw().reshape(len(sensitivity.rows), -1)[drawn], weight.type)
    weight.release()
    found, of_activations = {}, dict(zip(ACTIVATION_GROUPS, sensitivity.activations, strict=True))
    for kind in candidates(rows.shape[1]):
        errors = np.square(rows - dequantize(quantize(rows, kind, sensitivity.columns, threads=threads), kind))
        # Feedback enlarges the weights that are yet to be rounded, which tells at two bits and fewer.
        growth = 1 + 2 * errors.sum() / (np.square(rows).sum() or 1)
        found[kind] = float(growth * (errors @ sensitivity.columns).mean() / 2 + of_activations.get(kind.block_size, 0))
    return found


def choose(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, Option]:
    """From the smallest of each, which must fit, take the step that gains most for its bytes, while any fits."""
    chosen = {name: min(own, key=lambda each: (each.nbytes, each.divergence)) for name, own in options.items()}
    left = budget - sum(each.nbytes for each in chosen.values())
    assert left >= 0

    def best_step(name: str) -> tuple[float, str, int]:
        now = chosen[name]
        steps = enumerate(options[name])
        rates = [
            ((now.divergence - each.divergence) / more, name, index)
            for index, each in steps
            if 0 < (more := each.nbytes - now.nbytes) <= left
        ]
        return max(rates, default=(0.0, name, 0))

    offers = {name: best_step(name) for name in options}
    while (offer := max(offers.values()))[0] > 0:
        _, name, index = offer
        if (more := options[name][index].nbytes - chosen[name].nbytes) <= left:
            chosen[name], left = options[name][index], left - more
        offers[name] = best_step(name)
    return chosen
