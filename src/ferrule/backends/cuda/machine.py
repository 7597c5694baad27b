"""Where kernels run. Everything else in this back end is the same on a card and in the interpreter."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import triton
from numpy.typing import NDArray

from ferrule.backends.cuda.compiler import Chip, compile_kernels, with_cache
from ferrule.backends.cuda.steps import Launch
from ferrule.base.errors import Error

_capturing = threading.Lock()  # torch allows a process one capture at a time


class Machine(Protocol):
    name: str
    chip: Chip

    def free_memory(self) -> int: ...

    def allocate(self, size: int) -> torch.Tensor:
        """Bytes, of any content."""

    def staging(self, size: int) -> torch.Tensor:
        """Bytes of the host's, which are quick to copy over."""

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that starts them all, and does not wait."""

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
        """Copies, once all that was started has ended."""


class Card:
    """All work goes to the card's default stream, so it happens in the order that it was asked for."""

    def __init__(self, index: int) -> None:
        self.name, self._device = f"cuda:{index}", torch.device("cuda", index)
        card = torch.cuda.get_device_properties(index)
        overlaps = card.major >= 9 and os.environ.get("FERRULE_CUDA_OVERLAP") != "0"
        architecture = 10 * card.major + card.minor
        self.chip = Chip(architecture, card.multi_processor_count, card.shared_memory_per_block_optin, overlaps)
        try:
            with_cache(lambda: triton.runtime.driver.active)  # which builds its launcher
        except Exception as error:  # Triton raises nothing more exact
            raise Error(
                f"Triton could not build its launcher for {self.name} ({error!s:.300}). "
                "Install a C compiler and Python's headers, such as gcc and python3-dev."
            ) from error

    def free_memory(self) -> int:
        """With the blocks that torch keeps, but not the gaps in those that it uses, which a page may not fit."""
        stats = torch.cuda.memory_stats(self._device)
        kept, used, gaps = (
            stats.get(f"{each}_bytes.all.current", 0) for each in ("reserved", "active", "inactive_split")
        )
        return torch.cuda.mem_get_info(self._device)[0] + kept - used - gaps

    def allocate(self, size: int) -> torch.Tensor:
        try:
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError:
            raise Error(
                f"{self.name} has no room for another {size:,} bytes. Close what else uses it, or lower the chunk size."
            ) from None

    def staging(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        if not launches:
            return lambda: None
        binaries = compile_kernels((each.kernel for each in launches), self.chip, self._device.index)
        with torch.cuda.device(self._device):
            starters = [binaries[each.kernel][each.items, 1, 1] for each in launches]  # this loads them
            with _captured(graph := torch.cuda.CUDAGraph()):
                for start, launch in zip(starters, launches, strict=True):
                    start(*launch.arguments)
        return graph.replay

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
        copies = [each.to("cpu", non_blocking=True) for each in tensors]
        torch.cuda.current_stream(self._device).synchronize()
        return [each.numpy() for each in copies]


@contextlib.contextmanager
def _captured(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """`torch.cuda.graph` would also empty the allocator's cache. Other models' threads go on meanwhile."""
    with _capturing, torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
