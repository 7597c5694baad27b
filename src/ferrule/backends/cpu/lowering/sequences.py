"""The steps of ops that go along a sequence: convolutions, recurrences, and norms over a whole signal."""

import numpy as np

from ferrule.backends.cpu import clip_norm, recurrence, spans, windows
from ferrule.backends.cpu.lowering.listing import End, Listing
from ferrule.backends.cpu.lowering.products import product
from ferrule.backends.cpu.matmul.choice import choose_method
from ferrule.backends.cpu.steps import Buffer, Frame, Step
from ferrule.graph import ops
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Axis, Store, Weight
from ferrule.jit import Launch, ceil_div


def convolution(
    listing: Listing, node: Tensor, op: ops.Convolve | ops.Filter, end: End, x: Buffer, *kernel: Buffer
) -> None:
    (steps, width), channels, window = node.shape, node.inputs[0].shape[1], op.window
    shape, table = windows.Shape.of(node.inputs[0], window), Buffer(Axis.ROWS, 8 * steps * window.taps)
    place = listing.set_aside(Store.SLOTS, 4 * window.history * channels)
    listing.each_row(windows.locate, [x, place, table], [table], shape=shape)
    if isinstance(op, ops.Filter):
        arguments = [table, *kernel, end.y, *end.operands]
        sizes = {"steps": steps, "taps": window.taps, "channels": channels, "width": width}
        listing.each_row(windows.filter_channels, arguments, [end.y], after=[x], then=end.then, **sizes)
    else:
        product(listing, op, end, x, table, channels)
    if window.history:  # once the old history has been read
        listing.each_row(windows.remember, [x, place], [], after=[end.y], shape=shape)


def norm_over_clip(listing: Listing, node: Tensor, op: ops.ClipNorm, end: End, x: Buffer) -> None:
    signal = spans.SignalShape.of(node)
    sums, moments = Buffer(Axis.ROWS, 16 * op.groups), Buffer(Axis.ROWS, 8 * signal.channels)
    listing.each_row(clip_norm.sum_row, [x, sums], [sums], signal=signal, groups=op.groups)
    listing.each_row(clip_norm.sum_run, [sums, moments], [moments], signal=signal, op=op)
    listing.each_row(clip_norm.apply, [x, moments, end.y, *end.operands], [end.y], signal=signal, then=end.then)


def lstm(listing: Listing, node: Tensor, weight: Weight, y: Buffer, x: Buffer) -> None:
    steps, width = node.shape
    method = choose_method(weight.type, listing.target, 1, 4 * width, round_activations=False)
    gates = recurrence.GatesTogether(weight, weight.name, weight.shape, weight.type)
    arguments = gates, x, listing.set_aside(Store.SLOTS, 4 * recurrence.LSTM_STATE_VECTORS * width), y
    wave = ceil_div(width, listing.target.lanes)
    listing.each_row(recurrence.lstm, arguments, [y], steps * wave, wave=wave, method=method, steps=steps, width=width)


def delta_rule(listing: Listing, node: Tensor, y: Buffer, given: list[Buffer]) -> None:
    (key_heads, key_width), (heads, value_width) = node.inputs[0].shape, node.shape
    shape = recurrence.DeltaShape(key_heads, key_width, heads, value_width, listing.target)
    strips, kernel = heads * shape.strips_a_head, recurrence.delta_rule.address(listing.target, shape=shape)
    place = listing.set_aside(Store.SLOTS, 4 * strips * shape.strip_floats)
    starts = listing.fed("starts", Buffer(Axis.ROWS, 8), lambda batch, _: np.array(batch.starts, np.int64))

    def launch(frame: Frame) -> Launch:
        runs = frame.sizes.runs
        return Launch(kernel, frame.words(listing.spans, starts, runs, place, y, *given), strips * runs)

    listing.steps.append(Step([listing.spans, starts, *given], [y], launch))
