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
from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.layers.weights import ModelFile
from ferrule.models.lazy import LazyTensor

FLOAT_TYPES = {TENSOR_TYPES[name] for name in ("F32", "F16", "BF16")}


@dataclass(frozen=True)
class Source:
    files: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, LazyTensor]
    stored: dict[str, gguf.Tensor]  # the same tensors as they lie in a GGUF file; empty for a checkpoint
    codec_matrices: dict[str, bool] | None = None  # whether each may be quantized. A language model's go by name.
    left_out: int = 0  # tensors of a GGUF file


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
    from ferrule.convert.language import import_language_model
    from ferrule.models.codec import CodecFamily
    from ferrule.models.registry import family_for_checkpoint

    config = checkpoint.read_config(folder)
    family = family_for_checkpoint(config)
    general = {"general.architecture": family.architecture, "general.type": "model", "general.name": title}
    tensors, files = checkpoint.read_tensors(checkpoint.weight_files(folder)), checkpoint.checkpoint_files(folder)
    if isinstance(family, CodecFamily):
        metadata = general | family.import_metadata(config)
        return _from_codec(checkpoint.Unwritten.of(folder, metadata, tensors), files, metadata)
    metadata, tensors = import_language_model(folder, family, config, general, tensors)

    def position(name: str) -> tuple[int, str]:
        layer = layer_number(name)
        return -1 if layer is None else layer, name

    return Source(files, metadata, {name: tensors[name] for name in sorted(tensors, key=position)}, {})
