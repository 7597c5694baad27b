import itertools

import numpy as np
import pytest
from support.backends import allowed, beyond_half
from support.graphs import assert_close, check_against_reference, compiled, matrix, normal, one_run, vector

import ferrule
from ferrule.backends.cpu.backend import CpuBackend
from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.graph import build
from ferrule.graph.batch import Batch, Run
from ferrule.graph.expression import exp, log
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import PAGE_TOKENS, Rope


@pytest.mark.parametrize("shape", [(1,), (3, 5), (67,)])
def test_map(backend, shape):
    x, y = build.floats("x", *shape), build.floats("y", *shape)
    bias = build.parameter(vector(shape[-1]), shape[-1])
    result = build.elementwise(lambda a, b, c: (2 - exp(-a * a) / 3) * b - 1 / (c * c + 1), x, y, bias)
    check_against_reference(backend, result, one_run(19), x=normal(19, *shape), y=normal(19, *shape, seed=1) + 9)


def test_merged_maps_whose_first_input_is_a_vector(backend):
    inner = build.elementwise(lambda a: a + 1, build.floats("x", 7))
    result = build.elementwise(lambda a, b: a * b, inner, build.parameter(vector(7), 7))
    check_against_reference(backend, result, one_run(5), x=normal(5, 7))


def test_logarithm_slices_and_one_number_for_a_row(backend):
    x = build.floats("x", 3, 40)
    result = build.elementwise(lambda a, b: log(a) * b, build.part(x, 3, 35), build.part(x, 39, 1))
    with beyond_half(backend):
        check_against_reference(
            backend, result, one_run(9), x=np.exp(normal(9, 3, 40) * np.arange(1, 10, dtype="f4")[:, None, None])
        )


@pytest.mark.parametrize("first", [True, False])
def test_pool(backend, first):
    batch = Batch([Run(0, 4, [], 1), Run(0, 1, [], 1), Run(0, 30, [], 1)])
    check_against_reference(backend, build.pool(build.floats("x", 37), first=first), batch, x=normal(35, 37))


@pytest.mark.parametrize("shape", [(1,), (5, 7), (577,)])
def test_norm(backend, shape):
    result = build.norm(build.floats("x", *shape), build.parameter(vector(shape[-1]), shape[-1]), 1e-3)
    x = normal(11, *shape) * np.logspace(-4, 5, 11, dtype=np.float32).reshape(-1, *[1] * len(shape))
    with beyond_half(backend):
        check_against_reference(backend, result, one_run(11), x=x)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("width", "pairs"), [(2, 1), (64, 32), (81, 19)])
def test_rope(backend, width, pairs, interleaved):
    result = build.rope(build.floats("x", 3, width), Rope(tuple(1e4 ** -np.linspace(0, 1, pairs)), interleaved))
    batch = Batch([Run(130_000, 9, range(2100), 0), Run(0, 2, [0], 0)])
    check_against_reference(backend, result, batch, x=normal(11, 3, width))


def test_select_takes_the_work_with_it(backend):
    x = build.rope(build.floats("x", 1, 6), Rope((1.0,), interleaved=True))
    result = build.select_outputs(build.add(x, build.matmul(x, matrix("F16", 6, 6), round_activations=False)))
    batch = Batch([Run(3, 4, [0], 1), Run(0, 5, [1], 0), Run(9, 3, [2], 3)])
    check_against_reference(backend, result, batch, x=normal(12, 1, 6))
    assert compiled(backend, Graph(result)).run(one_run(2, outputs=0), {"x": normal(2, 1, 6)}).shape == (0, 1, 6)


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_outside_the_table_never_reaches_a_kernel(bad):
    program = CpuBackend().compile(Graph(build.gather(matrix("F32", 5, 4), build.ids("ids", 5))))
    with pytest.raises(ferrule.Error, match="outside 0 to 4"):
        program.run(one_run(2), {"ids": np.array([0, bad], np.int32)})


