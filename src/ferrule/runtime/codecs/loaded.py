"""A codec's file, and its parts compiled. Each is prepared only when it is first used."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule import gguf
from ferrule.backends.protocol import Backend
from ferrule.base.errors import Error
from ferrule.formats.decode import dequantize
from ferrule.models.registry import codec_model
from ferrule.runtime.codecs.quantizing import Codebooks
from ferrule.runtime.codecs.streams import Pipeline

_SIGNATURE_NUMBERS = 64


class LoadedCodec:
    def __init__(self, path: Path, backends: Sequence[Backend], lossy: bool) -> None:
        self._file, self._backends, self._closed = gguf.open(path), backends, False
        self.model, weights = codec_model(self._file, round_activations=lossy)
        self.architecture = self._file.value("general.architecture", str)
        if lossy and not any(matrix.type.quantized for matrix in weights.matrices.values()):
            raise Error(f"The lossy mode needs quantized weights, and {path} has none. Name a Q8_0 file, or add :Q8_0.")

    def close(self) -> None:
        self._closed = True
        for part in ("encoding", "decoding", "codebooks"):
            vars(self).pop(part, None)
        self._file.close()

    def check_open(self) -> None:
        if self._closed:
            raise Error("This codec has been closed.")

    @cached_property
    def encoding(self) -> Pipeline:
        if not self.model.encoder:
            raise Error(f"Ferrule only decodes {self.architecture}. Make the codes with the model's own encoder.")
        return Pipeline(self.model.encoder, self._backends)

    @cached_property
    def decoding(self) -> Pipeline:
        return Pipeline(self.model.decoder, self._backends)

    @cached_property
    def codebooks(self) -> Codebooks:
        if not self.model.quantizers:
            raise Error(
                f"{self.architecture} has no codebooks. Use its latents: --latents, or encode_latents in Python."
            )
        return Codebooks(self.model.quantizers, self._backends)

    @cached_property
    def signature(self) -> NDArray[np.float32]:
        """The start of the first codebook, which tells codecs of one architecture apart, whatever their file type."""
        entries = self.model.quantizers[0].codebooks[0].entries
        return dequantize(entries.raw()[:_SIGNATURE_NUMBERS], entries.type).ravel()[:_SIGNATURE_NUMBERS].copy()
