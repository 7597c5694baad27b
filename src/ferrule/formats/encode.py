"""Numbers to stored bytes."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferrule import jit
from ferrule.base.errors import Error
from ferrule.base.machine import thread_count
from ferrule.formats.encoders import kernels
from ferrule.formats.encoders.efforts import EFFORTS
from ferrule.formats.reals import F8_E4M3, REAL_TYPES, real_type
from ferrule.formats.tensor_types import TensorType, tensor_type

# The smallest steps of these types are too coarse for a tensor whose largest weight is under this.
_LEAST_PEAKS = {"NVFP4": 2.0**-6, "F8_E4M3": 2.0**-4}


def can_encode(kind: TensorType) -> bool:
    return kind in REAL_TYPES or kind.name in EFFORTS


def quantize(
    array: ArrayLike, type: str | TensorType, importance: ArrayLike | None = None, *, threads: int | None = None
) -> NDArray[np.uint8]:
    """Floats [..., weights a row] -> uint8 [..., bytes a row], with the least error that the search finds.

    `importance` [weights a row] weighs each column's squared error.
    """
    kind, values = tensor_type(type), _reals(array, "weights")
    if not can_encode(kind):
        raise Error(f"{kind.name} is not a type for weights, so nothing is quantized to it.")
    row_length = values.shape[-1]
    out = np.empty((*values.shape[:-1], kind.row_bytes(row_length)), np.uint8)
    columns, faults = _column_weights(importance, row_length), np.zeros(2, np.int64)
    if kind is F8_E4M3:
        faults[kernels.NOT_FINITE] = not np.isfinite(values).all()
        faults[kernels.TOO_LARGE] = (np.abs(values) > float(ml_dtypes.finfo(kind.storage).max)).any()
        out[...] = values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    else:
        kernel = kernels.encode_blocks if kind.quantized else kernels.encode_reals
        addresses = [each.ctypes.data for each in (values, out, faults)]
        jit.shared_pool(thread_count(threads)).launch(
            kernel.address(jit.default_target(), source=real_type(values.dtype), kind=kind),
            [*addresses, values.size, columns.ctypes.data, row_length, importance is not None],
            jit.ceil_div(values.size, kernels.WEIGHTS_AN_ITEM),
        )
    check_faults(faults, values, kind)
    if kind.name in _LEAST_PEAKS and 0 < (largest := float(np.abs(values).max(initial=0))) < _LEAST_PEAKS[kind.name]:
        raise Error(
            f"{kind.name} would lose most of these weights, whose largest is {largest:.3g}. "
            "Divide them by a scale of the whole tensor first, and store that beside them as NAME.scale."
        )
    return out


def check_faults(faults: NDArray[np.int64], values: NDArray[np.floating], kind: TensorType) -> None:
    if faults[kernels.NOT_FINITE]:
        raise Error("The weights include NaN or infinity.")
    if faults[kernels.TOO_LARGE]:
        largest = float(np.abs(values).max())
        raise Error(f"Weights as large as {largest:.3g} are beyond what {kind.name} can hold. Use BF16 or F32.")


def _reals(array: ArrayLike, what: str) -> NDArray[np.floating]:
    """Contiguous, and of a type that kernels read."""
    try:
        values = np.asarray(array)
        if not real_type(values.dtype):
            with np.errstate(over="raise"):
                values = values.astype(np.float32, casting="same_kind")
    except (TypeError, ValueError, FloatingPointError) as error:
        raise Error(f"The {what} must be an array of real numbers that fit float32: {error}") from error
    return np.ascontiguousarray(values)


def _column_weights(importance: ArrayLike | None, row_length: int) -> NDArray[np.float32]:
    if importance is None:
        return np.ones(row_length, np.float32)
    weights = _reals(importance, "importance").astype(np.float32)
    if weights.shape != (row_length,):
        raise Error(f"The importance has shape {weights.shape}, but needs one number for each of {row_length} columns.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise Error("The importance must be finite and not negative.")
    return weights
