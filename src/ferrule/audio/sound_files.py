"""Reading and writing sound files, a block at a time."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from ferrule.base.errors import Error, unknown_name
from ferrule.base.files import atomic_write

_ENDINGS = (".wav", ".flac", ".ogg", ".mp3", ".aiff", ".rf64")
_WAV_SAMPLES = (1 << 31) - 64  # of 16 bits, in the 4 GiB that its header can count


@contextlib.contextmanager
def read_sound(path: Path) -> Iterator[soundfile.SoundFile]:
    with path.open("rb") as file:
        try:
            with soundfile.SoundFile(file) as sound:
                if not sound.frames:
                    raise Error(f"{path} holds no audio.")
                yield sound
        except soundfile.LibsndfileError as error:
            raise Error(f"{path} cannot be read as audio ({error.error_string}) Use WAV, FLAC, MP3 or Ogg.") from None


def sound_format(path: Path) -> str:
    if path.suffix.lower() not in _ENDINGS:
        raise unknown_name("ending for a sound file:", path.suffix, _ENDINGS)
    return path.suffix[1:].upper()


@contextlib.contextmanager
def write_sound(path: Path, rate: int, channels: int, length: int) -> Iterator[Callable[[NDArray[np.float32]], None]]:
    """In the format that the name asks for. Samples beyond full scale are clipped."""
    if path.suffix.lower() in (".wav", ".aiff") and length * channels > _WAV_SAMPLES:
        raise Error(f"The audio is too long for a {path.suffix} file. Write .flac or .rf64.")
    try:
        with atomic_write(path) as file:
            with soundfile.SoundFile(
                file.fileno(), "w", rate, channels, format=sound_format(path), closefd=False
            ) as sound:
                yield lambda samples: sound.write(np.clip(samples, -1, 1))
    except soundfile.LibsndfileError as error:
        raise Error(f"{path} could not be written: {error.error_string}") from None
