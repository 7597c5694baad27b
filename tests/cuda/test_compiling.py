"""Every kernel compiles for Ampere and Hopper, and fits the smallest of their cards. No card is needed."""

import re

import numpy as np
import pytest
from support.cuda import FULL, kernels_of
from support.graphs import StoredWeight, vector

from ferrule.formats.reals import REAL_TYPES
from ferrule.formats.tensor_types import TENSOR_TYPES, tensor_type
from ferrule.graph import build
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import Rope, Window
from ferrule.layers.activations import silu

pytest.importorskip("triton")
from ferrule.backends.cuda.compiler import A100, H100, compile_kernels
from ferrule.backends.cuda.lowering.listing import Sizes

AMPERE = A100._replace(shared_bytes=99 << 10)  # all that those for consumers have
pytestmark = pytest.mark.parametrize("chip", [AMPERE, H100], ids=["sm_80", "sm_90"])
ONE, FEW, BATCH, PROMPT = Sizes(1, 1, 1, 1), Sizes(4, 4, 1, 1), Sizes(32, 32, 32, 1), Sizes(512, 1, 1, 1)
WEIGHT_TYPES = [kind.name for kind in TENSOR_TYPES.values() if kind.quantized or kind in REAL_TYPES]


def blank(name, *shape):
    kind = tensor_type(name)
    return StoredWeight(kind, shape, np.zeros((*shape[:-1], kind.row_bytes(shape[-1])), np.uint8))


def check(chip, results, *sizes):
    """Returns each kernel's PTX, by its name."""
    kernels = [each for result in results for each in kernels_of(Graph(result), chip, *sizes)]
    binaries = compile_kernels(kernels, chip)
    for kernel, binary in binaries.items():
        assert binary.asm["cubin"] and binary.metadata.shared <= chip.shared_bytes, kernel.name
        assert ("griddepcontrol.wait" in binary.asm["ptx"]) == chip.overlaps
    return {kernel.name: binary.asm["ptx"] for kernel, binary in binaries.items()}


@pytest.mark.parametrize("name", WEIGHT_TYPES if FULL else ["Q4_K"])
def test_products(chip, name):
    x, weight = build.floats("x", 512), blank(name, 128, 512)
    ptx = check(chip, [build.matmul(x, weight, round_activations=True)], ONE, BATCH, PROMPT)
    assert "mma" in ptx["matmul"]
    if weight.type.quantized:  # nothing passes between threads before the last sum
        assert len(re.findall(r"\bbar(?:rier)?\.sync", ptx["rounded_matvec"])) <= 3
    if FULL:
        check(chip, [build.matmul(x, weight, round_activations=True)], FEW)
        check(chip, [build.matmul(x, weight, round_activations=False)], BATCH)


SHAPES = [(4, 128, "F16"), (1, 64, "F32"), (8, 64, "Q8_0"), (8, 256, "F16"), (8, 512, "F16"), (2, 256, "F32")]


@pytest.mark.parametrize(("group", "width", "cache_type"), SHAPES if FULL else SHAPES[:1])
def test_attention(chip, group, width, cache_type):
    rope = Rope((1.0,) * (width // 2), interleaved=False)
    q, k, v = (build.floats(name, heads, width) for name, heads in (("q", 8 * group), ("k", 8), ("v", 8)))
    written, sinks = (
        build.cached(build.rope(k, rope), v, 300, cache_type),
        build.parameter(vector(8 * group), 8 * group),
    )
    ptx = check(chip, [build.attention(build.rope(q, rope), written, 0.1, sinks)], ONE, PROMPT)
    assert "mma" in ptx["attend"] and not re.search(
        r"ld\.global\.b(8|16)", ptx["attend"]
    )  # pages are known to be aligned


def test_the_other_ops(chip):
    if chip is AMPERE and not FULL:
        pytest.skip("FERRULE_TEST_CUDA_FULL is not set")
    x, signal, heads = build.floats("x", 64), build.floats("signal", 2, 32), build.floats("heads", 2, 32)
    chosen, gates = build.top_k(x, 2), build.floats("gates", 2)
    experts = build.expert_matmul(x, blank("F16", 64, 32, 64), chosen, round_activations=True)
    results = [
        build.mix(build.elementwise(silu, experts), chosen),
        build.select_outputs(build.part(build.rope(heads, Rope((1.0,), True, 1.1, 0.1, 64)), 1, 9)),
        build.pool(build.gather(blank("F16", 9, 64), build.ids("ids", 9)), first=False),
        build.delta_rule(heads, heads, heads, gates, gates),
        build.convolve(signal, blank("F16", 32, 96), Window(3, before=2, edges="reflect"), round_activations=False),
        build.clip_norm(build.filter_channels(signal, vector(96), Window(3, before=2)), 2, 1e-5),
        build.lstm(build.floats("lstm", 2, 128), blank("F16", 128, 32)),
    ]
    check(chip, results, BATCH, *[ONE, PROMPT] * FULL)
