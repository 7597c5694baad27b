"""Reading and writing sound files, a block at a time."""

import contextlib
import io
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from ferrule.base.errors import Error, unknown_name
from ferrule.base.files import atomic_write

Floats = NDArray[np.float32]

_ENDINGS = (".wav", ".flac", ".ogg", ".mp3", ".aiff", ".rf64")
_WAV_SAMPLES = (1 << 31) - 64  # of 16 bits, in the 4 GiB that its header can count
_READ_SECONDS = 10
_WRITE_SAMPLES = 1 << 15  # Vorbis puts a whole write on the stack
_UNKNOWN_LENGTH = (1 << 63) - 1
_STRAY_BYTES = 1024  # after the audio: padding, or a short tag
_TAG = re.compile(rb"APETAGEX|LYRICSBEGIN")
_CHUNK = re.compile(rb"(?!RIFF|RF64|FORM)[\w ]{4}")  # its name, unless that begins another file
# How libsndfile's log tells of a cut. A WAV that was written to a pipe gives 2^32 - 1 for "unknown".
_CUT = re.compile(r"(data|SSND|riff|Riff size|Data Size) +: (?!4294967295)\d+ \(should be|without an End-Of-Stream")

_log = logging.getLogger(__name__)


class _Forward(soundfile.SoundFile):  # type: ignore[misc]
    """Read from start to end, by descriptor: a file object's callbacks would swallow Ctrl-C.

    On Windows that needs a libsndfile that shares Python's C runtime, as the one in soundfile's wheel does.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(os.dup(file.fileno()))

    def seekable(self) -> bool:
        return False  # or soundfile seeks after each read, which corrupts MP3 and fails on FLAC of unknown length


class Recording:
    """A sound file. It is read through once at the start, since a header's length may be absent or wrong."""

    def __init__(self, path: Path, file: IO[bytes], most_samples: float) -> None:
        self._path, self._file, self._cut, self.length = path, file, False, 0
        with _Forward(file) as sound:
            self.rate: int = sound.samplerate
            self._format: str = sound.format
        for block in self.blocks():
            self.length += len(block)
            if self.length * block.shape[1] > most_samples:
                raise Error(f"{path} has more than {most_samples:,} samples, which is the limit. Cut it into parts.")
        if not self.length:
            raise Error(f"{path} holds no audio.")
        if self._cut:
            _log.warning(
                "%s seems to be cut short, or damaged at its end. Its audio ends after %.2f s.",
                path,
                self.length / self.rate,
            )

    def blocks(self) -> Iterator[Floats]:
        """[samples, channels] each."""
        self._file.seek(0)
        with _piped_mp3(self._file) if self._format == "MP3" else contextlib.nullcontext(self._file) as source:
            with _Forward(source) as sound:
                length = yield from self._decode(sound)
                self._cut |= length < sound.frames < _UNKNOWN_LENGTH or bool(_CUT.search(sound.extra_info))
            rest = source.read(1 << 20).strip(b"\0")
        tag = _TAG if self._format in ("MP3", "FLAC", "OGG") else _CHUNK
        if len(rest) > _STRAY_BYTES and not tag.match(rest):
            raise Error(
                f"{self._path} goes on after the {length / self.rate:,.2f} s that can be read: it is several files "
                "joined, or it is damaged. Convert it first, for example with ffmpeg."
            )

    def _decode(self, sound: _Forward) -> Generator[Floats, None, int]:
        length = 0
        # Past the end, other decoders stumble over tags. Only there does Ogg's notice a cut.
        end = _UNKNOWN_LENGTH if self._format == "OGG" else sound.frames
        while length < end:
            block = np.full((min(_READ_SECONDS * self.rate, end - length), sound.channels), np.nan, np.float32)
            try:
                count = len(sound.read(out=block))
            except soundfile.LibsndfileError:
                if self._format != "MP3":
                    raise
                count = int(np.count_nonzero(~np.isnan(block[:, 0])))  # the frames before the broken one are there
                self._cut, end = True, 0
            if not count:
                break
            length += count
            yield block[:count]
        return length


@contextlib.contextmanager
def _piped_mp3(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Given an MP3's size, libsndfile guesses its length and stops there. A pipe has no size."""
    start = 0
    while (head := file.read(10)).startswith(b"ID3"):  # libsndfile cannot skip a long tag in a pipe
        start = file.seek(sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])), os.SEEK_CUR)
    file.seek(start)
    outlet, inlet = os.pipe()

    def feed() -> None:
        with os.fdopen(inlet, "wb") as pipe:
            shutil.copyfileobj(file, pipe)

    with ThreadPoolExecutor(1) as thread, os.fdopen(outlet, "rb") as pipe:
        fed = thread.submit(feed)
        yield pipe
        while pipe.read(1 << 20):  # so that feeding ends, and fails only if the file does
            pass
        fed.result()


@contextlib.contextmanager
def read_sound(path: Path, most_samples: float = math.inf) -> Iterator[Recording]:
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb", buffering=0))
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile(buffering=0))
            with open(file.fileno(), "wb", closefd=False) as copy:  # buffered, so that no write is partial
                shutil.copyfileobj(pipe, copy)
            file.seek(0)
        try:
            yield Recording(path, file, most_samples)
        except soundfile.LibsndfileError as error:
            raise Error(
                f"{path} cannot be read as audio ({error.error_string}) It is damaged, or not WAV, FLAC, MP3 or Ogg."
            ) from None


def sound_format(path: Path) -> str:
    if path.suffix.lower() not in _ENDINGS:
        raise unknown_name("ending for a sound file:", path.suffix, _ENDINGS)
    return path.suffix[1:].upper()


class _Output(io.FileIO):
    """Keeps the failure of a write. libsndfile drops its cause, and while closing, the failure too."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(data)


@contextlib.contextmanager
def write_sound(path: Path, rate: int, channels: int, length: int) -> Iterator[Callable[[Floats], None]]:
    """In the format that the name asks for. Samples beyond full scale are clipped."""
    if path.suffix.lower() in (".wav", ".aiff") and length * channels > _WAV_SAMPLES:
        raise Error(f"The audio is too long for a {path.suffix} file. Write .flac or .rf64.")
    with (
        atomic_write(path) as file,
        _Output(file.fileno(), "w", closefd=False) as output,
        ThreadPoolExecutor(1) as thread,  # on the main one, libsndfile's callbacks would swallow Ctrl-C
    ):

        def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            try:
                return thread.submit(function, *arguments, **options).result()
            except soundfile.LibsndfileError as error:
                raise Error(f"{path} could not be written: {error.error_string}") from None

        def check() -> None:
            if output.failure:
                raise Error(f"{path} could not be written: {output.failure.strerror}.")

        def write(samples: Floats) -> None:
            for start in range(0, len(samples), _WRITE_SAMPLES):
                call(sound.write, np.clip(samples[start : start + _WRITE_SAMPLES], -1, 1))
            check()

        sound = call(soundfile.SoundFile, output, "w", rate, channels, format=sound_format(path))
        try:
            yield write
        finally:
            call(sound.close)
        check()
