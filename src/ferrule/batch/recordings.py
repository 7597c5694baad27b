"""Encoding a folder of audio. Each file becomes a .npz at the same place in another folder."""

import contextlib
import itertools
import logging
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import numpy as np

from ferrule.api.codec import Codec
from ferrule.api.codec_streams import Encoder, Floats, finish_together
from ferrule.audio.codes import Codes
from ferrule.audio.sound_files import read_sound
from ferrule.base.errors import Error
from ferrule.batch.rows import Outcome, Row, Work, Worker, failure, spelled
from ferrule.server.transport import dumps

_log = logging.getLogger(__name__)
# Some cannot be read, and each of those gets an error that says so.
_ENDINGS = ".wav .wave .flac .mp3 .ogg .oga .opus .aiff .aif .aifc .au .caf .w64 .rf64 .sph .m4a .aac .wma .webm .amr"
_TOGETHER, _SHORT_SAMPLES = 16, 1 << 20  # longer recordings are read a block at a time, and fill the passes alone


def read_recordings(folder: Path) -> Iterator[Row]:
    """A row's content is its file's name, size and time."""
    number = others = 0
    for path in _files(folder):
        if path.suffix.lower() not in _ENDINGS.split():
            others += 1
            continue
        number, name = number + 1, path.relative_to(folder).as_posix()
        if not path.is_file():
            yield Row(number, spelled(name), os.fsencode(name), fault=Error(f"{path} is no file, or a broken link."))
            continue
        content = b"%s\0%d %d" % (os.fsencode(name), (state := path.stat()).st_size, state.st_mtime_ns)
        yield Row(number, spelled(name), content, f"the output {spelled(codes_name(content).as_posix()).lower()}")
    if not number:
        raise Error(f"{folder} holds no audio. The endings that count are {_ENDINGS}.")
    if others:
        _log.warning("Left out of %s, as not audio or as links to folders: %d.", folder, others)


def _files(folder: Path) -> Iterator[Path]:
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):  # noqa: PTH208 (less memory)
        path = folder / name
        yield from _files(path) if path.is_dir() and not path.is_symlink() else [path]


def _name(content: bytes) -> Path:
    return Path(os.fsdecode(content.partition(b"\0")[0]))


def codes_name(content: bytes) -> Path:
    return _name(content).with_suffix(".npz")


@contextlib.contextmanager
def recording_worker(codec: Codec, codebooks: int | None, source: Path, output: Path) -> Iterator[Worker]:
    def encode_all(rows: Iterable[Work]) -> Generator[Outcome, None, None]:
        rows = iter(rows)
        while some := list(itertools.islice(rows, _TOGETHER)):
            paths = [source / _name(work.content) for work in some]
            short = _together(codec, codebooks, paths)
            for work, path in zip(some, paths, strict=True):
                try:
                    codes = short.get(path) or _alone(codec, codebooks, path)
                except (Error, OSError) as error:
                    yield failure(work.number, Error(str(error)))
                else:
                    yield Outcome(work.number, False, _saved(codes, output, codes_name(work.content)))

    def is_news(record: logging.LogRecord) -> bool:
        """That audio is mixed or resampled is said once, and not for each file."""
        return told.setdefault(record.getMessage(), record) is record

    told, intake_log = dict[str, logging.LogRecord](), logging.getLogger("ferrule.audio.samples")
    intake_log.addFilter(is_news)
    try:
        with codec:
            codec.encoder(codebooks)  # a wrong number fails the job, and not each row
            yield encode_all
    finally:
        intake_log.removeFilter(is_news)


def _together(codec: Codec, codebooks: int | None, paths: list[Path]) -> dict[Path, Codes]:
    """The short ones. What fails here is done again alone, where its error is its own."""
    clips: dict[Path, tuple[Encoder, Floats]] = {}
    for path in paths:
        with contextlib.suppress(Error, OSError), read_sound(path, _SHORT_SAMPLES) as sound:
            clips[path] = codec.encoder(codebooks, sample_rate=sound.rate), np.concatenate(list(sound.blocks()))
    if not clips:
        return {}
    encoders, samples = zip(*clips.values(), strict=True)
    try:
        return dict(zip(clips, map(Encoder.labelled, encoders, finish_together(encoders, samples)), strict=True))
    except Error:
        return {}


def _alone(codec: Codec, codebooks: int | None, path: Path) -> Codes:
    with read_sound(path) as sound:
        encoder = codec.encoder(codebooks, sample_rate=sound.rate)
        return encoder.labelled(np.concatenate([*map(encoder.push, sound.blocks()), encoder.flush()], axis=1))


def _saved(codes: Codes, output: Path, name: Path) -> bytes:
    (output / name).parent.mkdir(parents=True, exist_ok=True)
    codes.save(output / name)
    (codebooks, frames), seconds = codes.array.shape, codes.source_length / codes.source_rate
    return dumps({"file": spelled(name.as_posix()), "seconds": seconds, "codebooks": codebooks, "frames": frames})
