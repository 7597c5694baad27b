"""Choosing experts, multiplying by them and mixing their results, on every target."""

import numpy as np
import pytest
from support.graphs import StoredWeight, check_against_reference, compiled, matrix, normal, one_run

from ferrule.graph import build
from ferrule.graph.nodes import Graph


def expert_weights(kind, experts, rows, columns, seed=0):
    flat = matrix(kind, experts * rows, columns, seed)
    return StoredWeight(flat.type, (experts, rows, columns), flat.stored.reshape(experts, rows, -1))


@pytest.mark.parametrize(("experts", "count"), [(1, 1), (5, 2), (37, 37), (128, 8)])
def test_choosing_and_mixing(backend, experts, count):
    chosen = build.top_k(build.floats("scores", experts), count)
    result = build.mix(build.gather(matrix("F16", experts, 21), chosen), chosen)
    scores = normal(40, experts) * 3
    scores[:20] = scores[:20].round()  # with ties
    check_against_reference(backend, result, one_run(40), scores=scores)


def test_scores_that_are_not_finite_choose_distinct_experts_that_exist(backend):
    scores = np.array([[np.nan] * 5, [-np.nan] * 5, [-np.inf] * 5, [np.inf, np.nan, 0, -np.nan, 1]], np.float32)
    ids = compiled(backend, Graph(build.top_k(build.floats("scores", 5), 5))).run(one_run(4), {"scores": scores})
    np.testing.assert_array_equal(np.sort(ids.view(np.int32)), [range(5)] * 4)


@pytest.mark.parametrize("rows", [1, 3, 9, 700])
@pytest.mark.parametrize("kind", ["F16", "MXFP4"])
def test_products(backend, kind, rows):
    chosen = build.top_k(build.floats("scores", 7), 3)
    hidden = build.expert_matmul(
        build.floats("x", 64), expert_weights(kind, 7, 96, 64), chosen, round_activations=False
    )
    y = build.expert_matmul(hidden, expert_weights(kind, 7, 37, 96, seed=1), chosen, round_activations=False)
    scores = normal(rows, 7) + np.array([9, 0, 0, 0, 0, 0, -9], np.float32)  # one is always chosen, and one never
    check_against_reference(backend, y, one_run(rows), tolerance=5e-6, x=normal(rows, 64), scores=scores)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K"])
def test_an_expert_gives_the_bits_of_a_plain_matmul_in_any_company(cpu, kind):
    weights, x, scores = expert_weights(kind, 4, 37, 256), normal(90, 256), normal(90, 4)
    plain = StoredWeight(weights.type, (4 * 37, 256), weights.stored.reshape(4 * 37, -1))
    every = cpu.compile(Graph(build.matmul(build.floats("x", 256), plain, round_activations=True)))
    expected = np.take_along_axis(
        every.run(one_run(90), {"x": x}).reshape(90, 4, 37), np.argsort(-scores)[:, :2, None], 1
    )
    chosen = build.top_k(build.floats("scores", 4), 2)
    program = cpu.compile(Graph(build.expert_matmul(build.floats("x", 256), weights, chosen, round_activations=True)))
    for rows in (1, 3, 5, 90):
        np.testing.assert_array_equal(
            program.run(one_run(rows), {"x": x[:rows], "scores": scores[:rows]}), expected[:rows]
        )
