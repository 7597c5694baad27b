"""Which method multiplies a given number of rows, and how the work is cut into items."""

from functools import cache
from typing import NamedTuple

from ferrule.backends.cpu.matmul.integer import IntegerStream, IntegerSweep
from ferrule.backends.cpu.matmul.kernels import MOST_BAND_ROWS
from ferrule.backends.cpu.matmul.layout import REAL_PANEL_VECTORS
from ferrule.backends.cpu.matmul.method import Method
from ferrule.backends.cpu.matmul.paired import PairedStream, PairedSweep
from ferrule.backends.cpu.matmul.real import RealStream, RealSweep
from ferrule.backends.cpu.matmul.rounding import scheme_for
from ferrule.backends.cpu.matmul.tiled import TILE_ROWS, LongGroupTiles, ShortGroupTiles
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Target, ceil_div

_BAND_BYTES = 1 << 20  # of activations, which should stay in the second-level cache while the weights pass
_ITEM_BYTES = 16 << 10, 128 << 10  # of weights. Each claim stalls the stream, but the last item leaves others idle.
_LEAST_BAND_ROWS = 96
_ITEMS_A_THREAD = 8


@cache
def choose_method(
    kind: TensorType,
    target: Target,
    rows: int,
    width: int,
    round_activations: bool,
    windowed: bool = False,
    large: bool = False,
) -> Method:
    """`round_activations` is for quantized weights, or those that `can_pair`. No cache holds a `large` model."""

    def height(choices: tuple[int, ...]) -> int:
        """Padding wastes work, and a tile costs about one row more than it has."""
        return choices[-1] if rows > 24 else min(choices, key=lambda tall: ceil_div(rows, tall) * (tall + 1))

    roomy = target.registers >= 32
    if kind.quantized and round_activations:
        if rows == 1 or (rows <= (8 if roomy else 4) and not windowed):
            tall = 1 << (rows - 1).bit_length()
            return IntegerStream(kind, target, tall, panels=1, once=large and target.prefetches_for_one_use)
        if target.has_tiles and rows > 12:
            tiled = LongGroupTiles if scheme_for(kind, target).group == 256 else ShortGroupTiles
            return tiled(kind, target, TILE_ROWS, panels=8)
        return IntegerSweep(kind, target, height((2, 4, 6) if roomy and target.lanes > 4 else (2, 4)), panels=2)
    panels = REAL_PANEL_VECTORS if kind.quantized else 1
    stream, sweep = (PairedStream, PairedSweep) if round_activations else (RealStream, RealSweep)
    if rows <= (1 if kind.quantized else 6 if roomy else 2) and not windowed:
        return stream(kind, target, rows, panels)
    vectors = ceil_div(width, target.lanes)
    spans = {min(vectors, REAL_PANEL_VECTORS), (vectors - 1) % REAL_PANEL_VECTORS + 1}
    return sweep(kind, target, height((2, 4, 6) if roomy else (2,)), panels, windowed, tuple(sorted(spans)))


class Split(NamedTuple):
    band_rows: int
    item_columns: int
    items: int


@cache
def split_work(method: Method, rows: int, width: int, depth: int, threads: int) -> Split:
    """Each band unpacks the weights again, so bands are as tall as the cache and the number of threads allow."""
    job_bytes = method.panels * method.block_bytes * (depth // method.kind.block_size)
    share = job_bytes * ceil_div(width, method.columns) // (_ITEMS_A_THREAD * threads)
    item_columns = ceil_div(min(max(share, _ITEM_BYTES[0]), _ITEM_BYTES[1]), job_bytes * max(rows, 1)) * method.columns
    items_a_band = ceil_div(width, item_columns)
    fitting = min(max(_BAND_BYTES // method.activation_bytes(depth), _LEAST_BAND_ROWS), MOST_BAND_ROWS)
    sharing = min(ceil_div(_ITEMS_A_THREAD * threads, items_a_band), rows // _LEAST_BAND_ROWS)
    bands = max(ceil_div(rows, fitting), sharing, 1)
    band_rows = 1 if method.tall == 1 else max(ceil_div(rows, bands * method.tall), 1) * method.tall
    return Split(band_rows, item_columns, ceil_div(rows, band_rows) * items_a_band)
