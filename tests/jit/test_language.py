import numpy as np
import pytest

import ferrule
from ferrule import jit
from ferrule.jit import Bytes, Floats, Longs, Value, f32, u16

pytestmark = pytest.mark.parametrize("target", jit.available_targets(), ids=str)


@jit.kernel
def apply(item: Value, x: Bytes, y: Bytes, *, function: str):
    target = jit.target()
    source, operation = {"exp": (f32, jit.exp), "widen": (u16, target.from_half), "narrow": (f32, target.to_half)}[
        function
    ]
    result = operation((x.cast(source) + item * target.lanes).load(target.lanes))
    (y.cast(result.dtype) + item * target.lanes).store(result)


def applied(target, function, x, dtype):
    y = np.empty(len(x), dtype)
    jit.shared_pool(2).launch(
        apply.address(target, function=function), [x.ctypes.data, y.ctypes.data], len(x) // target.lanes
    )
    return y


def test_exp(target):
    x = np.linspace(-86, 88, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(applied(target, "exp", x, np.float32), np.exp(x.astype(np.float64)), rtol=2e-7)
    edges = np.float32([0, -np.inf, -100, np.nan] * 4)
    np.testing.assert_array_equal(applied(target, "exp", edges, np.float32), [1, 0, 0, np.nan] * 4)


def test_every_half_widens_exactly(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(applied(target, "widen", halves, np.float32), halves.astype(np.float32))


def test_floats_narrow_as_in_numpy(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (halves + np.roll(halves, 1)) / 2
        anything = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32).view(np.float32)
        x = np.concatenate([halves, ties, np.nextafter(ties, 0), anything, np.float32([65519.99, 65520] * 8)])
        np.testing.assert_array_equal(applied(target, "narrow", x, np.float16), x.astype(np.float16))


@jit.kernel
def far(item: Value, x: Floats, where: Longs):
    x[where[0]] = 7


def test_offsets_are_64_bits_wide(target):
    x, where = np.zeros(1, np.float32), np.array([1 << 33])
    jit.shared_pool(1).launch(far.address(target), [x.ctypes.data - (4 << 33), where.ctypes.data], 1)
    assert x[0] == 7


def test_the_environment_chooses_the_target(target, monkeypatch):
    monkeypatch.setenv("FERRULE_CPU_TARGET", f" {target.name.upper()} ")
    assert jit.default_target() is target
    monkeypatch.setenv("FERRULE_CPU_TARGET", "avx3")
    with pytest.raises(ferrule.Error, match="Unknown FERRULE_CPU_TARGET 'avx3'"):
        jit.default_target()
