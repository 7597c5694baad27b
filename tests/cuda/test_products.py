"""Each method of multiplying, for each format, against float64."""

import numpy as np
import pytest
from support.cuda import FULL, open_cuda, tolerance
from support.graphs import StoredWeight, assert_close, matrix, normal, one_run, vector

from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.formats.decode import dequantize
from ferrule.formats.reals import REAL_TYPES
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.graph import build
from ferrule.graph.nodes import Graph
from ferrule.layers.activations import silu

WEIGHT_TYPES = [kind.name for kind in TENSOR_TYPES.values() if kind.quantized or kind in REAL_TYPES]
SOME_TYPES = WEIGHT_TYPES if FULL else ["F16", "Q5_1", "Q4_K"]
IN_HALVES = 1e-3  # both operands have 11 bits


def product(weight, x, *, rounded=True):
    graph = Graph(build.matmul(build.floats("x", weight.shape[1]), weight, round_activations=rounded))
    return open_cuda().compile(graph).run(one_run(len(x)), {"x": x}), max(tolerance(graph), 3e-6)


def exact(weight, x):
    return x.astype(np.float64) @ dequantize(weight.raw(), weight.type).T


def in_bytes(x):
    groups = x.reshape(len(x), -1, 32)
    greatest = np.abs(groups).max(axis=2, keepdims=True)
    return (np.rint(groups * (127 / greatest)) * (greatest.astype(np.float64) / 127)).reshape(x.shape)


def awkward(name, rows=37):
    """An odd number of units, and a last panel that is not full."""
    size = TENSOR_TYPES[name].block_size
    return matrix(name, rows, {1: 151, 32: 192}.get(size, 3 * max(size, 128)))


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_one_row(name):
    weight = awkward(name)
    y, allowed = product(weight, x := normal(1, weight.shape[1]))
    assert_close(y, exact(weight, in_bytes(x) if weight.type.quantized else x), allowed)


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_a_table_gives_every_weight_exactly(name):
    size = TENSOR_TYPES[name].block_size
    weight, ids = matrix(name, 37, 3 * size if FULL else size), np.random.default_rng(0).permutation(37).astype("i4")
    rows = open_cuda().compile(Graph(build.gather(weight, build.ids("ids", 37)))).run(one_run(37), {"ids": ids})
    np.testing.assert_array_equal(rows, dequantize(weight.raw(), name)[ids])


@pytest.mark.parametrize("name", SOME_TYPES)
def test_tiles_in_half_and_in_single_precision(name):
    weight = awkward(name)
    x = normal(9, weight.shape[1]) * np.logspace(-12, 12, 9, dtype=np.float32)[:, None]  # far outside F16's range
    assert_close(product(weight, x)[0], exact(weight, x), IN_HALVES)
    y, allowed = product(weight, x, rounded=False)
    assert_close(y, exact(weight, x), allowed)


@pytest.mark.parametrize(
    ("name", "outputs", "depth", "rows"),
    [
        ("Q8_0", 33, 32 * 19, 3),  # more units than warps
        ("Q6_K", 5, 512, 2),
        ("Q4_0", 130, 1152, 17),  # in parts
        ("BF16", 20, 1100, 5),
        ("Q5_0", 130, 96, 130),
        ("Q4_0", 130, 96, 260),  # unpacked first
    ],
)
def test_more_rows(name, outputs, depth, rows):
    weight, x = matrix(name, outputs, depth), normal(rows, depth)
    y, allowed = product(weight, x)
    assert_close(y, exact(weight, in_bytes(x) if rows <= 4 else x), allowed if rows <= 4 else 2 * IN_HALVES)


def test_the_largest_tiles():
    backend, weight, x = open_cuda(), matrix("F16", 130, 70), normal(600, 70)
    backend.machine.chip = backend.machine.chip._replace(processors=1, shared_bytes=227 << 10)
    graph = Graph(build.matmul(build.floats("x", 70), weight, round_activations=True))
    assert_close(backend.compile(graph).run(one_run(600), {"x": x}), exact(weight, x), IN_HALVES)


@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize("experts", [False, True])
def test_rounding_by_the_step_before(rows, experts):
    def multiply(x, outputs, seed):
        weight = matrix("Q8_0", (3 if experts else 1) * outputs, x.shape[-1], seed)
        if not experts:
            return build.matmul(x, weight, round_activations=True)
        stacked = StoredWeight(weight.type, (3, outputs, x.shape[-1]), weight.stored.reshape(3, outputs, -1))
        return build.expert_matmul(x, stacked, chosen, round_activations=True)

    chosen = build.top_k(build.floats("scores", 3), 2)
    x = build.norm(build.floats("x", 96), build.parameter(vector(96), 96), 1e-5)
    hidden = build.elementwise(lambda gate, up: silu(gate) * up, multiply(x, 64, 1), multiply(x, 64, 2))
    graph, inputs = Graph(multiply(hidden, 37, 3)), {"x": normal(rows, 96), "scores": normal(rows, 3)}
    actual, expected = (each.compile(graph).run(one_run(rows), inputs) for each in (open_cuda(), ReferenceBackend()))
    assert_close(actual, expected, 2e-2 if rows <= 4 else 2 * IN_HALVES)  # int8 has 7 bits


@pytest.mark.parametrize("rows", [4, 9])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_does_not_hide_a_value_that_is_not_finite(poison, rows):
    x = normal(rows, 64)
    x[1, 17], x[2] = poison, 0
    y, _ = product(matrix("Q4_1", 16, 64), x)
    assert not np.isfinite(y[1]).any() and np.isfinite(y[0]).all() and not y[2].any()
