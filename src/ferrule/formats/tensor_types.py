"""The types that a tensor can be stored in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ferrule.base.errors import Error, unknown_name
from ferrule.formats import blocks
from ferrule.formats.description import BlockFormat


@dataclass(frozen=True, eq=False)
class TensorType:
    id: int
    name: str
    storage: BlockFormat | np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return isinstance(self.storage, BlockFormat)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of a type that is not quantized."""
        assert isinstance(self.storage, np.dtype)
        return self.storage

    @property
    def block_size(self) -> int:
        """Weights a block."""
        return self.storage.weights if isinstance(self.storage, BlockFormat) else 1

    @property
    def block_bytes(self) -> int:
        return self.storage.size if isinstance(self.storage, BlockFormat) else self.storage.itemsize

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    def row_bytes(self, weights: int) -> int:
        if weights % self.block_size:
            raise Error(f"{self.name} needs rows that divide into blocks of {self.block_size}, and {weights} does not.")
        return weights // self.block_size * self.block_bytes


_ALL = (
    TensorType(0, "F32", np.dtype(np.float32)),
    TensorType(1, "F16", np.dtype(np.float16)),
    TensorType(2, "Q4_0", blocks.q4_0),
    TensorType(3, "Q4_1", blocks.q4_1),
    TensorType(6, "Q5_0", blocks.q5_0),
    TensorType(7, "Q5_1", blocks.q5_1),
    TensorType(8, "Q8_0", blocks.q8_0),
    TensorType(9, "Q8_1", blocks.q8_1),
    TensorType(10, "Q2_K", blocks.q2_k),
    TensorType(11, "Q3_K", blocks.q3_k),
    TensorType(12, "Q4_K", blocks.q4_k),
    TensorType(13, "Q5_K", blocks.q5_k),
    TensorType(14, "Q6_K", blocks.q6_k),
    TensorType(15, "Q8_K", blocks.q8_k),
    TensorType(16, "IQ2_XXS", blocks.iq2_xxs),
    TensorType(17, "IQ2_XS", blocks.iq2_xs),
    TensorType(18, "IQ3_XXS", blocks.iq3_xxs),
    TensorType(19, "IQ1_S", blocks.iq1_s),
    TensorType(20, "IQ4_NL", blocks.iq4_nl),
    TensorType(21, "IQ3_S", blocks.iq3_s),
    TensorType(22, "IQ2_S", blocks.iq2_s),
    TensorType(23, "IQ4_XS", blocks.iq4_xs),
    TensorType(24, "I8", np.dtype(np.int8)),
    TensorType(25, "I16", np.dtype(np.int16)),
    TensorType(26, "I32", np.dtype(np.int32)),
    TensorType(27, "I64", np.dtype(np.int64)),
    TensorType(28, "F64", np.dtype(np.float64)),
    TensorType(29, "IQ1_M", blocks.iq1_m),
    TensorType(30, "BF16", np.dtype(ml_dtypes.bfloat16)),
    TensorType(34, "TQ1_0", blocks.tq1_0),
    TensorType(35, "TQ2_0", blocks.tq2_0),
    TensorType(39, "MXFP4", blocks.mxfp4),
    TensorType(40, "NVFP4", blocks.nvfp4),
    TensorType(41, "Q1_0", blocks.q1_0),
    TensorType(42, "Q2_0", blocks.q2_0),
    TensorType(43, "F8_E4M3", np.dtype(ml_dtypes.float8_e4m3fn)),
)
TENSOR_TYPES = {kind.name: kind for kind in _ALL}
TENSOR_TYPES_BY_ID = {kind.id: kind for kind in _ALL}

# Ids that old files use and that no current program reads.
WITHDRAWN_TENSOR_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}


def tensor_type(name: str | TensorType) -> TensorType:
    """The type of that name, in any letter case."""
    if isinstance(name, TensorType):
        return name
    if kind := TENSOR_TYPES.get(str(name).strip().upper()):
        return kind
    raise unknown_name("tensor type", str(name), TENSOR_TYPES)
