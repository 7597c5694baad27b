"""The ops over signals, on every target, against the reference back end."""

from fractions import Fraction

import numpy as np
import pytest
from support.backends import allowed, beyond_half
from support.graphs import StoredWeight, assert_close, check_against_reference, compiled, matrix, normal, vector

from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.formats.tensor_types import tensor_type
from ferrule.graph import build
from ferrule.graph.batch import Batch, Run, Snapshot
from ferrule.graph.expression import maximum, sin
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import Store, Window

WINDOWS = [
    Window(7, before=6),
    Window(4, stride=2, before=2, edges="repeat"),
    Window(3, dilation=5, before=10, edges="reflect"),
    Window(7, dilation=3, before=9),
    Window(6, stride=3, before=2, edges="reflect"),
]


def check_signals(backend, result, causal=True):
    """Two signals in each step. Causal ones go on in a second step, where they have changed places."""
    steps = [[Run(0, 5, [], 0, slot=0), Run(0, 3, [], 0, slot=1, padding=Fraction(not causal, 3))]]
    steps += [[Run(3, 1, [], 0, slot=1), Run(5, 2, [], 0, slot=0)]] if causal else []
    graph = Graph(result)
    programs = [compiled(each, graph) for each in (backend, ReferenceBackend())]
    for seed, runs in enumerate(steps):
        inputs = {"x": normal(sum(run.rows for run in runs), *graph.inputs[0][1].shape, seed=seed)}
        actual, expected = (program.run(Batch(runs), inputs) for program in programs)
        assert_close(*(each if causal else each[:-1] for each in (actual, expected)), allowed(backend, graph))


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("kind", "channels"), [("F16", 5), ("Q8_0", 32)])
def test_convolve(backend, window, kind, channels):
    weight = matrix(kind, 37, window.taps * channels)
    y = build.convolve(build.floats("x", 6, channels), weight, window, round_activations=False)
    check_signals(backend, y, causal=not window.after)


@pytest.mark.parametrize("window", WINDOWS)
def test_filter(backend, window):
    y = build.filter_channels(build.floats("x", 6, 19), vector(window.taps * 2 * 19), window)
    check_signals(backend, y, causal=not window.after)


@pytest.mark.parametrize("groups", [1, 3])
def test_clip_norm(backend, groups):
    check_signals(backend, build.clip_norm(build.floats("x", 6, 57), groups, 1e-5), causal=False)


@pytest.mark.parametrize("width", [5, 37])
def test_lstm(backend, width):
    values = (normal(4 * width, width) / width**0.5).astype("f2")  # larger ones would make the recurrence chaotic
    weight = StoredWeight(tensor_type("F16"), values.shape, values.view("u1"))
    check_signals(backend, build.lstm(build.floats("x", 3, 4 * width), weight))


def test_sine_and_maximum(backend):
    y = build.elementwise(lambda x: sin(x) + maximum(0.0, x) / 1000, build.floats("x", 101))
    with beyond_half(backend):
        check_against_reference(backend, y, Batch([Run(0, 9, [], 0)]), x=normal(9, 101) * 1000)


@pytest.mark.parametrize(("key_heads", "key_width", "heads", "value_width"), [(1, 3, 1, 5), (2, 19, 6, 83)])
def test_delta_rule_after_a_filter_and_their_snapshots(backend, key_heads, key_width, heads, value_width):
    q, k = (build.floats(name, key_heads, key_width) for name in "qk")
    width = heads * value_width
    v = build.filter_channels(build.floats("v", 1, width), vector(4 * width), Window(4, before=3))
    graph = Graph(build.delta_rule(q, k, build.view(v, heads, value_width), *(build.floats(n, heads) for n in "dr")))
    whole = {op.name: normal(30, *node.shape, seed=ord(op.name)) for op, node in graph.inputs}
    whole |= {name: np.tanh(whole[name]) / (key_width**0.5 if name == "k" else 1) for name in "kdr"}

    def run(program, *runs):
        rows = np.concatenate([np.arange(each.position, each.position + each.rows) for each in runs])
        return program.run(Batch(runs), {name: x[rows] for name, x in whole.items()})

    ours, reference = (compiled(each, graph) for each in (backend, ReferenceBackend()))
    expected = run(ours, Run(0, 30, [], 0, snapshot=Snapshot(2, 1)))
    assert_close(expected, run(reference, Run(0, 30, [], 0, snapshot=Snapshot(2, 1))), allowed(backend, graph))
    for program in (reference, ours):
        program.copy(Store.SLOTS, 1, 2)
        both = run(program, Run(2, 9, [], 0, slot=1, snapshot=Snapshot(8, 3)), Run(2, 1, [], 0, slot=2))
        actual = np.concatenate([both, run(program, Run(10, 20, [], 0, slot=3), Run(0, 1, [], 0))])
        assert_close(actual, wanted := expected[[*range(2, 11), 2, *range(10, 30), 0]], allowed(backend, graph))
    if backend.name == "cpu":
        np.testing.assert_array_equal(actual, wanted)
