"""Which files in the Hugging Face cache Ferrule downloaded itself. Other programs keep theirs there too."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ferrule.base.files import home
from ferrule.store import records


def _receipt(file: Path) -> Path:
    """Named for the content as it lies now, so that it does not cover what another program puts in its place."""
    target, base = file.resolve(), home().resolve()
    place = target.relative_to(base) if target.is_relative_to(base) else target
    identity = os.fspath(place), (state := target.stat()).st_size, state.st_mtime_ns
    return home() / "receipts" / f"{hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]}.json"


def keep(file: Path) -> None:
    with contextlib.suppress(OSError):  # the file then counts as another program's
        records.write(_receipt(file), files=[file])


def is_ours(file: Path) -> bool:
    return file.is_file() and records.read(_receipt(file)) is not None


def delete(files: Iterable[Path]) -> None:
    """Take our files out of the cache. Content stays for as long as another revision or repository links to it."""
    caches = defaultdict[Path, dict[Path, Path]](dict)
    for file in files:
        repository = next(folder for folder in reversed(file.parents) if folder.name.startswith("models--"))
        caches[repository.parent][repository.parent.resolve() / file.relative_to(repository.parent)] = file.resolve()
    for cache, targets in caches.items():
        from huggingface_hub import scan_cache_dir

        receipts, found = {target: _receipt(target) for target in targets.values()}, scan_cache_dir(cache)
        cached = (file for repository in found.repos for revision in repository.revisions for file in revision.files)
        found.delete_files(*(file for file in cached if file.file_path in targets)).execute()
        for target, receipt in receipts.items():
            if not target.exists():
                receipt.unlink(missing_ok=True)
