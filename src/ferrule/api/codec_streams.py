"""Streaming encoders and decoders. A whole clip is a stream of one piece, so both give the same bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.audio.codes import Codes
from ferrule.audio.samples import Intake
from ferrule.base.errors import Error, whole_number
from ferrule.models.codec import WHOLE_CLIP_SECONDS
from ferrule.runtime.codecs.loaded import LoadedCodec
from ferrule.runtime.codecs.passes import NO_SIGNAL, joined
from ferrule.runtime.codecs.streams import Pipeline

Array = NDArray[Any]
Floats = NDArray[np.float32]
Audio = NDArray[np.floating[Any] | np.int16]

_BLOCK_SECONDS = 20  # go through the whole pipeline at a time, so what lies between its stages stays small
_NOTHING = np.zeros((0, 1), np.float32)


class _Flow:
    """A clip on its way through one direction of a codec."""

    _axis = 0  # of time, in its results

    def __init__(self, codec: LoadedCodec, pipeline: Pipeline, rate: float) -> None:
        self._codec, self._model, self._pipeline, self._stream = codec, codec.model, pipeline, pipeline.open()
        self._block = max(int(_BLOCK_SECONDS * rate), 1)

    def _accept(self, piece: Any) -> Array:
        """Refuse a bad piece before any of it is used. Time is the first axis of what is returned."""
        raise NotImplementedError

    def _enter(self, block: Array) -> Floats:
        raise NotImplementedError

    def _leave(self, signal: Floats) -> Array:
        raise NotImplementedError

    def _push(self, piece: Any, *, last: bool) -> Array:
        return _joined(self, [result for _, result in _advance([self], [piece], last)])


def _advance(flows: Sequence[_Flow], pieces: Sequence[Any], last: bool) -> Iterator[tuple[int, Array]]:
    """Each flow's number, with the result of each of its blocks. The pieces are checked at once."""
    flows[0]._codec.check_open()
    if any(flow._stream.ended for flow in flows):
        raise Error("This stream has been flushed, which ends its clip. Make a new one.")
    return _blocks(flows, [flow._accept(piece) for flow, piece in zip(flows, pieces, strict=True)], last)


def _blocks(flows: Sequence[_Flow], given: list[Array], last: bool) -> Iterator[tuple[int, Array]]:
    size = flows[0]._block
    for start in range(0, max(*map(len, given), 1), size):
        flows[0]._codec.check_open()  # it may have been closed since the last block
        active = {index: flows[index] for index, piece in enumerate(given) if start < max(len(piece), 1)}
        for index, flow in active.items():
            flow._stream.ended = last and start + size >= len(given[index])
        signals = [flow._enter(given[index][start : start + size]) for index, flow in active.items()]
        results = flows[0]._pipeline.advance([flow._stream for flow in active.values()], signals)
        for (index, flow), result in zip(active.items(), results, strict=True):
            if not np.isfinite(result).all():
                raise Error(
                    "The codec gave numbers that are not finite: its file is damaged, or the input is far too large."
                )
            yield index, flow._leave(result)


def _joined(flow: _Flow, results: list[Array]) -> Array:
    return results[0] if len(results) == 1 else np.concatenate(results, axis=flow._axis)


def finish_together(flows: Sequence[_Flow], clips: Sequence[Any]) -> list[Array]:
    results: list[list[Array]] = [[] for _ in flows]
    for index, result in _advance(flows, clips, last=True):
        results[index].append(result)
    return list(map(_joined, flows, results))


class Encoder(_Flow):
    """Takes audio in pieces of any size. Joined, the results are those of the whole clip."""

    def __init__(self, codec: LoadedCodec, rate: int, codebooks: int | None, latents: bool) -> None:
        codec.check_open()
        model = codec.model
        self._intake = Intake(rate, model.sample_rate, model.channels, model.padded_to)
        super().__init__(codec, codec.encoding, rate)
        if latents and codebooks is not None:
            raise Error("Latents are what the codebooks approximate, so they take no number of codebooks.")
        self._codebooks, self._axis = None if latents else codec.codebooks, 0 if latents else 1
        self._signature = NO_SIGNAL if latents else codec.signature  # now, so that labelling needs no open file
        most = model.codebook_count
        self._count = most if codebooks is None else whole_number("codebooks", codebooks, 1, most)
        self._held, self._scales = NO_SIGNAL, list[Floats]()

    def push(self, audio: Audio) -> Array:
        """The frames that this piece completes: int32 [codebooks, frames], or latents [frames, width]."""
        return self._push(audio, last=False)

    def flush(self) -> Array:
        """End the clip, and give its last frames."""
        return self._push(_NOTHING, last=True)

    def labelled(self, array: NDArray[np.int32]) -> Codes:
        """All the codes of a flushed clip, with its length and any scales."""
        intake, model = self._intake, self._model
        if (
            not self._stream.ended
            or not self._codebooks
            or np.shape(array) != (self._count, sum(model.frames(intake.length)))
        ):
            raise Error("Only all the codes of a flushed encoder can be labelled.")
        scales = joined(self._scales)[np.cumsum([0, *model.frames(intake.length)])[:-1]] if model.chunks else NO_SIGNAL
        own = self._codec.architecture, self._signature, model.sample_rate, model.channels, intake.length
        return Codes(array, scales, *own, intake.rate, intake.channels, intake.given)

    def _accept(self, piece: Any) -> Array:
        return self._intake.accept(piece)

    def _enter(self, block: Array) -> Floats:
        return self._intake.convert(block, last=self._stream.ended).ravel()

    def _leave(self, signal: Floats) -> Array:
        latents = joined([self._held, signal]).reshape(-1, self._model.latent_width)
        if not self._codebooks:
            return latents
        latents, held = np.split(latents, [len(latents) - len(latents) % self._model.coarsest_stride])
        self._held = held.ravel().copy()
        if self._model.chunks:
            self._scales.append(latents[:, -1].copy())
            latents = latents[:, :-1]
        return self._codebooks.codes(latents, self._count) if len(latents) else np.zeros((self._count, 0), np.int32)


