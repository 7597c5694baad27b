"""The tables that formats look values up in. The published ones come from the `gguf` package."""

from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


@cache
def grid(name: str) -> NDArray[np.int8]:
    """[entries, 4 or 8]: the points that an IQ format chooses among."""
    from gguf import quants

    source = getattr(quants, name)
    source.init_grid()
    return np.asarray(source.grid, np.int8).reshape(source.grid_shape)


@cache
def levels(name: str) -> NDArray[np.int8]:
    """[16, 1]: the values of an unevenly spaced 4-bit code."""
    from gguf import quants

    return np.array(getattr(quants, name).kvalues, np.int8)[:, None]


# FP4 levels are doubled to make them integers, so both tables of scales are halved.


def power_of_two_scales() -> NDArray[np.float32]:
    return np.ldexp(np.float32(1), np.arange(256) - 128)[:, None]


def fp8_scales() -> NDArray[np.float32]:
    """[256, 1]: E4M3 without its sign. Of the two bytes that mean NaN, one counts as zero and one as a number."""
    scales = np.abs(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32))
    scales[[127, 255]] = 0, 480
    return scales[:, None] / 2
