"""Sums of outer products over the tokens of a text, in 8 bits, which is four times as fast as in floats.

Each channel of each group of tokens has its own scale. The second moment of rounded values is still a second moment,
and rounding adds far less to its diagonal than `damped` does.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule import jit
from ferrule.formats.compensation import Floats
from ferrule.jit import Value, Variable, f32, i32

_GROUP = 256  # tokens
_STRIP = 64  # channels
_ROWS = _GROUP // 4 + 2  # of words in a group of a strip: four tokens each, then the sums, and the scales


@jit.kernel
def _round_tokens(item: Value, x: jit.Floats, gains: jit.Floats, out: jit.Ints, tokens: Value, width: Value) -> None:
    lanes, groups = jit.target().lanes, jit.ceil_div(tokens, _GROUP)
    strips = jit.ceil_div(width, _STRIP)
    group, strip = item // strips, item % strips
    words, kept = out + (strip * groups + group) * (_ROWS * _STRIP), jit.scratch(f32, _GROUP * _STRIP)
    parts = range(0, _STRIP, lanes)
    peaks = [Variable(f32(1e-30, lanes)) for _ in parts]
    with jit.loop(_GROUP) as step:
        token = jit.minimum(group * _GROUP + step, tokens - 1)
        gain = jit.select(group * _GROUP + step < tokens, gains[token], 0)
        for part, peak in zip(parts, peaks, strict=True):
            channel = strip * _STRIP + part
            (x + ((token + 8) * width + channel)).prefetch()
            values = (x + (token * width + channel)).load(lanes, width - channel) * gain
            (kept + (step * _STRIP + part)).store(values)
            peak.value = jit.maximum(abs(values), peak.value)
    for part, peak in zip(parts, peaks, strict=True):
        inverse, total = 127 / peak.value, Variable(i32(0, lanes))
        with jit.loop(_GROUP // 4) as quad:
            word = i32(0, lanes)
            for byte in range(4):
                code = jit.nearest_integer((kept + ((4 * quad + byte) * _STRIP + part)).load(lanes) * inverse)
                word |= (code & 255) << 8 * byte
                total.value += code
            (words + (quad * _STRIP + part)).store(word)
        (words + ((_ROWS - 2) * _STRIP + part)).store(total.value)
        (words + ((_ROWS - 1) * _STRIP + part)).store((peak.value / 127).view(i32))


@jit.kernel
def _add_products(
    item: Value, a: jit.Ints, b: jit.Ints, total: jit.Floats, groups: Value, strips: Value, lower: Value
) -> None:
    """An item is a square of `total`: a strip of `a` by one of the `strips` of `b`. `lower` skips those above."""
    target, row, column = jit.target(), item // strips, item % strips
    lanes, tall, unsigned = target.lanes, 4, target.wants_unsigned(255)
    wide, square = target.registers // 8, jit.scratch(f32, _STRIP * _STRIP)
    own = total + (row * strips * _STRIP + column) * _STRIP
    with jit.when((column <= row) | (lower < 1)):
        with jit.loop(_STRIP) as i:
            jit.copy(square + i * _STRIP, own + i * strips * _STRIP, _STRIP)
        with jit.loop(groups) as group, jit.loop(_STRIP, step=wide * lanes) as j, jit.loop(_STRIP, step=tall) as i:
            left, right = (
                x + ((strip * groups + group) * (_ROWS * _STRIP) + k) for x, strip, k in ((a, row, i), (b, column, j))
            )
            biases = [left[(_ROWS - 2) * _STRIP + r] * (-128 * unsigned) for r in range(tall)]
            dots = [[Variable(bias.broadcast(lanes)) for _ in range(wide)] for bias in biases]
            with jit.loop((_ROWS - 2) * _STRIP, step=_STRIP) as quad:
                codes = [(right + (quad + v * lanes)).load(lanes) ^ -0x7F7F7F80 * unsigned for v in range(wide)]
                for line, word in zip(dots, target.broadcasts(left + quad, tall), strict=True):
                    for dot, code in zip(line, codes, strict=True):
                        dot.value = target.add_byte_products(dot.value, code, word, unsigned)
            left, right = (each.cast(f32) + (_ROWS - 1) * _STRIP for each in (left, right))
            for r, line in enumerate(dots):
                for v, dot in enumerate(line):
                    place = square + ((i + r) * _STRIP + j + v * lanes)
                    place.store(
                        jit.fma(dot.value.to(f32) * left[r], (right + v * lanes).load(lanes), place.load(lanes))
                    )
        with jit.loop(_STRIP) as i:
            jit.copy(own + i * strips * _STRIP, square + i * _STRIP, _STRIP)


class Tokens(NamedTuple):
    words: NDArray[np.int32]  # [strip, group, row, channel]
    threads: int

    @staticmethod
    def of(x: Floats, gains: Floats, threads: int) -> "Tokens":
        """x [tokens, width], each token times its gain."""
        x, gains, (count, width) = np.ascontiguousarray(x, np.float32), gains.astype(np.float32), x.shape
        assert gains.shape == (count,)
        words = np.empty((jit.ceil_div(width, _STRIP), jit.ceil_div(count, _GROUP), _ROWS, _STRIP), np.int32)
        arguments = [*(each.ctypes.data for each in (x, gains, words)), count, width]
        kernel = _round_tokens.address(jit.default_target())
        jit.shared_pool(threads).launch(kernel, arguments, words.shape[0] * words.shape[1])
        return Tokens(words, threads)


class Moment:
    """The sum of a' b. With one width, a and b are the same, and half of the work is spared."""

    def __init__(self, *widths: int) -> None:
        self._shape, self._symmetric = (widths[0], widths[-1]), len(widths) == 1
        self._total = np.zeros([jit.ceil_div(width, _STRIP) * _STRIP for width in self._shape], np.float32)

    def add(self, *tokens: Tokens) -> None:
        a, b = tokens[0].words, tokens[-1].words
        assert self._total.shape == (len(a) * _STRIP, len(b) * _STRIP) and a.shape[1] == b.shape[1]
        arguments = [*(each.ctypes.data for each in (a, b, self._total)), a.shape[1], len(b), self._symmetric]
        kernel = _add_products.address(jit.default_target())
        jit.shared_pool(tokens[0].threads).launch(kernel, arguments, len(a) * len(b))

    def total(self) -> Floats:
        whole = self._total
        for stop in range(_STRIP, len(whole) * self._symmetric, _STRIP):
            whole[stop - _STRIP : stop, stop:] = whole[stop:, stop - _STRIP : stop].copy().T
        return np.ascontiguousarray(whole[: self._shape[0], : self._shape[1]])


def damped(moment: Floats, samples: int) -> Floats:
    """In place: its correlations are believed only in part, or the rounding would suit this one text and no other.

    Each diagonal entry grows by a share of itself, which is greater the fewer samples there are for the width, and by
    a share of the median, which outlying channels do not move.
    """
    diagonal = moment.diagonal()
    floor = max(0.2 * np.median(diagonal), 1e-6 * diagonal.mean()) or 1
    np.fill_diagonal(moment, diagonal * (1.3 + 2 * len(moment) / samples) + floor)
    return moment