class Decoder(_Flow):
    """Takes frames in pieces of any size. Joined, the results are those of the whole clip."""

    def __init__(self, codec: LoadedCodec, latents: bool) -> None:
        codec.check_open()
        super().__init__(codec, codec.decoding, codec.model.sample_rate / codec.model.hop)
        self._codebooks = None if latents else codec.codebooks
        self._frames, self._scales = 0, NO_SIGNAL  # so far; and those of the frames yet to enter
        self._left: int | None = None  # samples, where Codes have told
        self._latest: dict[int, Array] = {}  # the last code of each row that has a stride

    def push(self, frames: Array) -> Floats:
        """Codes [codebooks, frames], or latents [frames, width], to the audio that they complete."""
        if isinstance(frames, Codes):
            raise Error("A stream takes arrays. Push codes.array, or pass the Codes to `decode` or `finish`.")
        return self._push(frames, last=False)

    def flush(self) -> Floats:
        """End the clip, and give whatever audio was held back."""
        return self._push(_NOTHING, last=True)

    def finish(self, frames: Codes | Array) -> Iterator[Floats]:
        """Decode a whole clip, or the rest of one, a block at a time."""
        return (audio for _, audio in _advance([self], [frames], last=True))

    def _accept(self, piece: Any) -> Array:
        frames = piece if piece is _NOTHING else self._codes(piece).T if self._codebooks else self._latents(piece)
        seconds = (self._frames + len(frames)) * self._model.hop / self._model.sample_rate
        if self._model.sees_whole_clip and seconds > WHOLE_CLIP_SECONDS:
            raise Error(
                f"{self._codec.architecture} decodes a clip all at once, and the limit is {WHOLE_CLIP_SECONDS} s. "
                f"This one has {seconds:,.1f} s: cut it, best at pauses."
            )
        self._frames += len(frames)
        return frames

    def _latents(self, latents: Any) -> Array:
        width = self._model.latent_width
        if not isinstance(latents, np.ndarray) or latents.dtype.kind != "f" or latents.shape[1:] != (width,):
            raise Error(f"Latents must be a NumPy array of floats, [frames, {width}], not {_described(latents)}.")
        if not (np.isfinite(latents.min(initial=0)) and np.isfinite(latents.max(initial=0))):
            raise Error("The latents include NaN or infinity.")
        return latents

    def _codes(self, codes: Any) -> Array:
        model, array = self._model, codes.array if isinstance(codes, Codes) else codes
        if isinstance(codes, Codes):
            codes.check_made_by(self._codec.architecture, model.sample_rate, self._codec.signature)
        elif model.chunks:
            raise Error("This codec needs each chunk's scale, which a bare array lacks. Use Codes, or a .npz file.")
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or array.ndim != 2:
            raise Error(f"Codes must be a NumPy array of integers, [codebooks, frames], not {_described(array)}.")
        if not 1 <= len(array) <= model.codebook_count:
            raise Error(
                f"Codes are [codebooks, frames], with 1 to {model.codebook_count} codebooks, not {array.shape}."
            )
        for extreme in (array.min(initial=0), array.max(initial=0)):
            whole_number("A code", int(extreme), 0, model.codebook_size - 1)
        latest = self._check_strides(array)
        if isinstance(codes, Codes):
            counts = model.frames(min(codes.length, (array.shape[1] + 1) * model.hop))
            if (
                sum(counts) != array.shape[1]
                or len(codes.scales) != (len(counts) if model.chunks else 0)
                or self._frames
            ):
                raise Error(
                    f"These codes' frames and scales are not those of one whole clip of {codes.length} samples."
                )
            self._left, self._scales = codes.length, codes.scales.repeat(counts) if model.chunks else NO_SIGNAL
        self._latest = latest
        return array

    def _check_strides(self, array: Array) -> dict[int, Array]:
        """Gives what `_latest` is after these frames, since a piece may end within a stride."""
        latest = dict(self._latest)
        books = [book for quantizer in self._model.quantizers for book in quantizer.codebooks]
        for index, (book, row) in enumerate(zip(books, array, strict=False)):
            if book.stride > 1 and len(row):
                changes = self._frames + np.flatnonzero(np.diff(row, prepend=latest.get(index, row[:1])))
                if len(wrong := changes[changes % book.stride > 0]):
                    raise Error(
                        f"Each code in row {index} lasts {book.stride} frames, but the row changes at frame "
                        f"{wrong[0]}. Fill it with numpy.repeat(level, {book.stride}), and cut clips only at "
                        f"multiples of {self._model.coarsest_stride} frames."
                    )
                latest[index] = row[-1:].copy()
        return latest

    def _enter(self, block: Array) -> Floats:
        if not self._codebooks or not len(block):
            given = block.astype(np.float32)
            return (self._codec.codebooks.unrounded(given) if self._model.has_two_spaces else given).ravel()
        latents = self._codebooks.latents(block.T)
        if self._model.chunks:
            scales, self._scales = np.split(self._scales, [len(block)])
            latents = np.column_stack([latents, scales])
        return latents.ravel()

    def _leave(self, signal: Floats) -> Array:
        audio = (signal.reshape(-1, self._model.channels) if self._model.channels > 1 else signal)[: self._left]
        self._left = self._left and self._left - len(audio)
        return audio


def _described(value: object) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
