"""The steps that read matrices."""

from ferrule.backends.cpu.lowering.listing import End, Listing
from ferrule.backends.cpu.matmul import experts, lookup, paired
from ferrule.backends.cpu.matmul.choice import Split, choose_method, split_work
from ferrule.backends.cpu.matmul.kernels import matmul
from ferrule.backends.cpu.matmul.method import Method
from ferrule.backends.cpu.matmul.rounding import MOST_BYTES_A_VALUE, round_rows
from ferrule.backends.cpu.steps import Buffer, Frame, Step
from ferrule.graph import ops
from ferrule.graph.ops import Weight
from ferrule.jit import WIDEST_VECTOR, Launch, ceil_div

_LARGEST_COPIED_TABLE = 256 << 20  # a larger one stays in its file, and only the rows in use take memory


def gather(listing: Listing, table: Weight, ids: Buffer, y: Buffer, *, in_panels: bool) -> None:
    source: Buffer | Weight = table
    if not in_panels:
        source, raw = Buffer(None, 0), table.raw()
        listing.arrays[source] = raw if raw.nbytes > _LARGEST_COPIED_TABLE and raw.flags.c_contiguous else raw.copy()
        table.release()
    kernel = (lookup.from_panels if in_panels else lookup.from_rows).address(listing.target, kind=table.type)

    def launch(frame: Frame) -> Launch:
        rows = frame.sizes.length(y.axis) * ids.row_bytes // 4
        return Launch(kernel, frame.words(source, ids, y, table.shape[1]), rows)

    listing.steps.append(Step([ids], [y], launch))


def product(
    listing: Listing, op: ops.Product, end: End, x: Buffer, table: Buffer | None = None, channels: int = 0
) -> None:
    """A convolution reads `x` through its `table` of windows, whose entries have so many `channels`."""
    weight, target, y, source = op.weight, listing.target, end.y, table or x
    width, depth = weight.shape
    kind, inner = weight.type, y.row_bytes // (4 * width)
    pairs = not channels and paired.can_pair(kind, target, depth)
    rounds = op.round_activations and (pairs or (kind.quantized and channels % WIDEST_VECTOR == 0))

    def plan(frame: Frame) -> tuple[int, Method]:
        rows = frame.sizes.length(y.axis) * inner
        return rows, choose_method(
            kind, target, max(rows, 1), width, rounds, windowed=channels > 0, large=listing.large
        )

    def round_input(frame: Frame) -> Launch:
        rows, method = plan(frame)
        if pairs:
            kernel = paired.round_rows.address(target, tall=method.tall)
        else:
            kernel = round_rows.address(target, layout=method.rounded, channels=channels)
        return Launch(kernel, frame.words(source, read[0], rows, depth), ceil_div(rows, method.tall))

    def multiply(frame: Frame) -> Launch:
        rows, method = plan(frame)
        band_rows, item_columns, items = split_work(method, rows, width, depth, frame.threads)
        sizes = [rows, width, depth, band_rows, item_columns, channels or depth]
        kernel = matmul.address(target, method=method, then=end.then)
        return Launch(kernel, frame.words(weight, read[0], y, *sizes, *end.operands), items)

    read = [source, x]
    if rounds:
        if (key := (source, kind, depth)) not in listing.shared:
            listing.shared[key] = Buffer(x.axis, inner * depth * MOST_BYTES_A_VALUE)
            listing.steps.append(Step(read, [listing.shared[key]], round_input))
        read = [listing.shared[key]]
    listing.steps.append(Step([weight, *read, *end.operands], [y], multiply))


def expert_product(listing: Listing, op: ops.Product, end: End, x: Buffer, ids: Buffer) -> None:
    weight, target, chosen = op.weight, listing.target, ids.row_bytes // 4
    count, width, depth = weight.shape
    rounds = weight.type.quantized and op.round_activations

    def plan(frame: Frame) -> tuple[int, Method, Split, experts.Extent]:
        """The method suits an expert with its fair share of the pairs."""
        pairs = frame.sizes.length(x.axis) * chosen
        share = max(pairs // count, 1)
        method = choose_method(weight.type, target, share, width, rounds, windowed=share > 1, large=listing.large)
        split = split_work(method, 4 * share if share > 1 else 1, width, depth, 1)
        return pairs, method, split, experts.Extent.of(pairs, count, method.tall, split.band_rows)

    def sort(frame: Frame) -> Launch:
        pairs, method, split, extent = plan(frame)
        constants = {"experts": count, "pairs_a_row": chosen * 4 * depth // x.row_bytes, "depth": depth}
        kernel = experts.sort_pairs.address(target, tall=method.tall, **constants)
        return Launch(kernel, frame.words(ids, x, pairs, *extent, split.band_rows, sources, order, bands), 1)

    def round_input(frame: Frame) -> Launch:
        _, method, _, extent = plan(frame)
        kernel = round_rows.address(target, layout=method.rounded, channels=depth)
        return Launch(kernel, frame.words(sources, rounded, extent.places, depth), extent.places // method.tall)

    def multiply(frame: Frame) -> Launch:
        _, method, split, extent = plan(frame)
        arguments = weight, read[0], order, bands, end.y, width, depth, split.item_columns
        kernel = experts.multiply.address(target, method=method, then=end.then)
        return Launch(
            kernel, frame.words(*arguments, *end.operands), extent.bands * ceil_div(width, split.item_columns)
        )

    key, places = (x, ids, weight.type, weight.shape, rounds), chosen * experts.MOST_PLACES_A_PAIR
    first_use = (key, 0) not in listing.shared
    sizes = 8 * places, 8 * places, 8 * chosen * experts.BAND_WORDS, rounds * places * depth * MOST_BYTES_A_VALUE
    sources, order, bands, rounded = (
        listing.shared.setdefault((key, index), Buffer(x.axis, size)) for index, size in enumerate(sizes)
    )
    if first_use:
        listing.steps.append(Step([ids], [sources, order, bands], sort))
        listing.steps += [Step([sources, x], [rounded], round_input)] if rounds else []
    read = [rounded] if rounds else [sources, x]
    listing.steps.append(Step([weight, *read, order, bands, *end.operands], [end.y], multiply))
