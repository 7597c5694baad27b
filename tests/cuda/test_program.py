"""Padded batches, shared memory, reading back, and the devices' list."""

import numpy as np
import pytest
from support.cuda import open_cuda
from support.graphs import StoredWeight, assert_close, matrix, normal, one_run, vector

import ferrule
from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.formats.decode import dequantize
from ferrule.graph import build
from ferrule.graph.batch import Batch, Run
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import Rope, Window
from ferrule.runtime.devices import devices_of, open_devices

pytest.importorskip("triton")
from ferrule.backends.cuda.readback import read_page, read_slot, read_weight


def attention(cache_type="F16"):
    rope = Rope((1.0, 0.1, 0.01), interleaved=False)
    q, k, v = build.floats("q", 4, 40), build.floats("k", 2, 40), build.floats("v", 2, 7)
    return Graph(build.attention(build.rope(q, rope), build.cached(build.rope(k, rope), v, None, cache_type), 0.2))


def inputs_for(graph, rows, seed=0):
    return {op.name: normal(rows, *node.shape, seed=seed + ord(op.name)) for op, node in graph.inputs}


def test_one_recording_serves_other_positions_pages_and_counts(monkeypatch):
    backend, graph, recordings = open_cuda(), attention(), []
    record = backend.machine.record
    monkeypatch.setattr(backend.machine, "record", lambda launches: recordings.append(1) or record(launches))
    ours, reference = backend.compile(graph), ReferenceBackend().compile(graph)
    steps = [
        [Run(0, 63, [5], 0), Run(0, 60, [1], 0)],
        [Run(0, 1, [2], 0), Run(63, 1, [5], 0), Run(60, 1, [1], 0), Run(0, 1, [3], 0)],
        [Run(64, 1, [5, 0], 0), Run(1, 1, [3], 0), Run(61, 1, [1], 0)],
        [Run(1, 2, [2], 0), Run(65, 1, [5, 0], 0), Run(2, 1, [3], 0)],
    ]
    for seed, runs in enumerate(steps):
        inputs = inputs_for(graph, sum(run.rows for run in runs), seed)
        assert_close(ours.run(Batch(runs), inputs), reference.run(Batch(runs), inputs), 2e-3)
    assert len(recordings) == 2


def test_parts_of_a_model_hold_a_weight_once_and_survive_each_others_growth():
    table, ids = matrix("F32", 5, 40), np.int32([3, 1])
    small, large = open_cuda().compile_together(
        [
            Graph(build.gather(table, build.ids("ids", 5))),
            Graph(build.matmul(build.floats("x", 40), table, round_activations=False)),
        ]
    )
    first, values = small.run(one_run(2), {"ids": ids}), dequantize(table.raw(), "F32")
    assert_close(large.run(one_run(50), {"x": normal(50, 40)}), normal(50, 40) @ values.T, 2e-5)
    for rows in (first, small.run(one_run(2), {"ids": ids})):
        np.testing.assert_array_equal(rows, values[ids])
    assert len(small.resident.memory) == 1


def test_weights_are_read_back_and_take_what_the_estimate_says():
    backend, flat, gain = open_cuda(), matrix("Q5_0", 3 * 37, 64), vector(64)
    experts = StoredWeight(flat.type, (3, 37, 64), flat.stored.reshape(3, 37, -1))
    x = build.norm(build.floats("x", 64), build.parameter(gain, 64), 1e-5)
    graph = Graph(build.expert_matmul(x, experts, build.top_k(build.floats("s", 3), 2), round_activations=True))
    program = backend.compile(graph)
    for weight in (experts, gain):
        np.testing.assert_array_equal(read_weight(program, weight), dequantize(weight.raw(), weight.type))
    assert sum(map(len, program.resident.memory.values())) == backend.memory(graph.nodes, 1).weights


@pytest.mark.parametrize(("cache_type", "tolerance"), [("F32", 2e-6), ("F16", 1e-3), ("Q8_0", 2e-2)])
def test_a_page_is_read_back(cache_type, tolerance):
    graph = attention(cache_type)
    program, inputs = open_cuda().compile(graph), inputs_for(graph, 3)
    program.run(Batch([Run(0, 3, [4], 0)]), inputs)
    keys = ReferenceBackend().compile(Graph(graph.result.inputs[1].inputs[0])).run(one_run(3), inputs)
    assert_close(read_page(program, graph.caches[0], 4)[:3], np.dstack([keys, inputs["v"]]), tolerance)


def test_a_slot_is_read_back():
    program = open_cuda().compile(
        Graph(build.filter_channels(build.floats("x", 1, 5), vector(15), Window(3, before=2)))
    )
    program.run(Batch([Run(0, 4, [], 0, slot=2)]), {"x": (x := normal(4, 1, 5))})
    np.testing.assert_array_equal(read_slot(program, program.graph.result, 2), x[2:, 0])


def test_auto_never_chooses_it_and_the_interpreter_is_never_a_fallback():
    assert not any(each.name.startswith("cuda") for each in open_devices("auto", 1))
    if devices_of("cuda")[0].unavailable:
        with pytest.raises(ferrule.Error, match="cuda cannot be used"):
            open_devices("cuda", 1)
