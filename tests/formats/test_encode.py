import functools

import gguf
import ml_dtypes
import numpy as np
import pytest
from support.models import SMOL
from support.peer import ggml

import ferrule
from ferrule.formats.encoders.efforts import EFFORTS
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.jit import available_targets
from ferrule.store.resolve import resolve

# The root-mean-square error of llama.cpp's encoders on NORMAL, against the weights' own root mean square.
PEER_ERRORS = {
    "Q1_0": 0.6012,
    "Q2_0": 0.7185,
    "Q4_0": 0.08603,
    "Q4_1": 0.07825,
    "Q5_0": 0.04285,
    "Q5_1": 0.03793,
    "Q8_0": 0.005353,
    "Q2_K": 0.2982,
    "Q3_K": 0.1509,
    "Q4_K": 0.07145,
    "Q5_K": 0.03603,
    "Q6_K": 0.01769,
    "TQ1_0": 0.8099,
    "TQ2_0": 0.8099,
    "IQ4_NL": 0.07614,
    "IQ4_XS": 0.07677,
    "MXFP4": 0.1153,
    "NVFP4": 0.09537,
    "IQ3_XXS": 0.2144,
    "IQ3_S": 0.1675,
    "IQ2_XXS": 0.343,
    "IQ2_XS": 0.2998,
    "IQ2_S": 0.2665,
    "IQ1_S": 0.4861,
    "IQ1_M": 0.5852,
}
NORMAL = np.random.default_rng(0).standard_normal((37, 1024), np.float32)


def round_trip(x, name, importance=None):
    return ferrule.dequantize(ferrule.quantize(x, name, importance), name)


def relative_error(x, name):
    return np.linalg.norm(round_trip(x, name) - x) / np.linalg.norm(x)


@functools.cache
def real_weights():
    with ferrule.gguf.open(resolve(f"{SMOL}:F16")) as file:
        return np.concatenate([file.tensors[f"blk.{layer}.ffn_down.weight"].numpy()[:16] for layer in (0, 11, 29)])


@pytest.mark.parametrize("name", EFFORTS)
def test_error_is_at_most_the_peers(name):
    assert relative_error(NORMAL, name) <= 1.005 * PEER_ERRORS[name]  # 1.01 in squared error


@pytest.mark.parametrize("target", available_targets()[1:], ids=str)
@pytest.mark.parametrize("name", ["Q5_1", "Q4_K", "IQ4_XS", "IQ2_XXS"])
def test_every_target_encodes_as_well(name, target, monkeypatch):
    monkeypatch.setenv("FERRULE_CPU_TARGET", target.name)
    assert relative_error(NORMAL, name) <= 1.005 * PEER_ERRORS[name]  # 1.01 in squared error


@pytest.mark.parametrize("name", EFFORTS)
@pytest.mark.parametrize("weighted", [False, True])
def test_error_on_real_weights_is_at_most_llama_cpps(name, weighted):
    library, kind, x = ggml(), TENSOR_TYPES[name], real_weights()
    importance = np.exp(np.random.default_rng(0).standard_normal(x.shape[1], np.float32) * weighted)
    ours = ferrule.quantize(x, name, importance if weighted else None)
    theirs, given = np.empty_like(ours), weighted or library.ggml_quantize_requires_imatrix(kind.id) & 1
    library.ggml_quantize_chunk(
        kind.id, x.ctypes.data, theirs.ctypes.data, 0, *x.shape, importance.ctypes.data if given else None
    )
    errors = [((ferrule.dequantize(raw, name) - x) ** 2 * importance).sum() for raw in (ours, theirs)]
    assert errors[0] <= 1.01 * errors[1]


@pytest.mark.parametrize("name", EFFORTS)
def test_important_columns_are_kept_better(name):
    importance = np.where(np.arange(1024) % 8 == 0, 100, 1)
    plain, weighted = (((round_trip(NORMAL, name, given) - NORMAL)[:, ::8] ** 2).sum() for given in (None, importance))
    little_to_choose = name in ("Q1_0", "TQ1_0", "TQ2_0", "MXFP4")
    assert weighted < (1 if little_to_choose else 0.9) * plain


