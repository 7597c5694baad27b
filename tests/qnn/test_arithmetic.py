"""What F16 does to ops on the HTP emulator: results are right within its range, and refused beyond it."""

import numpy as np
import pytest
from support.graphs import StoredWeight, assert_close, check_against_reference, matrix, normal, one_run, vector
from support.qnn import emulator

import ferrule
from ferrule.backends.qnn.elementwise import recognized
from ferrule.backends.qnn.onnx_graph import OnnxGraph
from ferrule.backends.qnn.tensor_types import TYPES, onnx_type, type_of
from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.formats.tensor_types import tensor_type
from ferrule.graph import build
from ferrule.graph.expression import Expression, exp, log, maximum, sin, square
from ferrule.graph.nodes import Graph
from ferrule.layers import activations

X = build.floats("x", 64)
HALVES = np.arange(1 << 16, dtype="u2").view("f2")


def run(backend, result, x):
    return backend.compile(Graph(result)).run(one_run(len(x)), {"x": np.float32(x)})


def stored(values):
    return StoredWeight(tensor_type("F32"), values.shape, np.float32(values).view("u1"))


@pytest.mark.parametrize("name", ["sigmoid", "silu", "elu", "gelu", "gelu_tanh", "tanh", "softplus"])
def test_an_activation_is_right_over_all_of_f16(name):
    x = np.sort(HALVES[np.abs(HALVES) < 65504])[::31][: 16 * 128].reshape(16, 128)
    y = build.elementwise(getattr(activations, name), build.floats("x", 128))
    np.testing.assert_allclose(run(emulator(), y, x), run(ReferenceBackend(), y, x), rtol=3e-3, atol=5e-3)


def test_a_function_is_known_by_its_values_and_a_near_one_is_not():
    a, b = Expression.input(0), Expression.input(1)
    assert recognized((a + b) * activations.sigmoid(a + b)) == ("silu", a + b)
    for other in (a * activations.sigmoid(b), a * activations.sigmoid(1.001 * a), activations.silu(a) + 1e-4):
        assert recognized(other) is None


def test_logarithm_sine_square_and_maximum():
    y = build.elementwise(lambda a, b: log(1 + square(a)) * b + sin(a) - maximum(0.0, a), X, build.part(X, 63, 1))
    check_against_reference(emulator(), y, one_run(9), x=normal(9, 64) * 3)


@pytest.mark.parametrize("centred", [False, True])
def test_norm_of_activations_as_large_as_real_ones(centred):
    y = build.norm(build.floats("x", 5, 577), build.parameter(vector(577), 577), 1e-6, centred=centred)
    x = normal(9, 5, 577) * np.logspace(-4, 4, 9, dtype="f4")[:, None, None]
    x[-1, :, 3] = 60000
    check_against_reference(emulator(), y, one_run(9), x=x)


def test_norm_of_each_head():
    y = build.norm(build.floats("x", 6, 16), build.parameter(vector(16), 16), 1e-6)
    check_against_reference(emulator(), y, one_run(9), x=normal(9, 6, 16))


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q4_0", "Q8_0", "Q4_1", "Q4_K"])
def test_products_of_rank_four(kind):
    y = build.matmul(build.floats("x", 2, 3, 256), matrix(kind, 37, 256), round_activations=True)
    check_against_reference(emulator(), y, one_run(5), x=normal(5, 2, 3, 256))


def test_a_table_is_looked_up_exactly():
    y, ids = (
        build.gather(matrix("Q4_K", 83, 256), build.ids("ids", 83)),
        {"ids": np.arange(83, dtype="i4")[::-1].copy()},
    )
    found = (each.compile(Graph(y)).run(one_run(83), ids) for each in (emulator(), ReferenceBackend()))
    assert_close(*found, tolerance=0)


def normed(x):
    return build.norm(x, build.parameter(vector(64), 64), 1e-5)


@pytest.mark.parametrize(
    ("y", "fine", "too_much", "message"),
    [
        (build.matmul(X, stored(np.ones((64, 64))), round_activations=False), 1000, 1100, "result of MatMul with"),
        (build.add(X, X), 32000, 33000, "result of an elementwise op"),
        (build.elementwise(lambda x: x * x / 1000, X), 250, 260, "result of an elementwise op"),
        (build.elementwise(exp, X), 11, 300, "result of an elementwise op"),
        (build.elementwise(lambda x: 1000 / x, X), 16000, 17000, "divisor"),
        (build.elementwise(lambda x: 1e-3 / x, X), 1e-4, 1e-6, "inverse"),
    ],
)
def test_an_overflow_that_a_norm_would_hide_is_an_error(y, fine, too_much, message):
    graph = Graph(normed(y), other_results=(y,))
    program, x = emulator().compile(graph), np.ones((1, 64), "f4")
    with pytest.raises(ferrule.Error, match=f"{message}.* --device cpu"):
        program.results(one_run(1), {"x": x * too_much})
    assert_close(program.results(one_run(1), {"x": x * fine})[1], run(ReferenceBackend(), y, x * fine), 3e-3)


def test_a_weight_beyond_f16_is_named():
    with pytest.raises(ferrule.Error, match="weight is beyond 65,504"):
        run(emulator(), build.matmul(X, stored(np.full((2, 64), 1e5)), round_activations=False), np.zeros((1, 64)))


def test_types_map_both_ways():
    for row in TYPES.values():
        assert type_of(f"tensor({onnx_type(row.dtype)})", row.bits) == row


@pytest.mark.parametrize("name", ["I32", "U32"])
def test_indices_may_be_unsigned(name):
    graph, dtype = OnnxGraph(emulator().target), TYPES[name].dtype
    from ferrule.backends.qnn.provider import Session

    table, given = normal(5, 8).astype("f2"), graph.input((2,), dtype)
    signed = graph.add("Cast", given, to=6)  # ONNX's Gather takes no other
    result = graph.output(graph.add("Gather", graph.reals(table), signed), (2, 8))
    np.testing.assert_array_equal(Session(graph).run({given: np.array([4, 1], dtype)})[result], table[[4, 1]])


def test_an_op_that_qnn_lacks_is_named_and_never_left_to_onnx_runtime():
    graph = OnnxGraph(emulator().target)
    from ferrule.backends.qnn.provider import Session

    graph.label, x = "the test", graph.input((4, 4), np.dtype("f2"))
    graph.output(graph.add("Tanh", graph.add("Trilu", graph.add("Sigmoid", x))), (4, 4))
    with pytest.raises(ferrule.Error, match=r"qnn:htp cannot run Trilu in the test\. Use --device cpu"):
        Session(graph)
