import ctypes

import gguf
import numpy as np
import pytest
from support.blocks import random_rows
from support.peer import ggml

import ferrule
from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TENSOR_TYPES, tensor_type

BLOCK_TYPES = [kind for kind in TENSOR_TYPES.values() if kind.quantized]
BEYOND_THE_GGUF_PACKAGE = {"Q1_0", "Q2_0", "Q8_1", "Q8_K"}


@pytest.mark.parametrize("kind", [k for k in BLOCK_TYPES if k.name not in BEYOND_THE_GGUF_PACKAGE], ids=str)
def test_decoding_equals_the_gguf_package(kind):
    raw = random_rows(kind, 37, 2048)
    expected = gguf.dequantize(raw, gguf.GGMLQuantizationType(kind.id))
    np.testing.assert_array_equal(dequantize(raw, kind), expected)


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0", "Q8_K", "F8_E4M3"])
def test_decoding_equals_llama_cpp(name):
    kind = tensor_type(name)
    raw = np.arange(256, dtype=np.uint8)[None] if name == "F8_E4M3" else random_rows(kind, 37, 2048)
    actual = dequantize(raw, kind)
    expected, decode = np.empty_like(actual), getattr(ggml(), f"dequantize_row_{name.lower().replace('_k', '_K')}")
    decode(ctypes.c_void_p(raw.ctypes.data), ctypes.c_void_p(expected.ctypes.data), ctypes.c_int64(expected.size))
    np.testing.assert_array_equal(actual, expected)


def test_q8_1_decodes_what_llama_cpp_encodes():
    """No outside program decodes this type."""
    x = np.random.default_rng(0).integers(-127, 128, (9, 32)).astype(np.float32) / 4
    x[:, 3], raw = 127 / 4, np.empty((9, 36), np.uint8)
    ggml().quantize_row_q8_1_ref(
        ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(raw.ctypes.data), ctypes.c_int64(x.size)
    )
    np.testing.assert_array_equal(dequantize(raw, "Q8_1"), x)


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=str)
def test_derived_range_holds_every_code(kind):
    code = kind.storage.weight.code
    values = code.evaluate(np.random.default_rng(0).integers(0, 256, (4096, kind.block_bytes), dtype=np.uint8))
    assert (values.min(), values.max()) == code.range
    assert code.range[0] >= -128 and code.range[1] <= 127


def test_names_parse_in_any_case_and_typos_get_a_hint():
    assert tensor_type("q4_k") is TENSOR_TYPES["Q4_K"]
    with pytest.raises(ferrule.Error, match="Did you mean IQ4_XS"):
        tensor_type("IQ4XS")


def test_bytes_that_are_not_whole_blocks_are_refused():
    with pytest.raises(ferrule.Error, match="35 bytes"):
        dequantize(np.zeros(35, np.uint8), "Q8_0")
    with pytest.raises(ferrule.Error, match="uint8"):
        dequantize(np.zeros(34, np.float32), "Q8_0")
