"""The same paths as WebSockets. What fails before one is accepted is an HTTP error, and after that a last message."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import WebSocket, WebSocketDisconnect
from pydantic import Field

from ferrule.api.codec import Codec
from ferrule.audio.samples import MOST_CHANNELS
from ferrule.base.errors import Error
from ferrule.server.codecs.clips import Array, Coding, check_size
from ferrule.server.errors import as_refusal, error_body
from ferrule.server.residents import Resident
from ferrule.server.service import Served
from ferrule.server.settings import SILENT_SECONDS
from ferrule.server.shapes import Object, checked
from ferrule.server.transport import new_router

router = new_router()


class _Stream(Coding):
    format: Literal["f32", "s16"] = "f32"
    codebooks: Annotated[int, Field(ge=1)] | None = None
    latents: bool = False

    def frame_type(self, codec: Codec) -> np.dtype[Any]:
        if self.latents:
            return np.dtype(("<f4", (codec.latent_width,)))
        if not (count := self.codebooks or codec.codebooks) <= codec.codebooks > 0:
            raise Error(f"This codec has {codec.codebooks} codebooks. Ask for no more, or for latents.")
        return np.dtype(("<i4", (count,)))


class _EncodingStream(_Stream):
    sample_rate: int | None = None
    channels: Annotated[int, Field(ge=1, le=MOST_CHANNELS)] = 1


@router.websocket("/codecs/encode")
async def encode_stream(socket: WebSocket, service: Served) -> None:
    query = checked(_EncodingStream, dict(socket.query_params))
    async with service.use(await service.find(query.model), Codec, query.keep_alive) as resident:
        codec, rate = resident.loaded, query.sample_rate or resident.loaded.sample_rate
        encoder = await resident.run(lambda: codec.encoder(query.codebooks, sample_rate=rate, latents=query.latents))
        kind = np.dtype(("<f4" if query.format == "f32" else "<i2", (query.channels,)))

        def step(data: bytes | None) -> bytes:
            audio = _rows(data or b"", kind)
            check_size(codec, len(audio) * codec.sample_rate // rate // codec.hop)
            frames = encoder.flush() if data is None else encoder.push(audio)
            return (frames if query.latents else frames.T).tobytes()

        await _relay(socket, query, resident, step)


@router.websocket("/codecs/decode")
async def decode_stream(socket: WebSocket, service: Served) -> None:
    query = checked(_Stream, dict(socket.query_params))
    async with service.use(await service.find(query.model), Codec, query.keep_alive) as resident:
        codec = resident.loaded
        decoder = await resident.run(lambda: codec.decoder(latents=query.latents))

        def step(data: bytes | None) -> bytes:
            check_size(codec, len(frames := _rows(data or b"", query.frame_type(codec))))
            audio = decoder.flush() if data is None else decoder.push(frames if query.latents else frames.T)
            if query.format == "f32":
                return audio.astype("<f4").tobytes()
            return np.clip(np.rint(audio * 32768), -32768, 32767).astype("<i2").tobytes()

        await _relay(socket, query, resident, step)


def _rows(data: bytes, kind: np.dtype[Any]) -> Array:
    if len(data) % kind.itemsize:
        raise Error(f"A message must be a multiple of {kind.itemsize} bytes, and this one has {len(data):,}.")
    return np.frombuffer(data, kind)


async def _relay(
    socket: WebSocket, query: _Stream, resident: Resident[Codec], step: Callable[[bytes | None], bytes]
) -> None:
    """Each binary message gets one in return, which may be empty. The text "flush" gets the last."""
    codec = resident.loaded
    if codec.has_scales and not query.latents:
        raise Error("This codec's codes have scales, which a stream does not carry. Post whole clips, or use latents.")
    about: Object = {"sample_rate": codec.sample_rate, "channels": codec.channels, "hop": codec.hop}
    about["width"] = query.frame_type(codec).shape[0]
    with contextlib.suppress(WebSocketDisconnect):
        await socket.accept()
        await socket.send_json(about)
        try:
            while True:
                data = await _next_message(socket)
                await socket.send_bytes(await resident.run(step, data))
                if data is None:
                    return await socket.close()
        except Error as error:
            await socket.send_json(error_body(socket, as_refusal(error)))
            await socket.close(1008)
    return None


async def _next_message(socket: WebSocket) -> bytes | None:
    try:
        message = await asyncio.wait_for(socket.receive(), SILENT_SECONDS)
    except TimeoutError:
        raise Error(f"Nothing came for {SILENT_SECONDS} s. An empty binary message keeps a stream open.") from None
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    if message.get("bytes") is None and message.get("text", "").strip() != "flush":
        raise Error('Send binary messages, and the text "flush" to end the stream.')
    return message.get("bytes")