class Attending:
    """Sequences of random queries, keys and values, fed to one attention layer in chunks."""

    def __init__(self, backend, heads, cache_heads, key_width, value_width, cache_type="F16", magnitude=1):
        shapes = {"q": (heads, key_width), "k": (cache_heads, key_width), "v": (cache_heads, value_width)}
        q, k, v = (build.floats(name, *shape) for name, shape in shapes.items())
        self.graph = Graph(build.attention(q, build.cached(k, v, None, cache_type), 0.3))
        self.program = compiled(backend, self.graph)
        self.inputs = {name: normal(2, 700, *shapes[name], seed=seed) * magnitude for seed, name in enumerate(shapes)}
        self.pages = np.random.default_rng(0).permutation(2 * -(-700 // PAGE_TOKENS)).reshape(2, -1).tolist()

    def step(self, *chunks):
        """Each chunk is (sequence, start, stop)."""
        batch = Batch([Run(start, stop - start, self.pages[sequence], 0) for sequence, start, stop in chunks])
        inputs = {n: np.concatenate([x[s, start:stop] for s, start, stop in chunks]) for n, x in self.inputs.items()}
        return self.program.run(batch, inputs)


GEOMETRIES = [(9, 3, 64, 64), (2, 2, 5, 83), (7, 1, 20, 3), (4, 2, 80, 33, "Q8_0"), (50, 1, 8, 8)]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_attention(backend, geometry):
    if backend.name == "qnn:htp" and geometry[0] == 50:
        pytest.skip("this takes the emulator half a minute")
    ours, reference = Attending(backend, *geometry), Attending(ReferenceBackend(), *geometry)
    for chunks in ([(0, 0, 1)], [(0, 1, 530), (1, 0, 63)], [(1, 63, 64), (0, 530, 531)], [(0, 531, 532), (1, 64, 300)]):
        assert_close(ours.step(*chunks), reference.step(*chunks), allowed(backend, ours.graph, 5e-6))


@pytest.mark.parametrize("geometry", GEOMETRIES[:4], ids=str)
def test_attention_has_the_same_bits_however_it_is_chunked(cpu, geometry):
    whole, layer = Attending(cpu, *geometry).step((0, 0, 600)), Attending(cpu, *geometry)
    edges = [0, 1, 2, 63, 65, 250, 255, 256, 257, 258, 509, 514, 515, 599, 600]
    pieces = [layer.step((0, start, stop)) for start, stop in itertools.pairwise(edges)]
    np.testing.assert_array_equal(np.concatenate(pieces), whole)
    np.testing.assert_array_equal(layer.step((1, 0, 9), (0, 599, 600))[-1], whole[-1])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [1, 70, 300, None])
def test_attention_in_a_window_and_in_both_directions(backend, window, causal):
    q, k, v = (build.floats(name, 2, 18) for name in "qkv")
    y = build.attention(q, build.cached(k, v, window, "F32", causal=causal), 0.2)
    batch = Batch([Run(0, 600, range(10), 0, range(10)), Run(0, 7, [10], 0, [10])])
    check_against_reference(backend, y, batch, **{name: normal(607, 2, 18, seed=ord(name)) for name in "qkv"})


@pytest.mark.parametrize("window", [None, 5, 300])
def test_sinks_and_a_shared_cache_for_the_wanted_rows_only(backend, window):
    q, k, v = build.floats("q", 6, 20), build.floats("k", 2, 20), build.floats("v", 2, 20)
    written = build.cached(k, v, window)
    first = build.attention(q, written, 0.3, build.parameter(vector(6), 6))
    graph = Graph(
        build.select_outputs(build.attention(build.rope(first, Rope((0.1,), False, 1.2, 0.1, 64)), written, 0.3))
    )
    programs = [compiled(each, graph) for each in (backend, ReferenceBackend())]
    for position, rows, outputs in ((0, 200, 0), (200, 567, 70), (767, 1, 1), (768, 1, 1)):
        oldest = max(position + 1 - (window or 999), 0) // PAGE_TOKENS
        batch = Batch([Run(position, rows, range(13), outputs, range(oldest, 13), oldest)])
        inputs = {op.name: normal(rows, *node.shape, seed=position + ord(op.name)) for op, node in graph.inputs}
        actual, expected = (program.run(batch, inputs) for program in programs)
        assert len(actual) == outputs
        if outputs:
            assert_close(actual, expected, allowed(backend, graph, 5e-6))


def test_scores_beyond_half_precision(backend):
    ours, reference = (Attending(each, *GEOMETRIES[0], magnitude=300) for each in (backend, ReferenceBackend()))
    assert np.abs(ours.inputs["q"][0, :40, 0] @ ours.inputs["k"][0, :40, 0].T).max() > 65504
    with beyond_half(backend):
        assert_close(ours.step((0, 0, 40)), reference.step((0, 0, 40)), allowed(backend, ours.graph))


@pytest.mark.parametrize("geometry", [GEOMETRIES[0], GEOMETRIES[3]], ids=str)
def test_what_a_page_held_before_is_never_seen(backend, geometry):
    dirty, clean = (Attending(backend, *geometry) for _ in range(2))
    dirty.inputs["k"][1], dirty.inputs["v"][1], dirty.pages[1] = np.nan, np.inf, dirty.pages[0]
    with beyond_half(backend):
        dirty.step((1, 0, 300))
    for chunk in ((0, 0, 70), (0, 70, 71)):
        np.testing.assert_array_equal(dirty.step(chunk), clean.step(chunk))


def test_a_later_value_that_is_not_finite_never_reaches_an_earlier_row(backend):
    if backend.name.startswith("cuda"):
        pytest.skip("tensor cores multiply a hidden value by zero, so the rows of its own tile fail with it")
    poisoned, clean = (Attending(backend, *GEOMETRIES[1]) for _ in range(2))
    poisoned.inputs["v"][0, 64] = np.inf
    with beyond_half(backend):
        np.testing.assert_array_equal(poisoned.step((0, 0, 70))[:64], clean.step((0, 0, 70))[:64])


def test_heads_too_large_for_a_threads_scratch_are_refused(cpu):
    def layer(heads):
        return build.attention(
            build.floats("q", heads, 1024), build.cached(*(build.floats(n, 1, 1024) for n in "kv")), 1.0
        )

    assert "limit" in cpu.refusal(layer(129)) and cpu.refusal(layer(128)) is None
    inputs = {"q": normal(2, 128, 1024) / 32, "k": normal(2, 1, 1024), "v": normal(2, 1, 1024, seed=1)}
    check_against_reference(cpu, layer(128), one_run(2), tolerance=5e-6, **inputs)
