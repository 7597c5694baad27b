"""The ops over one run's signal [steps, channels], of which the first `real` steps are not padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.graph.ops import ClipNorm, Window

Array = NDArray[Any]


def windows(window: Window, x: Array, real: int, history: Array | None) -> tuple[Array, Array]:
    """[step, tap, channel], and the history for the next run."""
    known = x[:real] if history is None else np.concatenate([history, x[:real]])
    left, right = max(window.before, 0) if history is None else 0, -real % window.stride + window.after
    if window.edges == "reflect":  # a signal too short to mirror goes on with zeros
        short = max(max(left, right) + 1 - len(known), 0)
        padded = np.pad(np.pad(known, ((0, short), (0, 0))), ((left, right), (0, 0)), mode="reflect")
    else:
        padded = np.pad(known, ((left, right), (0, 0)), mode="edge" if window.edges == "repeat" else "constant")
    padded = np.pad(padded, ((0, len(x)), (0, 0)))[max(-window.before, 0) :]
    places = np.arange(0, len(x), window.stride)[:, None] + np.arange(window.taps) * window.dilation
    return padded[places], padded[len(x) :][: window.history]


def clip_norm(op: ClipNorm, x: Array, real: int) -> Array:
    grouped = x.reshape(len(x), op.groups, -1)
    mean, variance = (f(grouped[:real], axis=(0, 2), keepdims=True, dtype=np.float64) for f in (np.mean, np.var))
    return ((grouped - mean) / np.sqrt(variance + op.epsilon)).astype(np.float32)


def lstm(x: Array, weight: Array, state: Array | None) -> tuple[Array, Array]:
    output, cell = np.zeros((2, weight.shape[1]), np.float32) if state is None else state
    outputs = []
    for step in x:
        gates = (step + weight @ output).reshape(4, -1)
        admit, keep, _, emit = 1 / (1 + np.exp(-gates))
        cell = keep * cell + admit * np.tanh(gates[2])
        outputs.append(output := emit * np.tanh(cell))
    return np.stack(outputs), np.stack([output, cell])


def delta_rule(state: Array | None, *given: Array) -> tuple[Array, Array]:
    (heads, value_width), (key_heads, key_width) = given[2].shape[1:], given[1].shape[1:]
    matrices = np.zeros((heads, key_width, value_width), np.float32) if state is None else state
    key_head, outputs = np.arange(heads) % key_heads, []
    for q, k, v, decay, rate in zip(*given, strict=True):
        matrices = matrices * decay[:, None, None]
        error = v - np.einsum("hk,hkv->hv", k[key_head], matrices)
        matrices = matrices + np.einsum("hk,hv,h->hkv", k[key_head], error, rate)
        outputs.append(np.einsum("hk,hkv->hv", q[key_head], matrices))
    return np.stack(outputs), matrices
