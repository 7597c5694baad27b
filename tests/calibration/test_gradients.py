import numpy as np
import pytest
from support.models import random_ids

from ferrule.api.loading import open_model
from ferrule.backends.cpu.backend import CpuBackend
from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.calibration.gradients import backward
from ferrule.calibration.pieces import Piece, for_every_row, model_inputs, operands
from ferrule.formats.decode import dequantize
from ferrule.graph import build, ops
from ferrule.graph.expression import Expression
from ferrule.layers import activations


@pytest.mark.parametrize("name", ["llama with YaRN", "gemma4 with experts", "gpt2", "gpt-oss", "qwen35moe", "lfm2"])
def test_each_op_agrees_with_finite_differences(family, name):
    random, seen = np.random.default_rng(0), set()
    with open_model(family(name), None, "F32") as opened:
        graph = for_every_row(opened.graph)
        values = model_inputs(graph, np.array(random_ids(150), np.int32))
        nodes = [node for node in graph.nodes if node.inputs and not isinstance(node.op, ops.CacheWrite)]
        values |= Piece(ReferenceBackend(), nodes)(values.__getitem__)
        for node in graph.nodes:
            if isinstance(node.op, ops.Parameter):
                values[node] = np.resize(dequantize(node.weight.raw(), node.weight.type), node.shape)
        for node in nodes:
            given = operands(node)
            kind = type(node.op), node.op if isinstance(node.op, ops.Map) else None, *(each.shape for each in given)
            if kind in seen or node.limit:
                continue
            seen.add(kind)
            forward = Piece(ReferenceBackend(), [node], [each for each in given if each.axis])
            gradient = random.standard_normal(values[node].shape, np.float32)
            found = backward(node, CpuBackend(1), 1)(gradient.copy(), *(values[each] for each in given))
            for index, each in enumerate(given):
                if not each.axis or each.limit:
                    continue
                # Partly along the claimed gradient, where its size shows, and partly across it.
                claimed = found[index]
                step = claimed / claimed.std() + random.standard_normal(claimed.shape, np.float32)
                step *= 1e-3 * np.abs(values[each]).mean(axis=-1, keepdims=True)
                up, down = (forward((values | {each: values[each] + way}).__getitem__)[node] for way in (step, -step))
                measured = np.vdot(gradient.astype(float), up - down) / 2
                assert np.vdot(claimed.astype(float), step) == pytest.approx(measured, rel=0.01), (node.op, index)


@pytest.mark.parametrize("name", ["sigmoid", "softplus", "silu", "gelu", "tanh", "gelu_tanh"])
def test_slopes_are_right_and_finite_however_large_the_input(name):
    import torch

    x = torch.tensor([-3e4, -200, -30, -2, -0.3, 0.01, 0.7, 5, 30, 200, 3e4], requires_grad=True)
    functional = torch.nn.functional
    (functional.gelu(x, approximate="tanh") if name == "gelu_tanh" else getattr(functional, name)(x)).sum().backward()
    given = build.floats("x", len(x))
    slope = build.elementwise(lambda _: getattr(activations, name)(Expression.input(0)).slope(0), given)
    found = Piece(CpuBackend(1), [slope])(lambda _: x.detach().numpy()[None])[slope]
    np.testing.assert_allclose(found[0], x.grad, atol=1e-4)
