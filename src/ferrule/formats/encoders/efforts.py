"""How widely each format's encoder searches. A format can be written if it is listed here."""

import numpy as np

from ferrule.formats.encoders.search import Effort


def _between(first: float, last: float, count: int) -> list[float]:
    return np.linspace(first, last, count).tolist()


def _both_sides(first: float, last: float, count: int) -> list[float]:
    return [1.0, *_between(first, last, count), *_between(-first, -last, count // 2)]


EFFORTS = {
    "Q1_0": Effort([1.0], polish=0, stress=0),
    "Q2_0": Effort([-1.0, *_both_sides(0.8, 1.8, 6)], polish=2),
    "Q4_0": Effort(_both_sides(0.85, 1.17, 14)),
    "Q4_1": Effort([1.0, *_between(0.9, 1.14, 16)], polish=3),
    "Q5_0": Effort(_both_sides(0.92, 1.07, 16)),
    "Q5_1": Effort([1.0, *_between(0.94, 1.06, 18)], polish=3),
    "Q8_0": Effort([1.0, *_between(0.97, 0.995, 4)], polish=0, code_limit=127),  # some programs cannot negate -128
    "Q2_K": Effort([1.0, *_between(0.8, 1.6, 12)], polish=2, rounds=2),
    "Q3_K": Effort(_both_sides(0.75, 1.3, 8), neighbours=2, rounds=2),
    "Q4_K": Effort([1.0, *_between(0.9, 1.14, 14)], polish=2, rounds=2, stress=0),
    "Q5_K": Effort([1.0, *_between(0.94, 1.06, 16)], polish=2),
    "Q6_K": Effort([1.0, *_between(0.9, 1.03, 18)], polish=0),
    "TQ1_0": Effort([1.0, 2.0, 3.0], polish=3),
    "TQ2_0": Effort([1.0, 2.0, 3.0], polish=3, code_limit=1),
    "IQ4_NL": Effort(_both_sides(0.8, 1.2, 12), stress=4),
    "IQ4_XS": Effort(_both_sides(0.8, 1.2, 12)),
    "MXFP4": Effort([]),
    "NVFP4": Effort([], neighbours=5),
    "IQ3_XXS": Effort(_between(0.75, 1.25, 6)),
    "IQ3_S": Effort(_between(0.75, 1.25, 7)),
    "IQ2_XXS": Effort(_between(0.75, 1.1, 6), gain=1.05),
    "IQ2_XS": Effort(_between(0.7, 1.3, 4)),
    "IQ2_S": Effort(_between(0.8, 1.2, 3), polish=0),
    "IQ1_S": Effort([2.0], polish=0, gain=1.085),
    "IQ1_M": Effort([1.6], polish=0, gain=1.08),
}
