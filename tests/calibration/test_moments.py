import numpy as np
import pytest

from ferrule.calibration.moments import Moment, Tokens, damped
from ferrule.jit import available_targets


@pytest.mark.parametrize("target", available_targets(), ids=lambda target: target.name)
@pytest.mark.parametrize(("tokens", "left", "right"), [(1, 1, 3), (300, 70, 200), (512, 128, 64)])
def test_sums_of_products(target, tokens, left, right, monkeypatch):
    monkeypatch.setenv("FERRULE_CPU_TARGET", target.name)
    random = np.random.default_rng(0)
    own, crossed, parts = Moment(right), Moment(left, right), []
    for _ in range(2):
        a, b = ((random.standard_normal((tokens, n)) + 1) * 10.0 ** (np.arange(n) % 7 - 3) for n in (left, right))
        gains = random.random(tokens)
        own.add(rounded := Tokens.of(b, gains, 2))
        crossed.add(Tokens.of(a, gains, 2), rounded)
        parts.append([a * gains[:, None], b * gains[:, None]])
    a, b = map(np.concatenate, zip(*parts, strict=True))
    for moment, x in ((own, b), (crossed, a)):
        sizes = np.outer(np.linalg.norm(x, axis=0), np.linalg.norm(b, axis=0))
        np.testing.assert_allclose(moment.total() / sizes, x.T @ b / sizes, atol=3e-3)


@pytest.mark.parametrize("diagonal", [[0, 0, 0], [0, 0, 1e12], [1e-20, 1, 1e20]])
def test_dead_and_huge_channels_leave_a_moment_that_can_be_factored(diagonal):
    roots = np.sqrt(np.float32(diagonal))
    assert np.isfinite(np.linalg.cholesky(damped(np.outer(roots, roots), 10**6))).all()