@pytest.mark.parametrize("name", EFFORTS)
def test_degenerate_blocks_and_zero_importance_give_finite_weights(name):
    x = np.repeat(np.float32([[0], [0.25], [-3], [1e-42], [1e-20], [1e-7], [0], [0]]), 256, axis=1)
    x[6, 17], x[7] = 1, NORMAL[0, :256] * 1e-3 + 1
    for importance in (None, np.zeros(256), np.eye(256)[3], np.full(256, 1e30)):
        y = round_trip(x, name, importance)
        assert np.isfinite(y).all() and np.abs(y[[0, 3, 4]]).max() < 1e-19
        np.testing.assert_allclose(y[1:3].mean(axis=1), [0.25, -3], rtol=0.2)


@pytest.mark.parametrize("name", EFFORTS)
def test_a_block_does_not_depend_on_its_neighbours_or_the_threads(name):
    whole = ferrule.quantize(NORMAL.reshape(37, 1, 1024), name, threads=3)
    np.testing.assert_array_equal(ferrule.quantize(NORMAL[36, :256], name), whole[36, 0, : whole.shape[2] // 4])


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0", "Q2_0", "Q4_0", "Q8_0"])
def test_ternary_weights_are_kept_exactly(name):
    x = np.random.default_rng(0).integers(-1, 2, (5, 512)) * np.float32(127 / 256)
    error = np.abs(round_trip(x, name) - x).max()
    assert error == 0 if name.startswith(("T", "Q2")) else error < 1e-3


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "F8_E4M3"])
@pytest.mark.parametrize("source", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_plain_floats_round_to_the_nearest(name, source):
    x = (NORMAL[:, :999:3] * 30).astype(source)
    np.testing.assert_array_equal(
        ferrule.quantize(x, name), x.astype(np.float32).astype(TENSOR_TYPES[name].storage).view(np.uint8)
    )


def test_the_gguf_package_reads_what_we_write():
    raw = ferrule.quantize(NORMAL, "q6_k")
    assert np.abs(gguf.dequantize(raw, gguf.GGMLQuantizationType.Q6_K) - NORMAL).max() < 0.1


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "F8_E4M3", *EFFORTS])
def test_weights_that_cannot_be_stored_are_refused(name):
    x = NORMAL.copy()
    for poison in (np.nan, -np.inf):
        x[36, 1000] = poison
        with pytest.raises(ferrule.Error, match="NaN or infinity"):
            ferrule.quantize(x, name)
    for large in () if name in ("F32", "BF16", "MXFP4") else (1e12, -3e38):
        x[36, 1000] = large
        with pytest.raises(ferrule.Error, match=f"beyond what {name} can hold"):
            ferrule.quantize(x, name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((NORMAL[:, :288], "Q4_K"), "blocks of 256, and 288"),
        ((NORMAL, "I32"), "not a type for weights"),
        ((NORMAL, "Q4_K_M"), "Did you mean Q4_K"),
        ((NORMAL, "Q4_0", np.ones(5)), "each of 1024 columns"),
        ((NORMAL, "Q4_0", -np.ones(1024)), "not negative"),
        ((NORMAL * 1j, "Q4_0"), "real numbers"),
        ((np.full(32, 1e300), "Q4_0"), "fit float32"),
        ((NORMAL / 2000, "NVFP4"), "would lose most"),
        ((["a"] * 32, "Q4_0"), "real numbers"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.quantize(*arguments)


def test_empty_arrays():
    assert ferrule.quantize(np.zeros((0, 64)), "Q4_0").shape == (0, 36)
    assert ferrule.dequantize(np.zeros((0, 36), np.uint8), "Q4_0").shape == (0, 64)
