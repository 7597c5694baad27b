"""Stages for a codec that works on overlapping chunks, each brought to one loudness."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.base.errors import Error
from ferrule.layers.chain import Chunks
from ferrule.runtime.codecs.passes import NO_SIGNAL, Passes, Piece, Signal, joined
from ferrule.runtime.codecs.stages import Progress, run_grouped


@dataclass(frozen=True)
class ChunkEncoding:
    passes: Passes
    link: Chunks

    def advance(self, signals: Sequence[Progress]) -> list[Signal]:
        chunks = [self._take(each) for each in signals]
        results = run_grouped(self.passes, [[Piece(audio / scale) for audio, scale in own] for own in chunks])
        return [
            joined([self._with_scale(latents, scale) for latents, (_, scale) in zip(*own, strict=True)])
            for own in zip(results, chunks, strict=True)
        ]

    def _take(self, signal: Progress) -> list[tuple[Signal, np.float32]]:
        audio, chunks = signal.waiting.reshape(-1, self.link.channels), []
        while len(audio) >= (1 if signal.ended else self.link.length):
            chunk, audio = audio[: self.link.length], audio[self.link.stride :]
            chunks.append((chunk.ravel(), np.sqrt(np.square(chunk.mean(axis=1)).mean()) + np.float32(1e-8)))
        signal.waiting = audio.ravel().copy()
        return chunks

    def _with_scale(self, latents: Signal, scale: np.float32) -> Signal:
        return np.pad(latents.reshape(-1, self.passes.result_size), ((0, 0), (0, 1)), constant_values=scale).ravel()


@dataclass(frozen=True)
class ChunkDecoding:
    """Chunks fade into each other, with weights that rise to the middle of each and fall again."""

    passes: Passes
    link: Chunks

    def advance(self, signals: Sequence[Progress]) -> list[Signal]:
        chunks = [self._take(each) for each in signals]
        results = run_grouped(self.passes, [[Piece(frames[:, :-1].ravel()) for frames in own] for own in chunks])
        return [
            joined(
                [self._fade(signal, audio * frames[0, -1]) for audio, frames in zip(decoded, own, strict=True)]
                + [self._give(signal, self.link.length) if signal.ended else NO_SIGNAL]
            )
            for signal, decoded, own in zip(signals, results, chunks, strict=True)
        ]

    def _take(self, signal: Progress) -> list[Signal]:
        """How many frames each chunk has follows from how many there are in all."""
        link, frames = self.link, signal.waiting.reshape(-1, self.passes.row_size + 1)
        length = bisect.bisect_left(range(len(frames) * link.hop), len(frames), key=lambda n: sum(link.frames(n)))
        counts = link.frames(length)
        if not signal.ended:  # only chunks that are whole, whatever comes next
            counts = counts[: max((length - link.length) // link.stride + 1, 0)]
        elif sum(counts) != len(frames):
            raise Error("No clip has so many frames in this codec. Decode all that `encode` gave, or whole chunks.")
        *chunks, rest = np.split(frames, np.cumsum(counts, dtype=int))
        signal.waiting = rest.ravel().copy()
        return chunks

    def _fade(self, signal: Progress, audio: Signal) -> Signal:
        """`overlap` is [sample, each channel's sum then that of the weights]."""
        samples = audio.reshape(-1, self.link.channels)
        signal.done = signal.done or len(samples)  # the first chunk sets the shape of the fade
        weights = 0.5 - np.abs(np.linspace(0, 1, signal.done + 2, dtype=np.float32)[1 : len(samples) + 1, None] - 0.5)
        sums = np.concatenate([samples * weights, weights], axis=1).ravel()
        shorter, longer = sorted((sums, signal.overlap), key=len)
        longer[: len(shorter)] += shorter
        signal.overlap = longer
        return self._give(signal, self.link.stride)

    def _give(self, signal: Progress, samples: int) -> Signal:
        given, rest = np.split(signal.overlap.reshape(-1, self.link.channels + 1), [samples])
        signal.overlap = rest.ravel().copy()
        return (given[:, :-1] / given[:, -1:]).ravel()
