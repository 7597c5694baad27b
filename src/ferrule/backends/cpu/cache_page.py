"""How one head's keys and values lie in a page.

Keys are [channel, token], so that a vector holds many scores, and values are [token, channel]. In a cache of bytes, the
scales follow in the same two orders, with a block of channels in place of each channel.
"""

from __future__ import annotations

from dataclasses import dataclass

from ferrule import jit
from ferrule.backends.cpu.matmul.rounding import round_to_bytes
from ferrule.formats.reals import REAL_TYPES, load_reals, narrow
from ferrule.formats.tensor_types import TensorType
from ferrule.graph.ops import PAGE_TOKENS, entry_bytes
from ferrule.jit import Index, Pointer, Value, f32, i8, i32

PAGE_SLACK = 64  # bytes: the last row of values is read in whole vectors


@dataclass(frozen=True)
class Entries:
    """The keys of a page's tokens, or their values."""

    start: Pointer
    kind: TensorType
    width: int
    by_channel: bool

    @property
    def end(self) -> Pointer:
        return self.start + PAGE_TOKENS * entry_bytes(self.kind, self.width)

    def _place(self, token: Index, channel: Index, channels: int) -> Index:
        return channel * PAGE_TOKENS + token if self.by_channel else token * channels + channel

    def _scale(self, token: Index, channel: Index) -> Pointer:
        scales, size = (self.start + PAGE_TOKENS * self.width).cast(f32), self.kind.block_size
        return scales + self._place(token, channel // size, jit.ceil_div(self.width, size))

    def load(self, token: Index, channel: Index) -> Value:
        """One vector from here on: of tokens for keys, and of channels for values."""
        lanes, place = jit.target().lanes, self._place(token, channel, self.width)
        if not self.kind.quantized:
            return load_reals(self.start, self.kind, place)
        scale = self._scale(token, channel).load(lanes if self.by_channel else 1)
        return (self.start.cast(i8) + place).load(lanes).to(i32).to(f32) * scale

    def store(self, token: Value, source: Pointer) -> None:
        lanes = jit.target().lanes
        for first, count in jit.vectors(self.width, max(self.kind.block_size, lanes)):
            offsets = range(0, count, lanes)
            vectors = [(source + first + offset).load(lanes, count - offset) for offset in offsets]
            if self.kind.quantized:
                self._scale(token, first)[0], codes = round_to_bytes(vectors)
                stored, element = [each.to(i8) for each in codes], i8
            else:
                stored, element = [narrow(each, self.kind) for each in vectors], REAL_TYPES[self.kind]
            for offset, vector in zip(offsets, stored, strict=True):
                out = self.start.cast(element) + self._place(token, first + offset, self.width)
                if not self.by_channel:
                    out.store(vector, count - offset)
                for lane in range(min(count - offset, lanes) * self.by_channel):
                    out[lane * PAGE_TOKENS] = vector[lane]
