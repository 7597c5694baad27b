"""Random stored weights that exercise every bit of a format."""

import numpy as np

from ferrule.formats.decode import dequantize


def random_rows(kind, rows, columns, seed=0):
    """uint8 [rows, bytes]: random bytes, with blocks drawn again until their weights are of an ordinary size."""
    rng = np.random.default_rng(seed)
    if not kind.quantized:
        return (rng.standard_normal((rows, columns)) * 4).astype(kind.storage).view(np.uint8)
    blocks = np.empty((rows * columns // kind.block_size, kind.block_bytes), np.uint8)
    todo = np.arange(len(blocks))
    while len(todo):
        blocks[todo] = rng.integers(0, 256, (len(todo), kind.block_bytes), dtype=np.uint8)
        largest = np.abs(dequantize(blocks[todo], kind)).max(axis=1)
        todo = todo[~((largest > 0.1) & (largest < 100))]
    return blocks.reshape(rows, -1)
