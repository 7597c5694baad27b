"""The encoders' kernels. Each item takes about WEIGHTS_AN_ITEM weights, and reports faults in `faults`."""

import operator
from collections.abc import Callable

from ferrule import jit
from ferrule.formats.description import BlockFormat
from ferrule.formats.encoders.efforts import EFFORTS
from ferrule.formats.encoders.fed_search import FedSearch
from ferrule.formats.encoders.feedback import Feedback
from ferrule.formats.encoders.lanes import Vectors
from ferrule.formats.encoders.packing import Packer
from ferrule.formats.encoders.rounding import SubBlock, ratio
from ferrule.formats.encoders.search import Search
from ferrule.formats.reals import REAL_TYPES, is_finite, load_reals, narrow, widen
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Bytes, Floats, Index, Ints, Longs, Pointer, Value, Variable, f32, i32, u8, u32

WEIGHTS_AN_ITEM = 1 << 14
LONGEST_FED_ROW = 57344  # its residuals lie in a thread's scratch memory
NOT_FINITE, TOO_LARGE = range(2)  # places in `faults`
_LEAST_IMPORTANCE = 1e-7  # of a block's greatest: weights of no importance are still rounded to something near


def _report(faults: Pointer, place: int, fine: Value) -> None:
    with jit.when(jit.fold((~fine).to(i32), operator.or_) > 0):
        faults[place] = 1


@jit.kernel
def encode_reals(
    item: Value, x: Bytes, out: Bytes, faults: Longs, weights: Value, *, source: TensorType, kind: TensorType
) -> None:
    lanes = jit.target().lanes
    given, stored = Variable(f32(0, lanes)), Variable(f32(0, lanes))  # stay zero while all is finite
    stop = jit.minimum((item + 1) * WEIGHTS_AN_ITEM, weights)
    with jit.loop(stop, start=item * WEIGHTS_AN_ITEM, step=lanes) as start:
        values = load_reals(x, source, start, stop - start)
        (out.cast(REAL_TYPES[kind]) + start).store(narrowed := narrow(values, kind), stop - start)
        given.value += values * 0
        stored.value += widen(narrowed, kind) * 0
    _report(faults, NOT_FINITE, is_finite(given.value))
    _report(faults, TOO_LARGE, is_finite(stored.value))


def _one_block_a_lane(size: int, load: Callable[[int, Index], Value]) -> Vectors:
    """`load` gives a vector of the block of some lane, from some weight on."""
    lanes, result = jit.target().lanes, Vectors.new(f32, size)
    with jit.loop(size, step=lanes) as start:
        for i, column in enumerate(jit.transpose([load(lane, start) for lane in range(lanes)])):
            result[start + i] = column
    return result


def _store_blocks(words: list[Value], out: Pointer, size: int, count: Value, stride: Index) -> None:
    lanes = jit.target().lanes
    padded = [*words, *[words[0]] * (-len(words) % lanes)]
    blocks = jit.scratch(u32, len(padded) * lanes)
    for start in range(0, len(padded), lanes):
        for lane, row in enumerate(jit.transpose(padded[start : start + lanes])):
            (blocks + (lane * len(padded) + start)).store(row)
    with jit.loop(count) as block:
        (out + block * stride).store((blocks + block * len(padded)).cast(u8).load(size))


def _weigh(importance: Vectors, x: Vectors, size: int, stress: float, measured: Value) -> None:
    """Turn each column's importance into the weight of each error.

    Least squares alone clips and shrinks the large weights, and that harms a model more than their share of the error
    suggests. So they count for more, though less so where importance was measured.
    """
    greatest, squares = (Variable(f32(0, jit.target().lanes)) for _ in range(2))
    with jit.loop(size) as i:
        greatest.value = jit.maximum(importance[i], greatest.value)
        squares.value = jit.fma(x[i], x[i], squares.value)
    normalizer, by_square = ratio(1.0, greatest.value), ratio(stress * size, squares.value)
    with jit.loop(size) as i:
        boost = jit.fma(x[i] * by_square, x[i], 1)
        share = jit.maximum(importance[i] * normalizer, _LEAST_IMPORTANCE)
        importance[i] = share * jit.select(measured > 0, jit.sqrt(boost), boost)


@jit.kernel
def encode_blocks(
    item: Value,
    x: Bytes,
    out: Bytes,
    faults: Longs,
    weights: Value,
    importance: Floats,
    row_length: Value,
    has_importance: Value,
    *,
    source: TensorType,
    kind: TensorType,
) -> None:
    format, effort, lanes = kind.storage, EFFORTS[kind.name], jit.target().lanes
    assert isinstance(format, BlockFormat)
    size = format.weights
    stop = jit.minimum((item + 1) * WEIGHTS_AN_ITEM, weights) // size
    with jit.loop(stop, start=item * (WEIGHTS_AN_ITEM // size), step=lanes) as first:
        starts = [jit.minimum(first + lane, stop - 1) * size for lane in range(lanes)]
        columns = [importance + start % row_length for start in starts]
        values = _one_block_a_lane(size, lambda lane, i: load_reals(x, source, starts[lane] + i))
        emphasis = _one_block_a_lane(size, lambda lane, i: (columns[lane] + i).load(lanes))

        check = Variable(f32(0, lanes))
        with jit.loop(size) as i:
            check.value += values[i] * 0
        _report(faults, NOT_FINITE, is_finite(check.value))
        _weigh(emphasis, values, size, effort.stress, has_importance)

        packer = Packer(format)
        search = Search(format, effort, SubBlock(values, emphasis, 0, size))
        _report(faults, TOO_LARGE, search.encode(packer, has_importance))
        count = jit.minimum(stop - first, lanes)
        _store_blocks(packer.words(), out + first * format.size, format.size, count, format.size)


@jit.kernel
def encode_rows(
    item: Value,
    x: Floats,
    out: Bytes,
    faults: Longs,
    rows: Value,
    row_length: Value,
    importance: Floats,
    spread: Floats,
    order: Ints,
    *,
    kind: TensorType,
) -> None:
    """With error feedback. An item has a row in each lane."""
    format, effort, lanes = kind.storage, EFFORTS[kind.name], jit.target().lanes
    assert isinstance(format, BlockFormat)
    size, first = format.weights, item * lanes
    row_bytes, count = row_length // size * format.size, jit.minimum(rows - first, lanes)
    own = [x + jit.minimum(first + lane, rows - 1) * row_length for lane in range(lanes)]
    residuals, emphasis = Vectors.new(f32, LONGEST_FED_ROW), Vectors.new(f32, size)
    with jit.loop(row_length, step=size) as start:
        values = _one_block_a_lane(size, lambda lane, i: (own[lane] + (start + i)).load(lanes))
        feedback = Feedback(spread, order, residuals, row_length, start)
        feedback.take_on(values, start, size, 0, start)
        with jit.loop(size) as i:
            emphasis[i], residuals[start + i] = importance[start + i], f32(0)
        _weigh(emphasis, values, size, 0, i32(0))  # no stress and no gain: feedback mends shrinking too

        packer = Packer(format)
        search = FedSearch(format, effort, SubBlock(values, emphasis, 0, size), feedback)
        _report(faults, TOO_LARGE, search.encode(packer, i32(0)))
        place = out + (first * row_bytes + start // size * format.size)
        _store_blocks(packer.words(), place, format.size, count, row_bytes)
