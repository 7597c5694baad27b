"""A neural audio codec."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ferrule.api.codec_streams import Audio, Decoder, Encoder, Floats, finish_together
from ferrule.audio.codes import Codes
from ferrule.base.errors import Error
from ferrule.runtime.codecs.loaded import LoadedCodec
from ferrule.runtime.devices import open_devices, require_use
from ferrule.store.resolve import Named, resolve

_CLIPS_AT_ONCE = 16  # each holds its own state


class Codec:
    """A loaded codec. Any number of threads may call it; a streaming encoder or decoder is for one at a time.

    Audio is floats or int16, as [samples] or [samples, channels], at any rate. It is mixed and resampled to fit.
    With `lossy`, a quantized file's activations are rounded too, which is faster and changes more codes.
    """

    def __init__(self, model: Named, device: str = "auto", threads: int | None = None, *, lossy: bool = False) -> None:
        backends = open_devices(device, threads)
        self.path = resolve(model)
        self._loaded = loaded = LoadedCodec(self.path, backends, lossy)
        if len(backends) > 1:
            from ferrule.runtime.codecs.planning import codec_plans

            require_use(device, [plan.placement() for plan in codec_plans(loaded.model, backends).values()])
        self.architecture, self.sample_rate, self.channels = (
            loaded.architecture,
            loaded.model.sample_rate,
            loaded.model.channels,
        )
        self.hop, self.latent_width = loaded.model.hop, loaded.model.latent_width
        self.codebooks, self.codebook_size = loaded.model.codebook_count, loaded.model.codebook_size
        self.has_scales = loaded.model.chunks is not None

    def close(self) -> None:
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def encode(self, audio: Audio, sample_rate: int, codebooks: int | None = None) -> Codes:
        """With the first `codebooks` of the codec's, by default all."""
        return self.encode_many([audio], sample_rate, codebooks)[0]

    def encode_many(self, clips: Sequence[Audio], sample_rate: int, codebooks: int | None = None) -> list[Codes]:
        """Clips of any lengths, batched. Each result is as it would be alone."""
        results: list[Codes] = []
        for some in _batches(clips):
            encoders = [self.encoder(codebooks, sample_rate=sample_rate) for _ in some]
            results += map(Encoder.labelled, encoders, finish_together(encoders, some))
        return results

    def encode_latents(self, audio: Audio, sample_rate: int) -> Floats:
        """float32 [frames, width]: what the codebooks approximate."""
        return finish_together([self.encoder(sample_rate=sample_rate, latents=True)], [audio])[0]

    def decode(self, codes: Codes | NDArray[np.integer[Any]]) -> Floats:
        """Audio at `sample_rate`. Codes give the length that was encoded; a bare array gives whole frames."""
        return self.decode_many([codes])[0]

    def decode_many(self, clips: Sequence[Codes | NDArray[np.integer[Any]]]) -> list[Floats]:
        return [audio for some in _batches(clips) for audio in finish_together([self.decoder() for _ in some], some)]

    def decode_latents(self, latents: Floats) -> Floats:
        return finish_together([self.decoder(latents=True)], [latents])[0]

    def encoder(
        self, codebooks: int | None = None, *, sample_rate: int | None = None, latents: bool = False
    ) -> Encoder:
        """A stream of audio at `sample_rate`, by default the codec's. With `latents`, it gives those and no codes."""
        return Encoder(self._loaded, self.sample_rate if sample_rate is None else sample_rate, codebooks, latents)

    def decoder(self, *, latents: bool = False) -> Decoder:
        return Decoder(self._loaded, latents)


def _batches(clips: Sequence[Any]) -> Iterator[Sequence[Any]]:
    if not isinstance(clips, list | tuple):
        raise Error(f"A batch must be a list of clips, not {type(clips).__name__}.")
    return (clips[start : start + _CLIPS_AT_ONCE] for start in range(0, len(clips), _CLIPS_AT_ONCE))
