"""What the kernels with slot state know of the run that a row belongs to."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule import jit
from ferrule.graph.nodes import Tensor
from ferrule.graph.signals import surplus
from ferrule.graph.tables import SpanRecord
from ferrule.jit import Pointer, Value, f32


@dataclass(frozen=True)
class SignalShape:
    steps: int  # in a row
    channels: int
    surplus: int

    @staticmethod
    def of(x: Tensor) -> SignalShape:
        return SignalShape(x.shape[0], x.shape[1], surplus(x))


class Span(SpanRecord[Value]):
    """A table has one for each row."""

    @staticmethod
    def of(table: Pointer, row: Value) -> Span:
        return Span(*(table[row * len(Span._fields) + i] for i in range(len(Span._fields))))

    def real_steps(self, signal: SignalShape) -> Value:
        share = jit.ceil_div(self.length_numerator * signal.steps, self.length_denominator)
        return jit.clamp(share + signal.surplus, 0, self.rows * signal.steps)

    def state(self, place: Value) -> Pointer:
        """`place` is where an op's state starts in a slot, in bytes."""
        return Pointer.at(self.slot + place, f32)

    def snapshot(self, place: Value) -> Pointer:
        return Pointer.at(self.snapshot_slot + place, f32)
