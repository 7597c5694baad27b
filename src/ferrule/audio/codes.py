"""A clip's codes, and the files that hold them."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error, whole_number
from ferrule.base.files import atomic_write

FORMAT_VERSION = 1
MOST_FILE_BYTES = 4 << 30  # unpacked: a month of Mimi's codes


@dataclass(frozen=True, eq=False)
class Codes:
    array: NDArray[np.int32]  # [codebooks, frames]
    scales: NDArray[np.float32]  # of each chunk; empty for a codec that has none
    codec: str  # its architecture
    signature: NDArray[np.float32]  # the start of its first codebook
    sample_rate: int  # these three describe the audio that decoding gives
    channels: int
    length: int
    source_rate: int  # and these the audio as it was given
    source_channels: int
    source_length: int

    def save(self, path: str | os.PathLike[str]) -> None:
        """As .npz, or as a bare .npy of the array alone."""
        bare = check_name(Path(path), latents=False, scales=len(self.scales) > 0)
        with atomic_write(Path(path)) as file:
            if bare:
                np.save(file, self.array)
            else:
                np.savez_compressed(file, version=FORMAT_VERSION, **vars(self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Codes:
        if not isinstance(loaded := load_file(Path(path)), Codes):
            raise Error(f"{path} is a bare array. Read it with numpy.load.")
        return loaded

    def check_made_by(self, codec: str, sample_rate: int, signature: NDArray[np.float32]) -> None:
        """Signatures need only be close, so any file type of the same codec will do."""
        if (self.codec, self.sample_rate) != (codec, sample_rate):
            raise Error(f"These codes are from {self.codec} at {self.sample_rate} Hz, not {codec} at {sample_rate} Hz.")
        distance = np.linalg.norm(self.signature - signature) if self.signature.shape == signature.shape else np.inf
        if not distance <= 0.7 * np.linalg.norm(signature):
            raise Error(f"These codes are from another {codec} model, whose codebooks differ from this one's.")


def check_name(path: Path, *, latents: bool, scales: bool = False) -> bool:
    """Tells whether the name is that of a bare array."""
    if latents and path.suffix.lower() != ".npy":
        raise Error(f"Latents are written as a bare array, so the name must end in .npy, and {path} does not.")
    if path.suffix.lower() not in (".npz", ".npy"):
        raise Error(f"The name of a file of codes must end in .npz or .npy, and {path} does not.")
    bare = path.suffix.lower() == ".npy"
    if bare and scales and not latents:
        raise Error("This codec's codes cannot be decoded without their scales, which .npy lacks. Write .npz.")
    return bare


def save_latents(path: Path, blocks: Iterable[NDArray[np.float32]], width: int) -> int:
    """Write each block as it comes, and tell how many frames there were."""
    with atomic_write(path) as file:

        def write_header(frames: int) -> None:  # NumPy leaves room in it for the first axis to grow
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": (frames, width)}
            )

        write_header(0)
        frames = sum(file.write(block.tobytes()) for block in blocks) // (4 * width)
        file.seek(0)
        write_header(frames)
    return frames


def load_file(path: Path) -> Codes | NDArray[Any]:
    """Codes from a .npz file. From a .npy file, its array, mapped."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if sum(entry.file_size for entry in loaded.zip.infolist()) > MOST_FILE_BYTES:
                raise Error(f"{path} unpacks to more than {MOST_FILE_BYTES >> 30} GiB, which is the limit.")
            if "version" not in loaded.files:
                raise Error(
                    f"{path} is an archive of {', '.join(loaded.files) or 'nothing':.80}, not a file of codes from "
                    "`ferrule encode` or Codes.save. Save the array of codes alone, as .npy, with numpy.save."
                )
            if (version := loaded["version"].item()) != FORMAT_VERSION:
                raise Error(f"{path} is in version {version} of the format for codes. Upgrade Ferrule to read it.")
            numbers = (field.name for field in fields(Codes)[4:])
            counts = (whole_number(f"{name} in {path}", loaded[name].item(), 0) for name in numbers)
            scales, signature = (loaded[name].astype(np.float32).ravel() for name in ("scales", "signature"))
            return Codes(loaded["array"], scales, str(loaded["codec"]), signature, *counts)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise Error(f"{path} is damaged, or is no file of codes from `ferrule encode` and no NumPy array.") from None
