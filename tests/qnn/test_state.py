"""Pages and slots, which are shared, copied and rewound, behind graphs of fixed shapes."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest
from support.graphs import assert_close, matrix, normal, one_run, vector
from support.qnn import emulator

import ferrule
from ferrule.backends.qnn import shapes
from ferrule.backends.qnn.caches import Lane
from ferrule.backends.qnn.target import Target
from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.graph import build
from ferrule.graph.batch import Batch, Run, Snapshot
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import Rope, Store, Window
from ferrule.layers.activations import silu


class Pair:
    """One graph on the emulator and on the reference, compared at each step."""

    def __init__(self, graph, backend=None):
        self.graph, self.steps = graph, 0
        self.programs = [each.compile(graph) for each in (backend or emulator(), ReferenceBackend())]

    def step(self, *runs):
        batch, self.steps = Batch(runs), self.steps + 1
        inputs = {
            op.name: normal(batch.length(x.axis), *x.shape, seed=1000 * self.steps + ord(op.name))
            for op, x in self.graph.inputs
        }
        for actual, expected in zip(*(each.results(batch, inputs) for each in self.programs), strict=True):
            assert actual.shape == expected.shape
            if len(actual):
                assert_close(actual, expected, 1e-2)

    def copy(self, *arguments):
        for program in self.programs:
            program.copy(*arguments)


def attending(window=None):
    q, k, v = (build.floats(name, 1, 16) for name in "qkv")
    return build.attention(build.rope(q, Rope((0.3, 0.01), True)), build.cached(k, v, window), 0.5)


def test_shared_copied_rewound_and_reused_pages():
    pair = Pair(Graph(attending()))
    pair.step(Run(0, 100, [3, 1], 0))
    pair.copy(Store.PAGES, 1, 5)
    pair.step(Run(80, 3, [3, 5], 0), Run(100, 1, [3, 1], 0), Run(64, 9, [3, 7], 0))
    pair.step(Run(101, 30, [3, 1, 2], 0), Run(83, 1, [3, 5], 0))
    pair.step(Run(120, 2, [3, 1], 0))  # a draft is taken back, across the edge of a page
    pair.copy(Store.PAGES, 7, 1)
    pair.step(Run(70, 1, [3, 1], 0))
    pair.step(Run(0, 5, [3], 0))  # another text takes the first page
    pair.step(Run(5, 1, [3], 0))
    for position in range(3):  # more sequences than lanes
        for page in range(10, 16):
            pair.step(Run(position, 1, [page], 0))


def test_a_step_copies_only_the_page_that_it_wrote(monkeypatch):
    pair, shown, pages = Pair(Graph(attending())), [], [[0, 1, 2], [0, 3, 4]]
    pair.step(Run(0, 150, pages[0], 0))
    pair.step(Run(64, 86, pages[1], 0))  # it takes over the lane, which the first sequence then fills anew
    pair.step(Run(149, 1, pages[0], 0))
    monkeypatch.setattr(
        Lane, "show", lambda lane, place, page, show=Lane.show: shown.append(place) or show(lane, place, page)
    )
    for position in range(150, 153):
        pair.step(*(Run(position, 1, each, 0) for each in pages))
    assert shown == [2] * 6


def test_a_window_outlasts_the_longest_span_and_a_full_cache_says_where_it_ends(monkeypatch):
    monkeypatch.setattr(shapes, "_SPANS", (64, 128))
    pair = Pair(Graph(attending(70)))
    for position in range(0, 600, 60):
        first = max(position - 69, 0) // 64
        pair.step(Run(position, 60, [], 0, [page % 4 for page in range(first, (position + 59) // 64 + 1)], first))
    pair = Pair(Graph(attending()))
    pair.step(Run(0, 129, range(3), 0))
    with pytest.raises(ferrule.Error, match="at most 128 tokens"):
        pair.step(Run(129, 1, range(3), 0))


def test_snapshots_and_copies_of_a_convolutions_history():
    pair = Pair(Graph(build.filter_channels(build.floats("x", 1, 24), vector(4 * 24), Window(4, before=3))))
    pair.step(Run(0, 100, [], 0, slot=0, snapshot=Snapshot(70, 1)))
    pair.copy(Store.SLOTS, 1, 2)
    pair.step(Run(70, 5, [], 0, slot=1, snapshot=Snapshot(5, 3)), Run(100, 1, [], 0), Run(70, 1, [], 0, slot=2))
    pair.step(Run(75, 2, [], 0, slot=3), Run(0, 2, [], 0, slot=1))


@pytest.mark.parametrize("edges", ["zeros", "repeat", "reflect"])
def test_a_signal_that_ends_inside_a_stride(edges):
    x, window = build.floats("x", 4, 8), Window(8, stride=4, before=4, edges=edges)
    pair = Pair(Graph(build.convolve(x, matrix("F16", 16, 64), window, round_activations=False)))
    pair.step(Run(0, 1, [], 0, padding=Fraction(3, 4)), Run(0, 3, [], 0, slot=1))
    pair.step(Run(3, 65, [], 0, slot=1, padding=Fraction(1, 2)))


def test_a_graph_too_large_for_one_binary_is_cut_between_any_two_matrices():
    def projected(x, seed):
        return build.elementwise(
            lambda y: y / 16, build.matmul(x, matrix("F16", 16, 16, seed), round_activations=False)
        )

    x = build.floats("x", 1, 16)
    k = projected(x, 1)
    mixed = build.attention(projected(x, 2), build.cached(k, projected(x, 3)), 0.25)
    y = build.select_outputs(projected(build.add(x, projected(mixed, 4)), 5))
    pair = Pair(Graph(y, other_results=(k,)), dataclasses.replace(emulator(), segment_bytes=600))
    assert len(pair.programs[0].graphs()) == 5 * len(shapes.ROW_COUNTS)
    pair.step(Run(0, 9, [0], 0), Run(0, 12, [1], 3))
    pair.step(Run(9, 7, [0], 2))


def test_an_error_leaves_the_state_as_it_was():
    pair = Pair(Graph(attending()))
    pair.step(Run(0, 10, [0], 0))
    with pytest.raises(ferrule.Error, match="a score"):
        pair.programs[0].run(one_run(10), dict.fromkeys("qkv", np.full((10, 1, 16), 100, "f4")))
    pair.step(Run(10, 2, [0], 0))


@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_the_f32_graphs_of_the_other_devices_are_right_on_onnx_runtimes_own_cpu(kind, monkeypatch):
    """Their libraries cannot run here, so this shows nothing about QNN itself."""
    backend = dataclasses.replace(emulator(), target=Target(kind))
    from ferrule.backends.qnn import provider

    monkeypatch.setattr(provider, "_opened", lambda graph, model: provider.ort.InferenceSession(model))
    x = build.view(build.matmul(build.floats("x", 32), matrix("Q4_0", 16, 32), round_activations=False), 1, 16)
    y = build.norm(build.add(attending(), x), build.parameter(vector(16), 16), 1e-5)
    pair = Pair(Graph(build.elementwise(silu, y)), backend)
    pair.step(Run(0, 70, [1, 0], 0))
    pair.step(Run(70, 1, [1, 0], 0))
