"""Audio as callers hold it, to the float signal that a codec takes."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error, whole_number

MOST_CHANNELS = 64
_LOUDEST = 100  # beyond this, floats are surely on another scale, such as that of int16

_log = logging.getLogger(__name__)


class Intake:
    """Mixes and resamples one recording, a piece at a time, and fills it up to a multiple of `padded_to` samples."""

    def __init__(self, rate: int, codec_rate: int, codec_channels: int, padded_to: int) -> None:
        self.rate = whole_number("The sample rate, in Hz,", rate, 1000, 768_000)
        self.channels = 0  # until the first piece
        self.given = self._made = 0  # samples in and out
        self._codec_rate, self._codec_channels, self._padded_to = codec_rate, codec_channels, padded_to
        self._resampler = None
        if self.rate != codec_rate:
            import soxr

            self._resampler = soxr.ResampleStream(self.rate, codec_rate, codec_channels)

    @property
    def length(self) -> int:
        """At the codec's rate: it lasts at least as long as what was given, and less than a sample longer."""
        return -(-self.given * self._codec_rate // self.rate)

    def accept(self, audio: object) -> NDArray[Any]:
        """Check a piece, and give it as [samples, channels]."""
        if not isinstance(audio, np.ndarray) or not (audio.dtype == np.int16 or audio.dtype.kind == "f"):
            found = audio.dtype if isinstance(audio, np.ndarray) else type(audio).__name__
            raise Error(f"Audio must be a NumPy array of floats or of int16, not {found}.")
        samples = audio[:, None] if audio.ndim == 1 else audio
        if samples.ndim != 2 or not 1 <= samples.shape[1] <= MOST_CHANNELS:
            raise Error(
                f"Audio must be [samples] or [samples, channels], with at most {MOST_CHANNELS} channels, "
                f"not {audio.shape}. If the channels come first, pass audio.T."
            )
        if not self.channels and 0 < len(samples) < samples.shape[1] > 2:  # one sample of stereo is plain enough
            raise Error(
                f"Audio of shape {audio.shape} has more channels than samples. If the channels come first, "
                f"pass audio.T. If not, begin with at least {samples.shape[1]} samples."
            )
        peak = np.maximum(samples.max(initial=0), -samples.min(initial=0)) if audio.dtype.kind == "f" else 0
        if not peak <= _LOUDEST:
            raise Error(f"Float audio must be finite, with its full scale at 1, and this reaches {peak:.6g}.")
        if len(samples) and not self.channels:
            self.channels = samples.shape[1]
            self._tell()
        if len(samples) and self.channels != samples.shape[1]:
            raise Error(f"This piece has {samples.shape[1]} channels, and those before it had {self.channels}.")
        return samples

    def convert(self, samples: NDArray[Any], *, last: bool) -> NDArray[np.float32]:
        """An accepted piece, as [samples, the codec's channels]."""
        signal = samples / np.float32(32768) if samples.dtype == np.int16 else samples.astype(np.float32)
        if signal.shape[1] != self._codec_channels:
            mixed = sum(signal.T[1:], signal.T[0]) / np.float32(signal.shape[1])
            signal = mixed[:, None].repeat(self._codec_channels, axis=1)
        self.given += len(samples)
        if self._resampler:
            signal = self._resampler.resample_chunk(np.ascontiguousarray(signal), last=last)[: self.length - self._made]
        self._made += len(signal)
        return (
            np.pad(signal, ((0, self.length - self._made + -self.length % self._padded_to), (0, 0))) if last else signal
        )

    def _tell(self) -> None:
        if self.channels > self._codec_channels:
            _log.warning("The audio's %d channels are mixed down to one.", self.channels)
        if self.channels != self._codec_channels > 1:
            _log.warning("The codec's %d channels get the same signal.", self._codec_channels)
        if self._resampler:
            _log.warning("The audio is resampled from %d Hz to the codec's %d Hz.", self.rate, self._codec_rate)
