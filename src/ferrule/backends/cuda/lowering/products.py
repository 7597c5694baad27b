"""Which kernel a product gets, by how many rows it has.

| Rows       | Method                                                              | Limit      |
| up to 4    | int8 activations and dp4a, unpacked in registers                    | memory     |
| under 256  | tiles unpacked to F16, the columns cut into parts to fill the card  | memory     |
| more       | the matrix unpacked to F16 once, then a plain product               | arithmetic |
"""

from __future__ import annotations

from ferrule.backends.cuda.kernels import attention, rowwise
from ferrule.backends.cuda.kernels.ends import GROUP, End, Halves, Rounded
from ferrule.backends.cuda.kernels.matmul import Activations, Tiling, expert_matmul, matmul, sort_pairs
from ferrule.backends.cuda.kernels.matrix import Matrix, decode
from ferrule.backends.cuda.kernels.matvec import Sets, real_matvec, rounded_matvec
from ferrule.backends.cuda.kernels.unpack import PANEL_ROWS
from ferrule.backends.cuda.language import ceil_div, power_of_two
from ferrule.backends.cuda.lowering.listing import Listing
from ferrule.backends.cuda.steps import Buffer, Number, Threads
from ferrule.formats.reals import F16, F32
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Product

FEW_ROWS, MANY_ROWS = 4, 256
MOST_UNPACKED = 1 << 28  # weights
_MOST_PARTS = 16
_FOR_LARGEST_TILES = 200 << 10  # bytes of shared memory, which Hopper has
_DECODED_ROWS = 128
_PUT_WHOLE_GROUPS = {rowwise.map_rows, rowwise.whole_rows, rowwise.mix, attention.merge_parts, rounded_matvec}


