"""The AMX kernels on processors without AMX: each tile instruction is replaced by vectors that do the same."""

import contextlib
import platform

import numpy as np
import pytest
from support.graphs import matrix, normal, one_run

from ferrule import jit
from ferrule.backends.cpu.backend import CpuBackend
from ferrule.backends.cpu.matmul import tiled
from ferrule.backends.cpu.matmul.choice import choose_method
from ferrule.backends.cpu.matmul.kernels import matmul
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.graph import build
from ferrule.graph.nodes import Graph
from ferrule.jit import i8, i32, u8
from ferrule.jit.targets import TARGETS
from ferrule.jit.targets.x86 import Amx, Avx512

NAMES = "Q4_1", "NVFP4", "Q5_K", "Q6_K"  # groups of 32, 16 and 256; offsets, a centre and signed sub-scales


class Imitation(Avx512):
    name = "imitated-amx"
    has_tiles, pages_at_once = True, Amx.pages_at_once


class Tiles:
    @contextlib.contextmanager
    def configured(self, shapes):
        self._shapes, self._memory = shapes, [jit.scratch(u8, 16 * 64) for _ in shapes]
        yield

    def _rows(self, tile):
        rows, size = self._shapes[tile]
        with jit.loop(rows) as row:
            yield row, self._memory[tile] + row * 64, size

    def clear(self, tile):
        for _, own, size in self._rows(tile):
            own.store(u8(0, size))

    def load(self, tile, source, stride):
        for row, own, size in self._rows(tile):
            own.store((source.cast(u8) + row * stride).load(size))

    def store(self, tile, destination, stride):
        for row, own, size in self._rows(tile):
            (destination.cast(u8) + row * stride).store(own.load(size))

    def multiply(self, sums, rows, quads, *, unsigned_quads=False):
        (height, width), (tall, depth), (count, wide) = (self._shapes[tile] for tile in (sums, rows, quads))
        assert (height, width, depth) == (tall, wide, 4 * count)
        for row, own, _ in self._rows(sums):
            with jit.loop(depth) as index:
                words = (self._memory[quads] + index // 4 * 64).cast(i32).load(16)
                codes = words << (24 - index % 4 * 8).to(i32) >> 24
                factor = self._memory[rows].cast(i8)[row * 64 + index].to(i32)
                own.cast(i32).store(own.cast(i32).load(16) + (codes & 0xFF if unsigned_quads else codes) * factor)


@pytest.mark.skipif(not TARGETS["avx512"].runs_here(), reason="this processor lacks avx512")
@pytest.mark.parametrize("name", NAMES)
def test_tiles_give_the_bits_of_vectors(name, monkeypatch):
    monkeypatch.setattr(tiled, "tiles", Tiles())
    weight = matrix(name, 147, 1280 if TENSOR_TYPES[name].block_size > 32 else 1120)
    graph = Graph(build.matmul(build.floats("x", weight.shape[1]), weight, round_activations=True))
    program, x = CpuBackend(2, Imitation()).compile(graph), normal(37, weight.shape[1])
    alone = [program.run(one_run(1), {"x": row[None]}) for row in x]
    np.testing.assert_array_equal(program.run(one_run(len(x)), {"x": x}), np.concatenate(alone))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="LLVM is set up for this machine's family")
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_tiles_compile(name):
    method = choose_method(TENSOR_TYPES[name], TARGETS["amx"], 37, 147, round_activations=True)
    assert "tdpbssd" in matmul.assembly(TARGETS["amx"], method=method, then=None)
