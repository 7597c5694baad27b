import numpy as np
import pytest

from ferrule import Error, dequantize, quantize
from ferrule.formats.compensation import Columns, Grouping, quantize_rows, residual_weights
from ferrule.formats.encoders.efforts import EFFORTS
from ferrule.formats.tensor_types import tensor_type
from ferrule.jit import available_targets

WIDTH, ROWS = 512, 37
WEIGHTS = np.random.default_rng(0).standard_normal((200, WIDTH), np.float32)


def correlated(width):
    """A second moment with a falling spectrum and uneven channels."""
    random = np.random.default_rng(width)
    mixing = random.standard_normal((width, width)) * np.arange(1, width + 1)[:, None] ** -0.6
    mixing *= np.exp(0.3 * random.standard_normal(width))
    return (mixing.T @ mixing + 0.03 * np.eye(width)).astype(np.float32)


INPUTS = correlated(WIDTH)


def rounded(weights, name, inputs=INPUTS, threads=1, outputs=None):
    kind = tensor_type(name)
    return quantize_rows(weights, kind, Columns(inputs, Grouping.of(kind)), threads, outputs)


def loss(weights, raw, name, inputs=INPUTS, outputs=None):
    errors = weights - dequantize(raw, name)
    return np.vdot(errors if outputs is None else outputs @ errors, errors @ inputs)


def check_gain(name):
    weights = WEIGHTS[:ROWS]
    alone = quantize(weights, name, INPUTS.diagonal())
    assert loss(weights, rounded(weights, name), name) < (0.7 if name == "Q1_0" else 0.4) * loss(weights, alone, name)


@pytest.mark.parametrize("name", EFFORTS)
def test_every_format_gains_from_feedback(name):
    check_gain(name)


@pytest.mark.parametrize("target", available_targets()[1:], ids=lambda target: target.name)
@pytest.mark.parametrize("name", ["Q4_0", "Q3_K"])
def test_on_other_targets(name, target, monkeypatch):
    monkeypatch.setenv("FERRULE_CPU_TARGET", target.name)
    check_gain(name)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K", "IQ2_S"])
def test_unrelated_inputs_lose_little(name):
    plain = np.eye(WIDTH, dtype=np.float32)
    alone = loss(WEIGHTS, quantize(WEIGHTS, name, np.ones(WIDTH)), name, plain)
    assert loss(WEIGHTS, rounded(WEIGHTS, name, plain), name, plain) < 1.04 * alone


def test_rows_make_up_for_each_other():
    outputs = correlated(len(WEIGHTS))
    apart, together = (
        loss(WEIGHTS, rounded(WEIGHTS, "Q4_0", outputs=g), "Q4_0", outputs=outputs) for g in (None, outputs)
    )
    assert together < 0.6 * apart


def test_the_bytes_do_not_depend_on_threads_and_the_weights_stay():
    before = WEIGHTS.copy()
    np.testing.assert_array_equal(rounded(WEIGHTS, "Q4_K", threads=1), rounded(WEIGHTS, "Q4_K", threads=2))
    np.testing.assert_array_equal(WEIGHTS, before)


def test_solving_and_the_weights_of_residuals():
    solved = Columns(INPUTS, Grouping.of(tensor_type("Q3_K"))).solve(WEIGHTS)
    np.testing.assert_allclose(solved @ INPUTS, WEIGHTS, atol=2e-3)
    weights = residual_weights(INPUTS)
    assert np.log(weights).sum() == pytest.approx(np.linalg.slogdet(INPUTS.astype(np.float64))[1], abs=0.05)
    assert weights[-1] == pytest.approx(INPUTS[-1, -1])


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ2_S"])
def test_zeros_stay_zeros(name):
    assert not dequantize(rounded(np.zeros((3, WIDTH), np.float32), name), name).any()


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (1e9, "beyond what Q4_0")])
def test_weights_that_cannot_be_stored(value, message):
    weights = WEIGHTS[:2].copy()
    weights[1, 77] = value
    with pytest.raises(Error, match=message):
        rounded(weights, "Q4_0")