def decode_rows(listing: Listing, matrix: Matrix, y: Buffer, ids: Buffer | None, *after: Buffer) -> None:
    count = y.count // matrix.depth
    height = power_of_two(count, 32, _DECODED_ROWS)
    items, threads = ceil_div(count, height) * matrix.units, Threads(height // 32)
    listing.add(decode, items, End(y, matrix.depth), matrix, ids, Number(count), height, threads=threads, after=after)


def _rounded(listing: Listing, x: Buffer) -> Rounded:
    """By the step that makes x, if it can."""

    def make() -> Rounded:
        rounded = Rounded(Buffer("i8", x.count), Buffer("fp32", x.count // GROUP * 4))
        if (maker := listing.makers.get(x)) and maker.kernel in _PUT_WHOLE_GROUPS and maker.end.width % GROUP == 0:
            maker.end = maker.end._replace(rounded=rounded)
        else:
            listing.in_strips(rowwise.map_rows, x.count // GROUP, End(None, GROUP, rounded=rounded), x, 1)
        return rounded

    return listing.once(("rounded", x), make)


def _halves(listing: Listing, x: Buffer, width: int) -> Activations:
    def make() -> Activations:
        halves = Halves(Buffer("fp16", x.count), Buffer("fp32", x.count // width))
        if (maker := listing.makers.get(x)) and maker.kernel is rowwise.whole_rows and maker.end.width == width:
            maker.end = maker.end._replace(halves=halves)
        else:
            listing.in_whole_rows(x.count // width, End(None, width, halves=halves), x, None, None)
        return Activations(*halves)

    return listing.once(("halves", x, width), make)


def _matvec(listing: Listing, matrix: Matrix, end: End, x: Buffer, sets: Sets) -> None:
    items = ceil_div(matrix.outputs, PANEL_ROWS) * sets.number
    most = 16 if items < 2 * listing.chip.processors else 8  # so that all items are resident, with many loads under way
    if matrix.kind.quantized:
        warps = power_of_two(matrix.units, high=most)
        listing.add(rounded_matvec, items, end, matrix, _rounded(listing, x), sets, warps, threads=Threads(warps))
    else:
        warps = power_of_two(ceil_div(matrix.depth, 32), high=most)
        listing.add(real_matvec, items, end, matrix, x, sets, 32 * warps, threads=Threads(warps))


def tiling_for(matrix: Matrix, rows: int, *, half: bool) -> tuple[Tiling, Threads]:
    tiling = Tiling(power_of_two(matrix.outputs, 16, 128), power_of_two(rows, 16, 128 if half else 64), half)
    large = tiling.outputs * tiling.rows >= (16384 if half else 8192)
    if matrix.kind.quantized:  # in stages, Triton would send each word through shared memory, and compile for minutes
        return tiling, Threads(8 if large or (half and tiling.outputs == 128) else 4)
    return tiling, Threads(8 if large else 4, 3 if half else 2)


def product(listing: Listing, node: Tensor, op: Product, end: End, x: Buffer, chosen: Buffer | None = None) -> None:
    matrix, rows = listing.resident.matrix(op.weight), listing.inner_rows(node)
    if not rows:
        return None
    sharing, half = rows * matrix.depth // x.count, op.round_activations and matrix.kind is not F32
    if rows <= FEW_ROWS * (node.shape[0] if chosen else 1) and (half or not matrix.kind.quantized):
        together = rows if matrix.kind.quantized and not chosen else 1
        return _matvec(listing, matrix, end, x, Sets(rows // together, together, chosen, sharing))
    given = _halves(listing, x, matrix.depth) if half else Activations(x)
    if chosen:
        return _by_expert(listing, matrix, op.weight.shape[0], end, given, chosen, sharing)
    if half and rows >= MANY_ROWS and matrix.kind is not F16 and matrix.outputs * matrix.depth <= MOST_UNPACKED:
        decode_rows(listing, matrix, unpacked := Buffer("fp16", matrix.outputs * matrix.depth), None, x)
        matrix = Matrix(unpacked, None, F16, matrix.outputs, matrix.depth)
    tiling, threads = tiling_for(matrix, rows, half=half)
    strips, processors = ceil_div(matrix.outputs, tiling.outputs), listing.chip.processors
    if (
        half
        and matrix.kind is F16
        and listing.chip.shared_bytes >= _FOR_LARGEST_TILES
        and strips * (rows // 256) >= processors
    ):
        tiling = tiling._replace(rows=256)
    items = strips * ceil_div(rows, tiling.rows)
    strides = ceil_div(matrix.depth, matrix.stride(half=half))
    parts = max(min(2 * processors // items, matrix.depth // 512, _MOST_PARTS), 1) if rows < MANY_ROWS else 1
    parts = ceil_div(strides, ceil_div(strides, parts))  # none is empty
    first = end if parts == 1 else End(Buffer("fp32", parts * rows * end.width), end.width)
    listing.add(
        matmul, items * parts, first, matrix, given, Number(rows), tiling._replace(parts=parts), threads=threads
    )
    if parts > 1:
        listing.in_strips(rowwise.map_rows, rows, end, first.y, parts)
    return None


def _by_expert(
    listing: Listing, matrix: Matrix, experts: int, end: End, x: Activations, chosen: Buffer, sharing: int
) -> None:
    def sort() -> Buffer:
        listing.add(sort_pairs, experts, End(lists := Buffer("i32", experts * (pairs + 1))), chosen, Number(pairs))
        return lists

    pairs = chosen.count
    usual = ceil_div(pairs, experts)
    tiling, threads = tiling_for(matrix, 2 * usual, half=x.scales is not None)
    turns = ceil_div(4 * usual, tiling.rows)  # some experts are far more popular than others
    items, lists = experts * ceil_div(matrix.outputs, tiling.outputs) * turns, listing.once((chosen, experts), sort)
    arguments = matrix, x, lists, Number(pairs), Number(turns), sharing, tiling
    listing.add(expert_matmul, items, end, *arguments, threads=threads)
