"""The steps of ops that go along a sequence: convolutions, recurrences, and norms over a whole signal."""

from __future__ import annotations

from functools import partial

from ferrule.backends.cuda.kernels import recurrence, signals
from ferrule.backends.cuda.kernels.ends import End
from ferrule.backends.cuda.kernels.rowwise import Heads
from ferrule.backends.cuda.kernels.signals import Signal, Windows
from ferrule.backends.cuda.kernels.tables import Span
from ferrule.backends.cuda.language import ceil_div, power_of_two
from ferrule.backends.cuda.lowering.listing import Listing
from ferrule.backends.cuda.lowering.products import tiling_for
from ferrule.backends.cuda.steps import Buffer, Number, Threads
from ferrule.graph import ops
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Store
from ferrule.graph.signals import surplus
from ferrule.graph.tables import spans_by_row, spans_by_run


def _by_run(listing: Listing) -> Buffer:
    address, size = partial(listing.resident.address, Store.SLOTS), listing.sizes.runs * len(Span._fields)
    return listing.fed("runs", "i64", size, lambda batch, _: spans_by_run(batch, address))


def _by_row(listing: Listing) -> Buffer:
    address, size = partial(listing.resident.address, Store.SLOTS), listing.sizes.rows * len(Span._fields)
    return listing.fed("spans", "i64", size, lambda batch, _: spans_by_row(batch, address))


def _signal(node: Tensor, x: Buffer) -> Signal:
    given = node.inputs[0]
    return Signal(x, given.shape[0], given.shape[1], surplus(given))


def convolution(
    listing: Listing, node: Tensor, op: ops.Convolve | ops.Filter, end: End, x: Buffer, *kernel: Buffer
) -> None:
    signal, rows, spans = _signal(node, x), listing.inner_rows(node), _by_row(listing)
    place = listing.resident.place(node, Store.SLOTS, 4 * op.window.history * signal.channels)
    windows = Windows(signal, op.window, place)
    if isinstance(op, ops.Filter):
        height, width = signals.filter_shape(end.width)
        items = ceil_div(rows, height) * ceil_div(end.width, width)
        listing.add(signals.filter_channels, items, end, windows, *kernel, spans, Number(rows))
    else:
        tiling, threads = tiling_for(matrix := listing.resident.matrix(op.weight), rows, half=False)
        items = ceil_div(rows, tiling.rows) * ceil_div(end.width, tiling.outputs)
        listing.add(signals.convolve, items, end, matrix, windows, spans, Number(rows), tiling, threads=threads)
    if op.window.history:  # once the old history has been read
        items = listing.sizes.runs * ceil_div(signal.channels, signals.remembered_channels(windows))
        listing.add(signals.remember, items, End(None), windows, _by_run(listing), after=[end.y])


def norm_over_clip(listing: Listing, node: Tensor, op: ops.ClipNorm, end: End, x: Buffer) -> None:
    signal, spans, groups = _signal(node, x), _by_row(listing), listing.sizes.rows * op.groups
    sums, moments = Buffer("fp64", 2 * groups), Buffer("fp32", 2 * groups)
    listing.add(signals.sum_row, groups, End(sums), signal, spans, op.groups)
    listing.add(signals.sum_run, listing.sizes.runs * op.groups, End(moments), signal, _by_run(listing), sums, op)
    listing.in_strips(signals.normalize, listing.inner_rows(node), end, signal, spans, moments, op.groups)


def lstm(listing: Listing, node: Tensor, op: ops.Lstm, end: End, x: Buffer) -> None:
    place, height = listing.resident.place(node, Store.SLOTS, 8 * end.width), power_of_two(end.width, 32, 128)
    arguments = _by_run(listing), place, listing.resident.matrix(op.weight), x, node.shape[0], height
    listing.add(recurrence.lstm, listing.sizes.runs, end, *arguments, threads=Threads(height // 8))


def delta_rule(listing: Listing, node: Tensor, end: End, given: list[Buffer]) -> None:
    q, k, v = (Heads(x, each.shape[0], each.shape[1]) for x, each in zip(given, node.inputs[:3], strict=False))
    place = listing.resident.place(node, Store.SLOTS, 4 * k.width * node.size)
    items = listing.sizes.runs * v.heads * ceil_div(v.width, recurrence.DELTA_STRIP)
    listing.add(recurrence.delta_rule, items, end, _by_run(listing), place, recurrence.DeltaInputs(q, k, v, *given[3:]))
