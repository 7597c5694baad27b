"""/v1/codecs/encode and /v1/codecs/decode, for a whole clip."""

import base64
import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Response
from numpy.typing import NDArray
from pydantic import Field

from ferrule.api.codec import Codec
from ferrule.audio.codes import Codes
from ferrule.audio.sound_files import read_sound, write_sound
from ferrule.base.errors import Error
from ferrule.server.service import Served, Service
from ferrule.server.settings import MOST_AUDIO_SAMPLES
from ferrule.server.shapes import Duration, Many, Shape
from ferrule.server.transport import Json, new_router

router = new_router()
Array = NDArray[Any]
_Count = Annotated[int, Field(ge=0, lt=1 << 31)]
_MEDIA = {"wav": "audio/wav", "flac": "audio/flac", "ogg": "audio/ogg", "mp3": "audio/mpeg"}


class Coding(Shape):
    model: str = ""
    keep_alive: Duration | None = None


class Encode(Coding):
    audio: str = Field(description="A sound file, in base64")
    codebooks: int | None = None
    latents: bool = False


class _Clip(Shape):
    """The fields of `Codes` beside its array."""

    scales: Many[float]
    codec: str
    signature: Many[float]
    sample_rate: _Count
    channels: _Count
    length: _Count
    source_rate: _Count
    source_channels: _Count
    source_length: _Count


class Decode(Coding):
    codes: Many[Many[_Count]] | None = None
    latents: Many[Many[float]] | None = None
    clip: _Clip | None = None
    format: Literal["wav", "flac", "ogg", "mp3", "f32"] = "wav"

    def frames(self, codec: Codec) -> Codes | Array:
        if (self.codes is None) == (self.latents is None) or (self.clip and self.codes is None):
            raise Error("Give either `codes`, with the `clip` that came with them if any, or `latents`.")
        if len({len(row) for row in self.codes or self.latents or []}) != 1:
            raise Error("There must be at least one row, and all rows must be equally long.")
        array = np.array(self.codes, np.int32) if self.codes else np.array(self.latents, np.float32)
        check_size(codec, array.shape[self.codes is not None])
        if not self.clip:
            return array
        told = {key: np.array(v, np.float32) if isinstance(v, list) else v for key, v in self.clip}
        return Codes(array, **told)  # type: ignore[arg-type]


@router.post("/codecs/encode")
async def encode(body: Encode, service: Served) -> Response:
    def steps(codec: Codec) -> Iterator[Response | None]:
        try:
            audio = base64.b64decode("".join(body.audio.split()), validate=True)
        except ValueError:
            raise Error("`audio` must be a sound file in base64.") from None
        with _scratch("audio") as path:
            path.write_bytes(audio)
            with read_sound(path, MOST_AUDIO_SAMPLES) as sound:
                check_size(codec, sound.length * codec.sample_rate // sound.rate // codec.hop)
                encoder, parts = codec.encoder(body.codebooks, sample_rate=sound.rate, latents=body.latents), []
                for block in sound.blocks():
                    parts.append(encoder.push(block))
                    yield None
        array, head = np.concatenate([*parts, encoder.flush()], axis=int(not body.latents)), {"model": body.model}
        if body.latents:
            yield Json(head | {"latents": array.tolist()})
        else:
            codes = encoder.labelled(array)
            clip = {field.name: np.asarray(getattr(codes, field.name)).tolist() for field in fields(Codes)[1:]}
            yield Json(head | {"codes": array.tolist(), "clip": clip})

    return await _stepwise(service, body, steps)


@router.post("/codecs/decode")
async def decode(body: Decode, service: Served) -> Response:
    def steps(codec: Codec) -> Iterator[Response | None]:
        blocks = []
        for block in codec.decoder(latents=body.codes is None).finish(body.frames(codec)):
            blocks.append(block)
            yield None
        audio, headers = np.concatenate(blocks), {"X-Sample-Rate": str(codec.sample_rate)}
        if body.format == "f32":
            yield Response(audio.astype("<f4").tobytes(), 200, headers, "application/octet-stream")
            return
        with _scratch(f"audio.{body.format}") as path:
            with write_sound(path, codec.sample_rate, codec.channels, len(audio)) as write:
                write(audio)
            content = path.read_bytes()
        yield Response(content, 200, headers, _MEDIA[body.format])

    return await _stepwise(service, body, steps)


async def _stepwise(service: Service, body: Coding, steps: Callable[[Codec], Iterator[Response | None]]) -> Response:
    """Between two blocks of audio, the request can be cancelled and others get their turn."""
    async with service.use(await service.find(body.model), Codec, body.keep_alive) as resident:
        work: Any = steps(resident.loaded)
        with contextlib.closing(work):
            while not (response := await resident.run(next, work)):
                pass
    return response


@contextlib.contextmanager
def _scratch(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield (path := Path(folder, name))
        except Error as error:
            raise Error(str(error).replace(str(path), "The audio")) from None


def check_size(codec: Codec, frames: int) -> None:
    if frames * codec.hop * codec.channels > MOST_AUDIO_SAMPLES:
        raise Error(f"That is more than {MOST_AUDIO_SAMPLES:,} samples of audio, which is the limit. Send it in parts.")
