"""The steps of attention."""

from collections.abc import Hashable

from ferrule.backends.cpu import attention
from ferrule.backends.cpu.attention import Geometry
from ferrule.backends.cpu.lowering.listing import Listing
from ferrule.backends.cpu.steps import Buffer, Frame, Step
from ferrule.graph import ops
from ferrule.graph.ops import Axis
from ferrule.jit import Kernel, Launch, ceil_div


class Caches:
    def __init__(self, listing: Listing) -> None:
        self.largest_group = 1
        self._listing = listing
        self._places: dict[ops.KeyValueCache, int] = {}  # in a page
        # Nothing in a cache that is not causal outlasts the step, so those of one size take turns with one place.
        self._passing: dict[int, tuple[int, list[Buffer]]] = {}  # its place, and the results that read it

    def write(self, cache: ops.KeyValueCache, written: Buffer, k: Buffer, v: Buffer) -> None:
        if cache.causal or cache.page_bytes not in self._passing:
            place, readers = self._listing.set_aside(cache.store, cache.page_bytes), list[Buffer]()
        else:
            place, readers = self._passing[cache.page_bytes]
        if not cache.causal:
            self._passing[cache.page_bytes] = place, []
        self._places[cache], shape = place, Geometry.of(cache, cache.heads)

        def store(frame: Frame) -> Launch:
            return self._over_tiles(attention.store, frame, Axis.ROWS, shape, frame.words(place, k, v), 1)

        self._listing.steps.append(Step([self._listing.tiles[Axis.ROWS], k, v, *readers], [written], store))

    def attend(self, op: ops.Attention, heads: int, y: Buffer, q: Buffer, written: Buffer, *sinks: Buffer) -> None:
        assert y.axis
        cache, axis, place, shape = op.cache, y.axis, self._places[op.cache], Geometry.of(op.cache, heads)
        if not cache.causal:
            self._passing[cache.page_bytes][1].append(y)
        self.largest_group = max(self.largest_group, shape.group)
        tallest = 6 if self._listing.target.registers >= 32 else 3
        for_one_row = ceil_div(shape.group, ceil_div(shape.group, tallest))
        partials = Buffer(None, 4 * cache.heads * attention.partial_queries(shape, for_one_row) * shape.partial_floats)
        sink: Buffer | int = sinks[0] if sinks else 0

        def spans(frame: Frame) -> int:
            return min(frame.sizes.spans, attention.spans_seen(cache))

        def attend(frame: Frame) -> Launch:
            if count := spans(frame):
                words = frame.words(place, q, partials, count)
                return self._over_tiles(
                    attention.attend_span, frame, axis, shape, words, count, scale=op.scale, tall=for_one_row
                )
            tall = for_one_row if frame.sizes.tile_count(axis) == frame.sizes.length(axis) else tallest
            constants = {"has_sinks": bool(sinks), "scale": op.scale, "tall": tall}
            return self._over_tiles(
                attention.attend, frame, axis, shape, frame.words(place, q, y, sink), 1, **constants
            )

        def merge(frame: Frame) -> Launch:
            words, each = frame.words(partials, y, spans(frame), sink), min(spans(frame), 1)
            constants = {"has_sinks": bool(sinks), "tall": for_one_row}
            return self._over_tiles(attention.merge_spans, frame, axis, shape, words, each, **constants)

        tiles = self._listing.tiles[axis]
        self._listing.steps += [Step([tiles, q, written], [partials, y], attend), Step([tiles, partials], [y], merge)]

    def _over_tiles(
        self,
        kernel: Kernel,
        frame: Frame,
        axis: Axis,
        shape: Geometry,
        words: list[int],
        each: int,
        **constants: Hashable,
    ) -> Launch:
        """With `each` items for every cache head of every tile."""
        tiles = frame.sizes.tile_count(axis)
        items = shape.cache_heads * tiles * each
        address = kernel.address(self._listing.target, shape=shape, **constants) if items else 0
        return Launch(address, [frame[self._listing.tiles[axis]], tiles, *words], items)
