"""Downloads from the Hugging Face hub. Only a model that is not yet cached imports this."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from ferrule.base.errors import Error, unknown_name
from ferrule.base.files import home
from ferrule.convert import checkpoint
from ferrule.convert.vocabulary import VOCABULARY_FILES
from ferrule.formats.file_types import file_type
from ferrule.models.registry import family_for_checkpoint
from ferrule.store import listing
from ferrule.store.names import not_on_disk

# HTTPError is that of whichever HTTP library this release of huggingface_hub stands on.
_NETWORK_ERRORS: tuple[type[Exception], ...] = (errors.HTTPError, ConnectionError)  # type: ignore[attr-defined]
_TRANSFER_ERRORS: tuple[type[Exception], ...] = (*_NETWORK_ERRORS, errors.LocalEntryNotFoundError, RuntimeError)


def fetch(repository: str, tag: str | None, preferred: Sequence[str]) -> list[Path]:
    """Download a model: a GGUF file's shards, or a checkpoint, whose folder then comes before its files.

    Without a tag, the first of the `preferred` types that the repository has is taken.
    """
    with _explained(repository):
        files = _list(repository)
    models = listing.gguf_models(files)
    for wanted in [tag] if tag else preferred:
        if names := listing.choose(repository, models, wanted):
            return _download(repository, names, files)
    if checkpoint.CONFIG in files and (checkpoint.WEIGHTS in files or checkpoint.INDEX in files):
        if tag:
            file_type(tag)
        return _download_checkpoint(repository, files)
    if not models:
        raise Error(f"{repository} holds neither GGUF files nor a safetensors checkpoint. Choose one that does.")
    types = sorted({listing.type_in(stem) for stem in models})
    if tag:
        raise unknown_name(f"type in {repository}:", tag, types)
    if len(models) > 1:
        raise Error(f"{repository} has no {preferred[-1]} file. Name a type after a colon: {', '.join(types)}.")
    return _download(repository, next(iter(models.values())), files)


def _cache_folder() -> Path | None:
    """Ferrule's own where FERRULE_HOME is set. None is the cache that other programs share."""
    if not os.environ.get("FERRULE_HOME"):
        return None
    os.environ.setdefault("HF_XET_CACHE", str(home() / "xet"))  # the transfer library has no other setting for it
    return home() / "hub"


def _list(repository: str) -> list[str]:
    try:
        return huggingface_hub.list_repo_files(repository)
    except errors.HfHubHTTPError:
        raise
    except _NETWORK_ERRORS:
        # Another program may have downloaded the checkpoint already.
        config = huggingface_hub.try_to_load_from_cache(repository, checkpoint.CONFIG, _cache_folder())
        if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
            return [path.name for path in Path(config).parent.iterdir()]
        raise


def _download_checkpoint(repository: str, files: list[str]) -> list[Path]:
    # An unsupported model is refused before its weights are fetched.
    [config] = _download(repository, [checkpoint.CONFIG], files)
    family_for_checkpoint(checkpoint.read_config(config.parent))
    weights = [checkpoint.WEIGHTS]
    if checkpoint.WEIGHTS not in files:
        [index] = _download(repository, [checkpoint.INDEX], files)
        weights = [checkpoint.INDEX, *checkpoint.indexed_names(index)]
    vocabulary = [name for name in VOCABULARY_FILES if name in files]
    paths = _download(repository, [checkpoint.CONFIG, *vocabulary, *weights], files)
    return [paths[0].parent, *paths]


def _download(repository: str, names: list[str], files: list[str]) -> list[Path]:
    if missing := [name for name in names if name not in files]:
        raise Error(f"{repository} is incomplete: it lacks {missing[0]}. Choose another type or repository.")
    with _explained(repository):
        paths = [Path(huggingface_hub.hf_hub_download(repository, name, cache_dir=_cache_folder())) for name in names]
    if len({path.parents[name.count("/")] for path, name in zip(paths, names, strict=True)}) > 1:
        raise Error(f"{repository} was updated during the download. Try again; nothing is downloaded twice.")
    return paths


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
        raise Error(
            f"{not_on_disk(repository)} The hub shows no such repository either. "
            "Check the spelling; for a private one, run `hf auth login` or set HF_TOKEN."
        ) from None
    except _TRANSFER_ERRORS as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise Error(
            f"{not_on_disk(repository)} Fetching it from the hub failed ({reason}). "
            "Check the name and the connection, then try again."
        ) from error
