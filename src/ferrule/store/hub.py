"""Downloads from the Hugging Face hub. Only a model that is not yet cached imports this."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from ferrule.base.errors import Error, unknown_name
from ferrule.base.files import home
from ferrule.convert import checkpoint
from ferrule.convert.vocabulary import VOCABULARY_FILES
from ferrule.formats.file_types import file_type
from ferrule.models.registry import family_for_checkpoint
from ferrule.store import listing, receipts
from ferrule.store.model import NotFound, Progress
from ferrule.store.names import CHECKPOINT, USUAL_TYPE

# HTTPError is that of whichever HTTP library this release of huggingface_hub stands on.
_NETWORK_ERRORS: tuple[type[Exception], ...] = (errors.HTTPError, ConnectionError)  # type: ignore[attr-defined]
_TRANSFER_ERRORS: tuple[type[Exception], ...] = (*_NETWORK_ERRORS, errors.LocalEntryNotFoundError, RuntimeError)


class Download(NamedTuple):
    paths: list[Path]  # a GGUF file's shards, or a checkpoint's folder and then its files
    serves_all_types: bool = False  # the repository holds a checkpoint and no other model


def fetch(repository: str, tag: str | None, preferred: Sequence[str], progress: Progress | None) -> Download:
    """Download the first of the `preferred` forms that the repository has: file types, or CHECKPOINT."""
    with _explained(repository):
        files = _list(repository)
    models, download = listing.gguf_models(files), partial(_download, repository, files, progress)
    for form in preferred:
        if form != CHECKPOINT:
            if names := listing.choose(repository, models, form):
                return Download(download(names))
        elif checkpoint.CONFIG in files and _weights_entry(files):
            if tag:
                file_type(tag)  # a typo is refused before the download
            return Download(_download_checkpoint(download, files), serves_all_types=not models)
    if not models:
        raise Error(f"{repository} holds neither GGUF files nor a checkpoint. Choose one that does.")
    types = sorted({listing.type_in(stem) for stem in models})
    if tag:
        raise unknown_name(f"type in {repository}:", tag, types)
    if len(models) > 1:
        raise Error(f"{repository} has no {USUAL_TYPE} file. Name a type after a colon: {', '.join(types)}.")
    return Download(download(next(iter(models.values()))))


def _cache_folder() -> Path | None:
    """Ferrule's own where FERRULE_HOME is set. None is the cache that other programs share."""
    if not os.environ.get("FERRULE_HOME"):
        return None
    os.environ.setdefault("HF_XET_CACHE", str(home() / "xet"))  # the transfer library has no other setting for it
    return home() / "hub"


def _list(repository: str) -> list[str]:
    try:
        # list_repo_files would keep an offline user waiting through half a minute of retries.
        return [file.rfilename for file in huggingface_hub.model_info(repository, timeout=30).siblings or ()]
    except errors.HfHubHTTPError:
        raise
    except _NETWORK_ERRORS:
        # Another program may have downloaded the checkpoint already.
        config = huggingface_hub.try_to_load_from_cache(repository, checkpoint.CONFIG, _cache_folder())
        if isinstance(config, str) and any((folder := Path(config).parent).glob("*.safetensors")):
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        raise


def _weights_entry(files: list[str]) -> list[str]:
    """The file that a checkpoint's weights are read from, or through, if there is one."""
    return [name for name in (checkpoint.WEIGHTS, checkpoint.INDEX, checkpoint.PICKLED) if name in files][:1]


def _download_checkpoint(download: Callable[[list[str]], list[Path]], files: list[str]) -> list[Path]:
    # An unsupported model is refused before its weights are fetched.
    [config] = download([checkpoint.CONFIG])
    family_for_checkpoint(checkpoint.read_config(config.parent))
    weights = _weights_entry(files)
    if weights == [checkpoint.INDEX]:
        [index] = download([checkpoint.INDEX])
        weights = [checkpoint.INDEX, *checkpoint.indexed_names(index)]
    if checkpoint.MODULES in files:  # it names further files
        download([checkpoint.MODULES])
    wanted = *VOCABULARY_FILES, checkpoint.MODULES, *checkpoint.module_files(config.parent)
    others = [name for name in wanted if name in files]
    paths = download([checkpoint.CONFIG, *weights, *others])
    return [paths[0].parent, *paths]


def _download(repository: str, files: list[str], progress: Progress | None, names: list[str]) -> list[Path]:
    if missing := [name for name in names if name not in files]:
        raise Error(f"{repository} is incomplete: it lacks {missing[0]}. Choose another type or repository.")
    if not progress and (large := [name for name in names if name.endswith((".gguf", ".safetensors", ".bin"))]):
        # The library's own bars appear only on a terminal.
        print(f"Fetching {repository}: {large[0]}" + " and the other shards" * (len(large) > 1), file=sys.stderr)
    with _explained(repository):
        paths = [_download_file(repository, name, progress) for name in names]
    if len({path.parents[name.count("/")] for path, name in zip(paths, names, strict=True)}) > 1:
        raise Error(f"{repository} was updated during the download. Try again; nothing is downloaded twice.")
    return paths


def _download_file(repository: str, name: str, progress: Progress | None) -> Path:
    transferred = False

    class Bar(tqdm):
        """The library makes one only for a file that is not in the cache already."""

        def __init__(self, **settings: Any) -> None:
            nonlocal transferred
            transferred, self.done, self.size = True, settings.get("initial") or 0, settings.get("total") or 0
            self.reports = not (settings.get("name") or "").endswith(".transfer")  # which counts compressed bytes
            super().__init__(**settings | ({"disable": True} if progress else {}))  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            self.done += int(n or 0)
            if progress and self.reports:
                progress(f"pulling {name}", self.done, self.size)

    path = Path(huggingface_hub.hf_hub_download(repository, name, cache_dir=_cache_folder(), tqdm_class=Bar))
    if transferred:
        receipts.keep(path)
    return path


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise Error(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise NotFound(
            f"{repository} does not exist on this machine, and the hub shows no such repository. "
            "Check the spelling; for a private one, run `hf auth login` or set HF_TOKEN. "
            f"If it is in Ollama's registry, run `ollama pull {repository}`."
        ) from None
    except _TRANSFER_ERRORS as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise Error(
            f"{repository} does not exist on this machine, and fetching it from the hub failed ({reason}). "
            "Check the name and the connection, then try again."
        ) from error
