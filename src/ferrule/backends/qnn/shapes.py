"""The fixed shapes that graphs are compiled in."""

from collections.abc import Sequence

from ferrule.graph import ops
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import PAGE_TOKENS
from ferrule.graph.signals import opening_rows

# For generating, for a draft or the end of a prompt, and for a prompt. Each has its own copy of the weights.
ROW_COUNTS = 1, 16, 64
LONGEST_CONTEXT = 8192
_SPANS = 256, 1024, 4096, LONGEST_CONTEXT
_MOST_WINDOW_VALUES = 4 << 20  # of one convolution in one step


def row_counts(nodes: Sequence[Tensor]) -> list[int]:
    """Near the audio, one row of a codec is already large."""
    widest = max(map(_window_values, nodes), default=0)
    fitting = [rows for rows in ROW_COUNTS if rows == 1 or rows * widest <= _MOST_WINDOW_VALUES]
    return list(ROW_COUNTS[: max(len(fitting), 1 + sum(rows < max(map(opening_rows, nodes)) for rows in ROW_COUNTS))])


def spans(context: int | None) -> list[int]:
    """How many earlier tokens a graph attends to. A package has one span, for its whole context."""
    return list(_SPANS) if context is None else [-(-context // PAGE_TOKENS) * PAGE_TOKENS]


def _window_values(node: Tensor) -> int:
    if isinstance(node.op, ops.Convolve | ops.Filter):
        return node.shape[0] * node.op.window.taps * node.inputs[0].shape[1]
    return 0
