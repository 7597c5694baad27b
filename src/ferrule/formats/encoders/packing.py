"""A description run backwards: from the values of its terms to a block's bits."""

import operator
from collections import defaultdict

import numpy as np

from ferrule import jit
from ferrule.formats.description import BlockFormat
from ferrule.formats.encoders.lanes import Vectors
from ferrule.formats.terms import Arithmetic, Bits, Constant, Real, Term, Trit
from ferrule.jit import Index, Value, i32, u32


class Packer:
    def __init__(self, format: BlockFormat) -> None:
        self._format = format
        self._values: dict[Bits | Trit, Vectors] = {}  # indexed by weight

    def put(self, term: Term, weight: Index, value: Value) -> None:
        """Make `term` come out as `value` for this weight, the first of those that share it."""
        match term:
            case Arithmetic(operator.add, left, Constant(number)):
                self.put(left, weight, value - number)
            case Arithmetic(operator.mul, left, Constant(number)):
                self.put(left, weight, value * (1 / number))
            case Real(bits):
                self.put(bits, weight, jit.target().to_half(value).to(i32))
            case Bits() | Trit():
                if term not in self._values:
                    self._values[term] = Vectors.new(i32, self._format.weights)
                self._values[term][weight] = jit.nearest_integer(value) if value.dtype.kind == "f" else value
            case _:
                raise AssertionError(f"{term} cannot be inverted")

    def words(self) -> list[Value]:
        """The block, as 32-bit words."""
        words = [u32(0, jit.target().lanes)] * -(-self._format.size // 4)
        for term, values in self._values.items():
            bits, stored = (term, _each(term, values)) if isinstance(term, Bits) else (term.byte, _trits(term, values))
            for weight, value in stored.items():
                positions = bits.positions[weight]
                apart = (np.diff(positions) != 1) | (positions[1:] % 32 == 0)
                for piece in np.split(np.arange(bits.width), np.flatnonzero(apart) + 1):
                    word, shift = divmod(int(positions[piece[0]]), 32)
                    words[word] |= (value.view(u32) >> int(piece[0]) & (1 << len(piece)) - 1) << shift
        return words


def _each(bits: Bits, values: Vectors) -> dict[int, Value]:
    return {weight: values[weight] for weight in range(0, len(bits.positions), bits.run)}


def _trits(term: Trit, values: Vectors) -> dict[int, Value]:
    """For the first weight of each byte, the smallest byte whose expansion starts with these digits."""
    sharers = defaultdict(list)
    for weight, position in enumerate(term.byte.positions[:, 0]):
        sharers[position].append(weight)
    return {
        weights[0]: (sum((values[w] * 3 ** (4 - int(term.digit[w])) for w in weights), i32(0)) * 256 + 242) // 243
        for weights in sharers.values()
    }


def representable(term: Term, value: Value) -> Value:
    """The nearest value that a float term can hold: infinite if it is beyond F16."""
    match term:
        case Arithmetic(operator.mul, left, Constant(number)):
            return representable(left, value * (1 / number)) * number
        case Real():
            return jit.target().from_half(jit.target().to_half(value))
    raise AssertionError(f"{term} is no stored float")
