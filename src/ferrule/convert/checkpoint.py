"""Reading a Hugging Face checkpoint folder."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes  # noqa: F401  safetensors finds bfloat16 by name, once this has taught it to NumPy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ferrule import gguf
from ferrule.base.errors import Error
from ferrule.base.files import read_json
from ferrule.convert.torch_archive import read_archive
from ferrule.convert.vocabulary import VOCABULARY_FILES
from ferrule.models.lazy import LazyTensor, Planned

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PICKLED, MODULES = "pytorch_model.bin", "modules.json"
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


@dataclass
class Unwritten(gguf.Keys):
    """A checkpoint in GGUF's terms. A model is built on its tensors' shapes, which refuses whatever could not run."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Planned]

    @staticmethod
    def of(path: Path, metadata: dict[str, Any], tensors: dict[str, LazyTensor]) -> "Unwritten":
        return Unwritten(path, metadata, {name: Planned(name, each.shape, each.read) for name, each in tensors.items()})


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        models = sorted(folder.glob("*.gguf"))
        remedy = f"Name a file in it, such as {models[0]}." if models else "Name a checkpoint folder or a .gguf file."
        raise Error(f"{folder} has no {CONFIG}, so it is not a checkpoint. {remedy}")
    config = read_json(folder / CONFIG)
    if isinstance(text := config.get("text_config"), dict):  # a multimodal model is read as its text model
        tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        config = {**config, "model_type": f"{config.get('model_type')}_text", **text, **tied}
    return config


def indexed_names(index: Path) -> list[str]:
    """The files that a sharded checkpoint's index lists."""
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise Error(f"{index} has no weight_map. Download it again.")
    for name in listed.values():
        if not isinstance(name, str) or PureWindowsPath(name).name != name:  # Windows knows both separators
            raise Error(f"{index} lists {name!r}, which is not the name of a file beside it.")
    return sorted(set(listed.values()))


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        if (folder / PICKLED).exists():
            return [folder / PICKLED]
        raise Error(
            f"{folder} has neither {WEIGHTS} nor {INDEX} nor {PICKLED}. "
            "transformers' save_pretrained writes them from other formats."
        )
    paths = [folder / name for name in indexed_names(folder / INDEX)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise Error(f"{folder} lacks {', '.join(missing)}, which its index lists. Finish the download.")
    return paths


def modules(folder: Path) -> list[tuple[str, str]]:
    """The kind and the folder of each step that sentence-transformers takes after the model itself."""
    if not (folder / MODULES).is_file():
        return []
    try:
        listed = json.loads((folder / MODULES).read_bytes())
        steps = [(str(step["type"]).rpartition(".")[2], str(step["path"])) for step in listed[1:]]
    except (ValueError, LookupError, TypeError):
        raise Error(f"{folder / MODULES} is not as sentence-transformers writes it. Download it again.") from None
    if outside := [name for _, name in steps if not re.fullmatch(r"[\w-]+", name)]:
        raise Error(f"{folder / MODULES} lists {outside[0]!r}, which is not the name of a folder beside it.")
    return steps


def module_files(folder: Path) -> list[str]:
    """Those that they may have."""
    return [f"{place}/{name}" for _, place in modules(folder) for name in (CONFIG, WEIGHTS)]


def checkpoint_files(folder: Path) -> list[Path]:
    """Every file that a conversion depends on."""
    read_config(folder)
    others = (folder / name for name in (CONFIG, INDEX, *VOCABULARY_FILES, MODULES, *module_files(folder)))
    return [*weight_files(folder), *(path for path in others if path.is_file())]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise Error(
            f"{path} is cut short, damaged or a Git LFS pointer ({error}). Download it again, or run `git lfs pull`."
        ) from None


def _lazy(path: Path, name: str, shape: tuple[int, ...], stored_type: str) -> LazyTensor:
    def read(start: int, stop: int) -> NDArray[Any]:
        # Not refused earlier, because a family may drop the tensor.
        if stored_type not in (("U8",) if name.endswith(("_blocks", "_scales")) else _FLOAT_TYPES):
            raise Error(f"{path} holds {name!r} as {stored_type}. Use the model's unquantized checkpoint.")
        # The file is mapped anew for each slice, so that the pages already read leave this process's memory.
        with _opened(path) as file:
            return file.get_slice(name)[start:stop] if shape else file.get_tensor(name).reshape(1)

    return LazyTensor(shape or (1,), read)


def read_tensors(paths: list[Path]) -> dict[str, LazyTensor]:
    tensors = {}
    for path in paths:
        if path.suffix == ".bin":
            return read_archive(path)
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118  it is not a dict
                if name in tensors:
                    raise Error(f"Two files in {path.parent} hold the tensor {name!r}. Download the checkpoint again.")
                stored = file.get_slice(name)
                tensors[name] = _lazy(path, name, tuple(stored.get_shape()), stored.get_dtype())
    return tensors
