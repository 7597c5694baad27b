"""`ferrule encode` and `ferrule decode`. Both work a block at a time, so a recording may be of any length."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.base.errors import Error
from ferrule.cli.arguments import Device, Threads

CodecName = Annotated[
    str, typer.Argument(metavar="CODEC", help="A .gguf file, a checkpoint folder, or owner/repo[:TYPE].")
]
Lossy = Annotated[bool, typer.Option("--lossy", help="Round a quantized file's activations too: faster, less exact.")]


def encode(
    model: CodecName,
    source: Annotated[Path, typer.Argument(metavar="IN", help="Audio: WAV, FLAC, MP3, Ogg and others, at any rate.")],
    output: Annotated[Path, typer.Argument(metavar="OUT", help=".npz, or .npy for the bare array.")],
    codebooks: Annotated[int | None, typer.Option(help="Use only the first so many. By default, all.")] = None,
    latents: Annotated[bool, typer.Option("--latents", help="Write the latents, in place of codes.")] = False,
    lossy: Lossy = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Turn audio into a codec's codes."""
    import numpy as np

    from ferrule.api.codec import Codec
    from ferrule.audio.codes import check_name, save_latents
    from ferrule.audio.sound_files import read_sound
    from ferrule.base.progress import progress_bar
    from ferrule.gguf.writer import check_destination

    check_name(output, latents=latents)
    check_destination(output, [source])
    with read_sound(source) as sound, Codec(model, device, threads, lossy=lossy) as codec:
        check_destination(output, [codec.path])
        encoder = codec.encoder(codebooks, sample_rate=sound.rate, latents=latents)
        check_name(output, latents=latents, scales=codec.has_scales)
        duration = f"{sound.length / sound.rate:,.2f} s"

        def frames() -> Iterator[Any]:
            with progress_bar("Encoding, in seconds", -(-sound.length // sound.rate), "items") as advance:
                for block in sound.blocks():
                    yield encoder.push(block)
                    advance(-(-len(block) // sound.rate))
            yield encoder.flush()

        if latents:
            count = save_latents(output, frames(), codec.latent_width)
            print(f"{output}: {duration} in {count:,} frames of {codec.latent_width} latents")
            return
        codes = encoder.labelled(np.concatenate(list(frames()), axis=1))
    codes.save(output)
    print(f"{output}: {duration} in {codes.array.shape[1]:,} frames of {len(codes.array)} codes")


def decode(
    model: CodecName,
    source: Annotated[Path, typer.Argument(metavar="IN", help="Codes or latents, as .npz or .npy.")],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="Audio: .wav, .flac, .ogg, .mp3, .aiff or .rf64.")],
    lossy: Lossy = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Turn a codec's codes or latents into audio."""
    from ferrule.api.codec import Codec
    from ferrule.audio.codes import Codes, load_file
    from ferrule.audio.sound_files import sound_format, write_sound
    from ferrule.base.progress import progress_bar
    from ferrule.gguf.writer import check_destination

    sound_format(output)
    check_destination(output, [source])
    given = load_file(source)
    latents = not isinstance(given, Codes) and given.dtype.kind == "f"
    with Codec(model, device, threads, lossy=lossy) as codec:
        check_destination(output, [codec.path])
        blocks, rate, written = codec.decoder(latents=latents).finish(given), codec.sample_rate, 0
        length = given.length if isinstance(given, Codes) else given.shape[not latents] * codec.hop
        if not length:
            raise Error(f"{source} holds no frames, so there is no audio to write.")
        with (
            write_sound(output, rate, codec.channels, length) as write,
            progress_bar("Decoding, in seconds", length // rate, "items") as advance,
        ):
            for block in blocks:
                write(block)
                advance((written + len(block)) // rate - written // rate)
                written += len(block)
    print(f"{output}: {written / rate:,.2f} s at {rate} Hz")
