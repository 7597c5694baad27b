"""The sizes of panels. `formats/panels.py` describes those of quantized weights."""

from ferrule.formats.panels import block_layout
from ferrule.formats.tensor_types import TensorType

REAL_PANEL_VECTORS = 4  # a sum of floats is one long chain, so several have to run side by side


def panel_rows(kind: TensorType, lanes: int) -> int:
    """A panel of plain floats is simply [column, row], in the stored type."""
    return lanes if kind.quantized else lanes * REAL_PANEL_VECTORS


def panel_block_bytes(kind: TensorType, lanes: int) -> int:
    """The size of one block of all the rows of a panel."""
    return panel_rows(kind, lanes) * (block_layout(kind).size if kind.quantized else kind.block_bytes)
