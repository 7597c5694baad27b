"""What a conversion starts from: a checkpoint or a GGUF file, seen as GGUF metadata and tensors."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule import gguf
from ferrule.base.errors import Error
from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.layers.weights import ModelFile
from ferrule.models.checkpoint import LazyTensor, Planned

FLOAT_TYPES = {TENSOR_TYPES[name] for name in ("F32", "F16", "BF16")}


@dataclass(frozen=True)
class Source:
    files: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, LazyTensor]
    stored: dict[str, gguf.Tensor]  # the same tensors as they lie in a GGUF file; empty for a checkpoint
    codec_matrices: dict[str, bool] | None = None  # whether each may be quantized. A language model's go by name.
    left_out: int = 0  # tensors of a GGUF file


@dataclass
class _Unwritten(gguf.Keys):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Planned]


def layer_number(name: str) -> int | None:
    found = re.search(r"(?a)\bblk\.(\d{1,9})\.", name)
    return int(found[1]) if found else None


@contextlib.contextmanager
def open_source(path: Path, title: str | None = None) -> Iterator[Source]:
    """A checkpoint folder or a GGUF file. `title` names the model in a checkpoint, which does not name itself."""
    if path.is_dir():
        yield _from_checkpoint(path, title or path.resolve().name)
        return
    with gguf.open(path) as file:
        if is_codec(file):
            source = _from_codec(file, file.paths, file.typed_metadata)
            yield replace(source, left_out=len(file.tensors) - len(source.tensors))
        else:
            tensors = {name: _decoded(tensor) for name, tensor in file.tensors.items()}
            yield Source(file.paths, file.typed_metadata, tensors, file.tensors)


def is_codec(file: gguf.File) -> bool:
    return "codec.sample_rate" in file.metadata


def _from_codec(file: ModelFile, files: list[Path], metadata: dict[str, Any]) -> Source:
    from ferrule.convert.codecs import codec_tensors

    added, tensors, stored, matrices = codec_tensors(file)
    kept = {key: value for key, value in metadata.items() if not key.startswith("codec.lm.")}
    return Source(files, kept | added, tensors, stored, matrices)


def _decoded(tensor: gguf.Tensor) -> LazyTensor:
    kind = tensor.type
    dtype = kind.storage if kind in FLOAT_TYPES and isinstance(kind.storage, np.dtype) else None

    def read(start: int, stop: int) -> NDArray[Any]:
        raw = tensor.raw()[start:stop] if len(tensor.shape) > 1 else tensor.raw()
        values = dequantize(raw, kind) if dtype is None else raw.copy().view(dtype)
        tensor.release()
        return values if len(tensor.shape) > 1 else values[start:stop]

    return LazyTensor(tensor.shape, read)


def _from_checkpoint(folder: Path, title: str) -> Source:
    from ferrule.convert import checkpoint
    from ferrule.convert.vocabulary import vocabulary_metadata
    from ferrule.models.codec import CodecFamily
    from ferrule.models.registry import family_for_checkpoint, language_graph

    config = checkpoint.read_config(folder)
    family = family_for_checkpoint(config)
    general: dict[str, Any] = {
        "general.architecture": family.architecture,
        "general.type": "model",
        "general.name": title,
    }
    metadata = general | family.import_metadata(config)
    tensors, files = checkpoint.read_tensors(folder), checkpoint.checkpoint_files(folder)

    def unwritten() -> _Unwritten:
        """The model is built on its tensors' shapes, which refuses whatever could not be run."""
        return _Unwritten(
            folder, metadata, {name: Planned(name, each.shape, each.read) for name, each in tensors.items()}
        )

    if isinstance(family, CodecFamily):
        return _from_codec(unwritten(), files, metadata)
    tensors = family.import_tensors(config, tensors)
    if not (embedding := tensors.get("token_embd.weight")) or len(embedding.shape) != 2:
        raise Error(f"The checkpoint in {folder} has no table of token embeddings. Download it again.")
    metadata |= vocabulary_metadata(folder, config, embedding.shape[0])
    metadata[f"{family.architecture}.vocab_size"] = embedding.shape[0]
    language_graph(unwritten(), embedding.shape[0])

    def position(name: str) -> tuple[int, str]:
        layer = layer_number(name)
        return -1 if layer is None else layer, name

    in_order = {name: tensors[name] for name in sorted(tensors, key=position)}
    return Source(files, metadata, in_order, {})
