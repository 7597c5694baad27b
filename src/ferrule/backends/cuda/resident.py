"""What stays on the card for as long as a program does: its weights, and its pieces of state."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.backends.cuda.kernels.matrix import Matrix
from ferrule.backends.cuda.kernels.tables import ADDRESS_UNIT
from ferrule.backends.cuda.kernels.unpack import PANEL_ROWS, table_of
from ferrule.backends.cuda.language import ceil_div
from ferrule.backends.cuda.machine import Machine
from ferrule.backends.cuda.steps import Buffer, Number
from ferrule.formats.panels import block_layout
from ferrule.formats.reals import BF16, F8_E4M3, F16, F32
from ferrule.formats.tensor_types import TensorType
from ferrule.formats.terms import ZERO_BIT
from ferrule.graph.ops import Store, Weight

UPLOAD_BYTES = 32 << 20  # at a time. Repacking takes a few times as much.
_STORED = {F32: "fp32", F16: "fp16", BF16: "u16", F8_E4M3: "u8"}
_DTYPES = {"float32": "fp32", "float64": "fp64", "uint32": "u32"}
_STATE_ALIGNMENT = 128


def matrix_bytes(weight: Weight) -> int:
    (*experts, outputs, depth), kind = weight.shape, weight.type
    rows = ceil_div(outputs, PANEL_ROWS) * PANEL_ROWS if kind.quantized else outputs
    size = block_layout(kind).size if kind.quantized else kind.block_bytes
    return math.prod(experts) * rows * (depth // kind.block_size) * size


class Resident:
    def __init__(self, machine: Machine, relative: Resident | None = None) -> None:
        """It holds its weights together with `relative`, but its state apart."""
        self.machine = machine
        self.addresses: dict[Buffer, int] = relative.addresses if relative else {}
        self.memory: dict[Buffer, torch.Tensor] = relative.memory if relative else {}
        self.arrays: dict[Hashable, Buffer] = relative.arrays if relative else {}
        self._matrices: dict[Weight, Matrix] = relative._matrices if relative else {}
        self.places: dict[Hashable, tuple[Store, slice]] = {}  # of each owner's state, in a piece
        self._piece_bytes = Counter[Store]()
        self._pieces: dict[tuple[Store, int], torch.Tensor] = {}

    def _keep(self, buffer: Buffer) -> torch.Tensor:
        self.memory[buffer] = memory = self.machine.allocate(buffer.size)
        self.addresses[buffer] = memory.data_ptr()
        return memory

    def array(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> Buffer:
        if key not in self.arrays:
            values = make()
            self.arrays[key] = Buffer(_DTYPES[values.dtype.name], values.size)
            self._keep(self.arrays[key]).copy_(torch.from_numpy(values.flatten().view(np.uint8)))
        return self.arrays[key]

    def matrix(self, weight: Weight) -> Matrix:
        if weight not in self._matrices:
            kind, dtype = weight.type, _STORED.get(weight.type, "u8")
            data = Buffer(dtype, matrix_bytes(weight) // Buffer(dtype, 1).size)
            _upload(weight, self._keep(data))
            weight.release()
            table = None if (words := table_of(kind)) is None else self.array(kind, words.copy)
            self._matrices[weight] = Matrix(data, table, kind, *weight.shape[-2:])
        return self._matrices[weight]

    def place(self, owner: Hashable, store: Store, size: int) -> Number:
        """So many bytes in each piece of a store. All are set aside before the first piece is made."""
        if owner not in self.places:
            assert not self._pieces
            self.places[owner] = store, slice(start := self._piece_bytes[store], start + size)
            self._piece_bytes[store] += ceil_div(size, _STATE_ALIGNMENT) * _STATE_ALIGNMENT
        return Number(self.places[owner][1].start // ADDRESS_UNIT)

    def piece(self, store: Store, number: int) -> torch.Tensor:
        if (store, number) not in self._pieces:
            self._pieces[store, number] = self.machine.allocate(self._piece_bytes[store])
        return self._pieces[store, number]

    def address(self, store: Store, number: int) -> int:
        return self.piece(store, number).data_ptr() // ADDRESS_UNIT


def _upload(weight: Weight, memory: torch.Tensor) -> None:
    raw, kind, done = weight.raw(), weight.type, 0
    matrices = raw.reshape(-1, *raw.shape[-2:])
    if raw.shape[-2] % PANEL_ROWS == 0:  # no panel has to be filled up
        matrices = matrices.reshape(1, -1, raw.shape[-1])
    height = max(UPLOAD_BYTES // raw.shape[-1] // PANEL_ROWS, 1) * PANEL_ROWS
    for rows in (each[start : start + height] for each in matrices for start in range(0, len(each), height)):
        stored = torch.from_numpy(rows.copy()).to(memory.device)  # torch takes no array that is read-only
        ready = (_in_panels(stored, kind) if kind.quantized else stored).ravel()
        memory[done : done + len(ready)] = ready
        done += len(ready)
    assert done == len(memory)


def _in_panels(rows: torch.Tensor, kind: TensorType) -> torch.Tensor:
    blocks = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % PANEL_ROWS)).view(-1, kind.block_bytes)
    sources, shifts, masks, order = (torch.from_numpy(each).to(rows.device) for each in _repacking(kind))
    repacked = blocks.new_zeros((len(blocks), sources.shape[1]))
    for bit in range(8):
        repacked |= (blocks[:, sources[bit]] >> shifts[bit] & masks[bit]) << bit
    return (
        repacked.view(-1, PANEL_ROWS, rows.shape[1] // kind.block_bytes, sources.shape[1])
        .transpose(1, 2)
        .flatten(2)[:, :, order]
    )


@cache
def _repacking(kind: TensorType) -> list[NDArray[Any]]:
    """Where each [bit, byte] of a repacked block comes from. And the order of a panel's [row, byte]."""
    layout = block_layout(kind)
    slots = sorted(layout.slots, key=lambda slot: slot.offset)
    bits = np.concatenate([slot.sources for slot in slots]).reshape(-1, 8).T.copy()
    places = np.arange(PANEL_ROWS * layout.size).reshape(PANEL_ROWS, -1)
    order = np.concatenate([places[:, slot.offset :][:, : len(slot.sources) // 8].ravel() for slot in slots])
    return [np.maximum(bits, 0) // 8, (bits % 8).astype(np.uint8), (bits != ZERO_BIT).astype(np.uint8), order]
