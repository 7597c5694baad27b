import ml_dtypes
import numpy as np
import pytest
from support.graphs import assert_close, check_against_reference, matrix, normal, one_run, vector

from ferrule.backends.cpu.backend import CpuBackend
from ferrule.formats.decode import dequantize
from ferrule.formats.panels import block_layout
from ferrule.formats.reals import REAL_TYPES
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.graph import build
from ferrule.graph.nodes import Graph
from ferrule.jit.targets import TARGETS, available_targets
from ferrule.layers.activations import silu

BLOCK_TYPES = [kind for kind in TENSOR_TYPES.values() if kind.quantized]
WEIGHT_TYPES = [*REAL_TYPES, *BLOCK_TYPES]


def awkward_depth(kind):
    """Several slabs, the last of them short."""
    return {1: 301, 256: 1280}.get(kind.block_size, 1152 if kind.block_size > 32 else 1120)


def product(backend, weight, *, rounded):
    x = build.floats("x", weight.shape[1])
    program = backend.compile(Graph(build.matmul(x, weight, round_activations=rounded)))
    return lambda rows: program.run(one_run(len(rows)), {"x": rows})


def rounded_product(x, weight):
    """In float64, from activations rounded to 127ths of the greatest in each group."""
    kind = weight.type
    if kind.quantized:
        groups = x.reshape(len(x), -1, {"NVFP4": 16}.get(kind.name, 256 if kind.block_size == 256 else 32))
        greatest = np.abs(groups).max(axis=2, keepdims=True)
        x = (np.rint(groups * (127 / greatest)) * (greatest.astype(np.float64) / 127)).reshape(x.shape)
    return x.astype(np.float64) @ dequantize(weight.raw(), kind).T


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=str)
def test_rounded_product_is_right_and_has_the_same_bits_for_any_number_of_rows(cpu, kind):
    weight = matrix(kind, 83, awkward_depth(kind))
    multiply, x = product(cpu, weight, rounded=True), normal(37, weight.shape[1])
    together = multiply(x)
    assert_close(together, rounded_product(x, weight))
    np.testing.assert_array_equal(multiply(x[36:]), together[36:])
    np.testing.assert_array_equal(multiply(x[5:8]), together[5:8])


@pytest.mark.skipif(TARGETS["avx512-bf16"] not in available_targets(), reason="this processor has no BF16 products")
@pytest.mark.parametrize(("depth", "rounded_to"), [(304, ml_dtypes.bfloat16), (301, np.float32)])
def test_bf16_weights_take_activations_in_bf16(depth, rounded_to):
    weight, x = matrix("BF16", 83, depth), normal(29, depth)
    multiply = product(CpuBackend(2, TARGETS["avx512-bf16"]), weight, rounded=True)
    together = multiply(x)
    assert_close(together, x.astype(rounded_to).astype(np.float64) @ dequantize(weight.raw(), "BF16").T)
    for rows in (1, 3, 8):
        np.testing.assert_array_equal(multiply(x[:rows]), together[:rows])
    x[0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)
    assert np.isnan(multiply(x)[0]).all()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "F16"])
