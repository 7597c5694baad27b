"""Stored bytes to numbers, in NumPy."""

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.formats.description import BlockFormat
from ferrule.formats.tensor_types import TensorType, tensor_type

_WEIGHTS_AT_ONCE = 1 << 16  # keeps the temporaries in the processor's cache


def dequantize(raw: NDArray[np.uint8], type: str | TensorType) -> NDArray[np.float32]:
    """uint8 [..., bytes a row] -> float32 [..., weights a row]."""
    kind = tensor_type(type)
    if not isinstance(raw, np.ndarray) or raw.dtype != np.uint8:
        raise Error(
            "Stored weights must be a NumPy array of uint8. For bytes, use numpy.frombuffer(data, numpy.uint8)."
        )
    raw = np.ascontiguousarray(raw)
    blocks_in_row, spare = divmod(raw.shape[-1], kind.block_bytes)
    if spare:
        raise Error(f"A row of {raw.shape[-1]} bytes is not made of {kind.name} blocks, of {kind.block_bytes} each.")
    if not isinstance(kind.storage, BlockFormat):
        return raw.view(kind.storage).astype(np.float32)
    blocks = raw.reshape(-1, kind.block_bytes)
    result = np.empty((len(blocks), kind.block_size), np.float32)
    step = _WEIGHTS_AT_ONCE // kind.block_size
    for start in range(0, len(blocks), step):
        result[start : start + step] = kind.storage.decode(blocks[start : start + step])
    return result.reshape(*raw.shape[:-1], blocks_in_row * kind.block_size)
