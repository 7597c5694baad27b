"""BF16 weights times activations rounded to BF16, for targets that multiply two such columns at once.

Both kernels are those of `real`, with a word that holds a pair of columns in place of each float.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ferrule import jit
from ferrule.backends.cpu.matmul.real import RealMethod, RealStream, RealSweep
from ferrule.formats.reals import BF16, narrow
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Bytes, Floats, Pointer, Target, Value, f32, u16


def can_pair(kind: TensorType, target: Target, depth: int) -> bool:
    return kind is BF16 and target.has_bfloat_pairs and depth % target.lanes == 0


@jit.kernel
def round_rows(item: Value, x: Floats, out: Bytes, rows: Value, depth: Value, *, tall: int) -> None:
    """An item is a tile."""
    lanes = jit.target().lanes
    with jit.loop(jit.minimum((item + 1) * tall, rows) * depth, start=item * tall * depth, step=lanes) as index:
        values = (x + index).load(lanes)
        (out.cast(u16) + index).store(jit.select(values.equals(values), narrow(values, BF16), 0x7FC0))


@dataclass(frozen=True)
class Paired(RealMethod):
    columns_a_word = 2

    def activation_bytes(self, depth: int) -> int:
        return 2 * depth

    def decoded(self, start: Pointer) -> Iterator[Iterator[Value]]:
        lanes, words = self.target.lanes, start.cast(u16)
        order = [index // 2 + index % 2 * lanes for index in range(2 * lanes)]
        yield (
            (words + row).load(lanes).shuffle(order, (words + self.columns + row).load(lanes)).view(f32)
            for row in range(0, self.columns, lanes)
        )

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return self.target.add_bfloat_pairs(a, b, total)


@dataclass(frozen=True)
class PairedStream(Paired, RealStream):
    pass


@dataclass(frozen=True)
class PairedSweep(RealSweep, Paired):
    pass