def test_every_height_of_tile_has_the_same_bits(cpu, name):
    multiply, x = product(cpu, matrix(name, 83, 512), rounded=True), normal(30, 512)
    together = multiply(x)
    for rows in range(1, 14):
        np.testing.assert_array_equal(multiply(x[:rows]), together[:rows])


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_times_extreme_activations_do_not_saturate(cpu, name, fill):
    weight = matrix(name, 16, 256)
    blocks = weight.stored.reshape(-1, weight.type.block_bytes)
    floats = np.unique(
        np.concatenate([leaf.positions[0] // 8 for leaf in weight.type.storage.weight.leaves if leaf.width == 16])
    )
    blocks[:, np.setdiff1d(np.arange(blocks.shape[1]), floats)] = fill
    multiply, x = product(cpu, weight, rounded=True), np.float32([[1], [-1]] * 18).repeat(256, axis=1)
    for rows in (1, 3, 36):
        assert_close(multiply(x[:rows]), rounded_product(x[:rows], weight))


@pytest.mark.parametrize("kind", [*REAL_TYPES, *(TENSOR_TYPES[name] for name in ("Q8_0", "Q5_1", "Q4_K"))], ids=str)
def test_exact_product_is_right_and_has_the_same_bits_for_any_number_of_rows(cpu, kind):
    weight = matrix(kind, 83, awkward_depth(kind))
    multiply, x = product(cpu, weight, rounded=False), normal(29, weight.shape[1])
    together = multiply(x)
    assert_close(together, x.astype(np.float64) @ dequantize(weight.raw(), kind).T)
    np.testing.assert_array_equal(multiply(x[28:]), together[28:])
    np.testing.assert_array_equal(multiply(x[5:9]), together[5:9])


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=str)
@pytest.mark.parametrize("multiplied", [True, False])
def test_a_table_gives_every_weight_exactly_from_panels_and_from_rows(cpu, kind, multiplied):
    weight = matrix(kind, 83, awkward_depth(kind))
    ids = np.random.default_rng(0).permutation(83).astype(np.int32)
    found = build.gather(weight, build.ids("ids", 83))
    if multiplied:
        found = build.elementwise(
            lambda x, _: x, found, build.part(build.matmul(found, weight, round_activations=False), 0, 1)
        )
    rows = cpu.compile(Graph(found)).run(one_run(83), {"ids": ids})
    np.testing.assert_array_equal(rows, dequantize(weight.raw(), kind)[ids])


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=str)
def test_panels_are_no_larger_than_the_file(kind):
    assert block_layout(kind).size <= kind.block_bytes


@pytest.mark.parametrize(
    ("name", "rows", "width", "depth"), [("Q8_0", 1300, 1, 32), ("Q4_K", 300, 17, 8192), ("F16", 700, 3, 1)]
)
def test_many_rows_are_cut_into_bands(cpu, name, rows, width, depth):
    weight = matrix(name, width, depth)
    multiply, x = product(cpu, weight, rounded=True), normal(rows, depth)
    together = multiply(x)
    np.testing.assert_array_equal(together, np.concatenate([multiply(x[i : i + 50]) for i in range(0, rows, 50)]))
    assert_close(together.T, rounded_product(x, weight).T)


@pytest.mark.parametrize("rows", [1, 7])
def test_maps_fused_into_a_product_over_inner_axes(backend, rows):
    x = build.floats("x", 3, 21)
    gate, up = (build.matmul(x, matrix("F32", 37, 21, seed), round_activations=True) for seed in (1, 2))
    y = build.elementwise(lambda g, u, b: silu(g) * u + b, gate, up, build.parameter(vector(37), 37))
    check_against_reference(backend, y, one_run(rows), x=normal(rows, 3, 21))


@pytest.mark.parametrize("name", ["Q4_1", "Q8_0", "Q4_K"])
def test_large_activations_keep_their_sums(cpu, name):
    weight, x = matrix(name, 16, 256), np.full((1, 256), 3000, np.float32)
    assert_close(product(cpu, weight, rounded=True)(x), x.astype(np.float64) @ dequantize(weight.raw(), name).T)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_does_not_hide_a_value_that_is_not_finite(cpu, poison):
    x = normal(37, 256)
    x[1, 77], x[2] = poison, 0
    y = product(cpu, matrix("Q4_K", 16, 256), rounded=True)(x)
    assert not np.isfinite(y[1]).any() and np.isfinite(y[0]).all() and not y[2].any()


def test_a_matrix_over_two_gibibytes(cpu):
    if cpu.target.name != "generic":
        pytest.skip("offsets are the same code on every target, and this takes 2 GB")
    weight = matrix("F32", 1, 4096)
    weight.shape = (2**31 // (4 * 4096) + 70, 4096)
    stored = np.zeros((weight.shape[0], 4 * 4096), np.uint8)
    stored[-1], weight.stored = weight.stored, stored
    x = normal(1, 4096)
    y = product(cpu, weight, rounded=True)(x)
    assert_close(y[:, -1:], x.astype(np.float64) @ stored[-1:].view(np.float32).T, tolerance=1e-5)
    assert not y[:, :-1].any()
