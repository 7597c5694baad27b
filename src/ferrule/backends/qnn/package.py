"""A precompiled package: a model's GGUF file, with QNN's context binaries as further tensors.

A binary is named by the digest of the graph that it computes, weights included, so it cannot serve another.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ferrule import gguf
from ferrule.backends.qnn.chips import CHIPS, Chip
from ferrule.backends.qnn.shapes import LONGEST_CONTEXT
from ferrule.backends.qnn.tensor_types import Array, checksum
from ferrule.base.errors import Error

PREFIX = "qnn."  # of its keys and of its tensors
VERSION_KEY, _VERSION = "qnn.package_version", 1
_CHIP, _CONTEXT, _PROVIDER, _CHECKSUMS = "qnn.soc", "qnn.context_length", "qnn.provider_version", "qnn.sha256"


@dataclass(frozen=True, eq=False)
class Package:
    chip: Chip
    context: int
    provider: str  # the version of onnxruntime-qnn that compiled it
    binaries: Mapping[str, Array]

    def binary(self, digest: str) -> bytes | None:
        return self.binaries[digest].tobytes() if digest in self.binaries else None

    def write(self, path: Path, model: gguf.File) -> None:
        own = {VERSION_KEY: _VERSION, _CHIP: self.chip.name, _CONTEXT: self.context, _PROVIDER: self.provider}
        metadata = {**model.typed_metadata, **own, _CHECKSUMS: _checksums(self.binaries)}
        weights = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(PREFIX)}
        binaries = {PREFIX + digest: binary.view(np.int8) for digest, binary in self.binaries.items()}
        gguf.write(path, metadata, {**weights, **binaries}, inputs=model.paths)

    @staticmethod
    def read(file: gguf.File) -> Package:
        if (version := file.value(VERSION_KEY, int)) != _VERSION:
            raise Error(
                f"{file.path} is a package of version {version}, and this Ferrule reads version {_VERSION}. "
                "Export it again with this Ferrule, or use --device cpu."
            )
        chip, context = CHIPS.get(file.value(_CHIP, str)), file.value(_CONTEXT, int)
        binaries = {name.removeprefix(PREFIX): x.raw() for name, x in file.tensors.items() if name.startswith(PREFIX)}
        intact = np.array_equal(_checksums(binaries), file.metadata.get(_CHECKSUMS, ()))
        if not (chip and 0 < context <= LONGEST_CONTEXT and intact):
            raise Error(f"The package {file.path} is damaged. Copy it or export it again.")
        return Package(chip, context, file.value(_PROVIDER, str), binaries)


def _checksums(binaries: Mapping[str, Array]) -> list[str]:
    return [f"{digest} {checksum(binaries[digest])}" for digest in sorted(binaries)]
