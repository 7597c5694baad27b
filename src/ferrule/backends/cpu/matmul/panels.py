"""Placing a model's matrices in memory, and filling them from its file."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu.matmul.choice import choose_method, split_work
from ferrule.backends.cpu.matmul.layout import panel_block_bytes, panel_rows
from ferrule.backends.cpu.matmul.panel_file import NoRoomOnDisk, mapped_panels
from ferrule.backends.cpu.matmul.repack import repack_blocks, repack_reals
from ferrule.base.errors import Error
from ferrule.base.files import Stamp
from ferrule.base.machine import free_memory
from ferrule.base.memory import allocate
from ferrule.graph.ops import Weight
from ferrule.jit import CACHE_LINE, Pool, Target, ceil_div

_SPARE_ENTRIES = 32  # kernels look a job's worth of panels past the last one, and another to prefetch
_FILL_BYTES = 32 << 20  # of the file are resident at a time
_WORKING_BYTES = 384 << 20  # of memory must be left beside the panels, for the cache and the activations


class Panels:
    """Holds each matrix once, as a table of its panels' addresses.

    The panels that one thread reads while generating lie end to end, in the order that it reads them, so its
    prefetching runs on from each matrix into the next. Panels that memory cannot hold lie in a file, matrix by matrix.
    """

    def __init__(
        self, stages: Sequence[Sequence[Weight]], sources: Sequence[Stamp], target: Target, pool: Pool
    ) -> None:
        self._target, self._pool = target, pool
        owners = {weight: threads for stage in reversed(stages) for weight, threads in self._owners(stage).items()}
        weights = list(dict.fromkeys(weight for stage in stages for weight in stage))
        counts = [len(owners[weight]) for weight in weights]
        sizes = np.repeat(np.array([self._panel_bytes(weight) for weight in weights], np.int64), counts)
        needed, free, order = int(sizes.sum()), free_memory(), np.arange(len(sizes))
        mapped = None
        if sources and needed > max(free - _WORKING_BYTES, 0):
            layout = ascii((target.lanes, [(weight.name, weight.shape, weight.type) for weight in weights]))
            with contextlib.suppress(*[NoRoomOnDisk] * (needed <= free)):  # then memory will have to do
                mapped = mapped_panels(sources, layout, needed, lambda: self._in_order(weights))
        if mapped is not None:
            self._memory = mapped
        elif needed > free:
            raise Error(
                f"The model's weights take {needed / 1e9:.1f} GB and only {free / 1e9:.1f} GB of memory is free. "
                "Close other programs, or use a smaller file type."
            )
        else:
            self._memory = allocate(needed, huge_pages=True)
            order = np.argsort(np.concatenate([order[:0], *(owners[each] for each in weights)]), kind="stable")
        addresses = np.empty_like(sizes)
        addresses[order] = self._memory.ctypes.data + np.cumsum(sizes[order]) - sizes[order]
        self.tables: dict[Weight, NDArray[np.int64]] = {}
        for weight, table in zip(weights, np.split(addresses, np.cumsum(counts)), strict=False):
            self.tables[weight] = np.append(table, [table[-1]] * _SPARE_ENTRIES)
            for rows, panels in self._parts(weight) if mapped is None else ():
                self._repack(weight, rows, table[:panels])
                table = table[panels:]

    def _panel_bytes(self, weight: Weight) -> int:
        size = weight.shape[-1] // weight.type.block_size * panel_block_bytes(weight.type, self._target.lanes)
        return ceil_div(size, CACHE_LINE) * CACHE_LINE

    def _owners(self, stage: Sequence[Weight]) -> dict[Weight, NDArray[np.int64]]:
        """For each panel of matrices that are multiplied in one stage, the thread whose share it is."""
        items, experts, first = {}, {}, 0
        for weight in stage:
            starts = np.arange(0, weight.shape[-2], panel_rows(weight.type, self._target.lanes))
            if len(weight.shape) == 3:  # any thread may get any expert, so they come last
                experts[weight] = np.full(weight.shape[0] * len(starts), self._pool.threads)
                continue
            method = choose_method(
                weight.type, self._target, 1, weight.shape[0], round_activations=weight.type.quantized
            )
            split = split_work(method, 1, *weight.shape, self._pool.threads)
            items[weight] = first + starts // split.item_columns
            first += split.items
        return {weight: item * self._pool.threads // first for weight, item in items.items()} | experts

    def _in_order(self, weights: list[Weight]) -> Iterator[NDArray[np.uint8]]:
        for weight in weights:
            for rows, panels in self._parts(weight):
                part = np.zeros(panels * (size := self._panel_bytes(weight)), np.uint8)
                self._repack(weight, rows, part.ctypes.data + size * np.arange(panels))
                yield part

    def _parts(self, weight: Weight) -> Iterator[tuple[NDArray[np.uint8], int]]:
        """Stored rows, and how many panels they make."""
        kind, (rows, depth), raw = weight.type, weight.shape[-2:], weight.raw()
        assert raw.shape == (*weight.shape[:-1], kind.row_bytes(depth))
        height = panel_rows(kind, self._target.lanes)
        step = ceil_div(_FILL_BYTES, height * raw.shape[-1]) * height
        as_one = raw.ndim == 2 or (rows % height == 0 and raw.flags.c_contiguous)  # each expert starts a panel
        for matrix in [raw.reshape(-1, raw.shape[-1])] if as_one else raw:
            for start in range(0, len(matrix), step):
                yield (part := np.ascontiguousarray(matrix[start : start + step])), ceil_div(len(part), height)
                weight.release()

    def _repack(self, weight: Weight, rows: NDArray[np.uint8], addresses: NDArray[np.int64]) -> None:
        kind, depth = weight.type, weight.shape[-1]
        if kind.quantized:
            kernel = repack_blocks.address(self._target, kind=kind)
        else:
            kernel = repack_reals.address(self._target, kind=kind, depth=depth)
        arguments = [rows.ctypes.data, addresses.ctypes.data, len(rows), depth // kind.block_size]
        self._pool.launch(kernel, arguments, len(addresses))
