"""Figures about a whole file that need no knowledge of its architecture."""

import numpy as np

from ferrule.formats.file_types import FileType, identify
from ferrule.gguf.reader import File

_MAX_LAYERS = 1 << 16


def file_type(file: File) -> tuple[FileType | None, str]:
    """The file's type, if it is known, and its description."""
    tensors = ((tensor.type_id, tensor.size) for tensor in file.tensors.values())
    return identify(file.metadata.get("general.file_type"), tensors)


def counts(metadata: dict[str, object], key: str) -> list[int]:
    """A setting of the architecture: one whole number, or one for each layer. Empty if it is absent or neither."""
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
    if not isinstance(value, int | np.integer | np.ndarray):
        return []
    numbers = np.atleast_1d(value)[:_MAX_LAYERS]
    return numbers.tolist() if numbers.dtype.kind in "iu" and (numbers >= 0).all() else []


def count(metadata: dict[str, object], key: str) -> int:
    """That setting in the first layer, or 0."""
    return next(iter(counts(metadata, key)), 0)


def cache_bytes_per_token(file: File) -> int | None:
    """Keys and values in F16, if every layer with key heads attends to the whole context. Many models need less."""
    metadata = file.metadata
    query_heads = counts(metadata, "attention.head_count")
    if not any(query_heads):
        return None
    key_heads = counts(metadata, "attention.head_count_kv") or query_heads
    in_all_layers = key_heads[0] * count(metadata, "block_count") if len(key_heads) == 1 else sum(key_heads)
    head_width = count(metadata, "embedding_length") // max(query_heads)
    widths = (count(metadata, f"attention.{part}_length") or head_width for part in ("key", "value"))
    return 2 * in_all_layers * sum(widths) or None
