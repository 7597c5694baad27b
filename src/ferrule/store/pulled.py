"""Models from the hub. Records say which files a name led to, so that it leads there again without the network."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

from ferrule.base.files import home
from ferrule.store import conversions, records
from ferrule.store.listing import type_in
from ferrule.store.model import Entry, Model, Progress
from ferrule.store.names import CHECKPOINT, USUAL_TYPE, Name

_TO_RUN = (USUAL_TYPE, CHECKPOINT)
_TO_CONVERT = (CHECKPOINT, "BF16", "F16", "F32", USUAL_TYPE)
_FOR_ALL_TYPES = "fetched"


def _record(name: Name, key: str) -> Path:
    return home() / "names" / str(name.place).lower() / f"{quote(key.lower(), safe='')}.json"


def _conversion_record(name: Name) -> Path:
    return _record(name, f"converted-{conversions.VERSION}-{name.tag or 'default'}")


def _download_record(name: Name, forms: Sequence[str]) -> Path:
    return _record(name, "fetched-" + "-".join(form.strip("()") for form in _forms(name, forms)))


def _forms(name: Name, usual: Sequence[str]) -> Sequence[str]:
    return (name.tag, CHECKPOINT) if name.tag else usual


def _recall(record: Path) -> list[Path]:
    """The recorded files, if all are still there."""
    files = found["files"] if (found := records.read(record)) else []
    return files if all(path.exists() for path in files) else []


def _remember(record: Path, name: Name, files: list[Path]) -> None:
    with contextlib.suppress(OSError):  # the model is still usable, with the network
        records.write(record, files=files, name=name.listed)


def runnable(name: Name, *, again: bool = False, progress: Progress | None = None) -> Model:
    """The model, downloaded and converted first if need be. `again` asks the hub even about a name that is known."""
    # A conversion is recorded too, so that it outlives the download that it came from.
    if again or not (files := _recall(_conversion_record(name))):
        files = _fetched(name, _TO_RUN, again, progress)
        if files[0].is_dir():
            files = [conversions.converted(files[0], name, progress)]
            _remember(_conversion_record(name), name, files)
        elif again:
            _conversion_record(name).unlink(missing_ok=True)
    return Model.of(name.listed, "hub", files, files[0])


def original(name: Name) -> Path:
    return _fetched(name, _TO_CONVERT)[0]


def _fetched(name: Name, forms: Sequence[str], again: bool = False, progress: Progress | None = None) -> list[Path]:
    own, common = _download_record(name, forms), _record(name, _FOR_ALL_TYPES)
    if not again and (files := _recall(own) or _recall(common)):
        return files
    from ferrule.store.hub import fetch

    files, serves_all_types = fetch(str(name.place), name.tag, _forms(name, forms), progress)
    _remember(common if serves_all_types else own, name, files)
    if again and serves_all_types:
        own.unlink(missing_ok=True)
    return files


def repository_records(name: Name) -> list[Path]:
    return sorted(_record(name, _FOR_ALL_TYPES).parent.glob("*.json"))


def unneeded_checkpoint(name: Name, going: Sequence[Path]) -> list[Path]:
    """The records of a repository's checkpoint, if no conversion of it is left once those `going` are gone."""
    left = [record for record in repository_records(name) if record not in going]
    if any(record.name.startswith("converted-") and _entry(record) for record in left):
        return []
    return [record for record in left if any(file.name == "config.json" for file in records.files_of(record))]


def entries() -> Iterator[Entry]:
    for record in sorted(home().glob("names/*/*/*.json")):
        if entry := _entry(record):
            yield entry


def lookup(name: Name) -> Entry | None:
    """What `runnable` would give without any work, whichever name it is listed under."""
    return _entry(_conversion_record(name)) or _entry(_download_record(name, _TO_RUN))


def _entry(record: Path) -> Entry | None:
    if not (files := _recall(record)) or files[0].is_dir():
        return None
    key = unquote(record.stem)
    if key.startswith(prefix := f"converted-{conversions.VERSION}-"):
        tag = key.removeprefix(prefix).upper().replace("DEFAULT", "latest")
    elif key.startswith("fetched-") and key.endswith("-checkpoint"):
        tag = key.removeprefix("fetched-").removesuffix("-checkpoint").upper()
    elif key.startswith("fetched-"):  # for `ferrule convert`, which chose the type itself
        tag = type_in(files[0].stem)
    else:
        return None
    name = f"{record.parent.parent.name}/{record.parent.name}:{tag}"
    if not key.startswith("fetched-checkpoint-"):
        name = (records.read(record) or {}).get("name", name)
    return Entry(name, "hub", record, partial(Model.of, name, "hub", files, record))
