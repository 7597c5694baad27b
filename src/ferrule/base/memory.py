"""Memory straight from the system: zeroed, aligned to a page, and resident only once it is touched."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error

HUGE_PAGE = 2 << 20


def allocate(size: int, *, huge_pages: bool = False) -> NDArray[np.uint8]:
    """`size` bytes, given back when the last view of them goes.

    Huge pages, where the system has them, make streaming through the memory much quicker.
    """
    alignment = HUGE_PAGE if huge_pages and size >= HUGE_PAGE else 1
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size + alignment)
        else:
            memory = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise Error(f"Out of memory: the system refused another {size / 1e6:,.0f} MB.") from error
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % alignment
    if alignment > 1 and sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return whole[start : start + size]
