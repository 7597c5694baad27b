"""The stored models, by name. A name is only ever compared with those that are there, and never used as a path.

Any number of threads and processes may call these. `LLM(find(name))` runs a model with its preset and adapters, so a
caller passes on only the messages and options of its own request.
"""

import contextlib
import difflib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ferrule.base.errors import Error
from ferrule.formats.file_types import file_type
from ferrule.store import blobs, conversions, created, names, ollama, pulled, receipts, records
from ferrule.store.blobs import add_blob, has_blob
from ferrule.store.model import Entry, Model, NotFound, Preset, Progress, explained

__all__ = [
    "Model",
    "NotFound",
    "Preset",
    "Progress",
    "add_blob",
    "copy",
    "create",
    "delete",
    "find",
    "has_blob",
    "models",
    "pull",
]


def models() -> list[Model]:
    """Every model that can be opened, newest first. No GGUF file is read."""
    found: dict[str, Model] = {}
    for entry in _entries():
        with contextlib.suppress(Error, OSError):
            if (key := names.key(entry.name)) not in found:
                found[key] = entry.load()
    return sorted(found.values(), key=lambda model: model.modified, reverse=True)


def find(name: str) -> Model:
    """Letter case does not matter, and `:latest` may be left out. Nothing is downloaded."""
    with explained(name):
        if entry := lookup(name):
            return entry.load()
    raise _not_found(name)


def pull(name: str, progress: Progress | None = None) -> Model:
    """Fetch `owner/repo[:TYPE]` from the hub, or bring it up to date. A name that is not the hub's must be stored.

    Without `progress`, bars are shown on standard error. It may be called from other threads.
    """
    entry, wanted = lookup(name), names.repository(name)
    with explained(name):
        if entry and entry.origin != "hub":
            return entry.load()
        if not wanted:
            raise NotFound(f"{name!r:.200} is not stored. {names.how_to_get(name)}")
        before = [file for record in pulled.repository_records(wanted) for file in records.files_of(record)]
        model = pulled.runnable(wanted, again=True, progress=progress)
        with records.locked():
            _release(before)
        return model


def create(
    name: str,
    *,
    source: str | Model | None = None,
    files: Mapping[str, str] | None = None,
    adapters: Mapping[str, str] | None = None,
    quantize: str | None = None,
    system: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    messages: Sequence[Mapping[str, Any]] | None = None,
    template: str | None = None,
    renderer: str | None = None,
    licenses: Sequence[str] = (),
    progress: Progress = lambda *_: None,
) -> Model:
    """Give a name to a stored model, `source`, or to uploaded `files`. Those and `adapters` map file names to digests.

    Parameters, under Ollama's names, and licences are added to the source's. The rest replace the source's if given.
    """
    from ferrule.store import creation

    name, kind = names.new_name(name), file_type(quantize) if quantize else None
    if bool(source) == bool(files):
        raise Error("A model is created either from a stored model or from uploaded files. Name one of the two.")
    base = source if isinstance(source, Model) else find(source) if source else None
    old, title = base.preset if base else Preset(), name.rpartition("/")[2].partition(":")[0]
    preset = replace(
        old,
        system=system or old.system,
        parameters={**old.parameters, **(parameters or {})},
        messages=messages or old.messages,
        template=template or old.template,
        renderer=renderer or ("" if template else old.renderer),
        licenses=[*old.licenses, *licenses],
    )
    _check(replace(preset, parameters=parameters or {}, messages=messages or (), template=template or ""))
    with explained(name):
        added = [*(base.adapters if base else ()), *creation.adapters_from_uploads(adapters or {})]
        if not base:
            weights: Sequence[Path] = [creation.from_uploads(files or {}, kind, title, progress)]
        elif kind:
            weights = [creation.quantized(base.path, kind, title, progress)]
        elif conversions.is_ours(base.path):  # it goes when its checkpoint changes
            weights = [blobs.link(base.path, blobs.fresh())]
        else:
            weights = base.files
        with records.locked():
            replaced = records.files_of(created.record_for(name))
            model = created.save(name, weights, preset, added)
            _release(replaced)
        blobs.prune()
        return model


def copy(source: str | Model, destination: str) -> Model:
    """A second name, which takes no room. It outlives the first, unless another program deletes the files."""
    return create(destination, source=source)


def delete(name: str) -> list[Path]:
    """Forget a name, and delete those of its files that Ferrule made and no other name uses.

    Returns the files that are left only because they are not known to be Ferrule's.
    """
    with explained(name), records.locked():
        entry, repository = lookup(name), names.repository(name)
        if entry and entry.origin == "ollama":
            raise Error(f"{entry.name} belongs to Ollama. Remove it with `ollama rm {entry.name}`.")
        doomed = [entry.record] if entry else []
        if entry and entry.origin == "hub":  # `ferrule convert` keeps a record of its own
            doomed = [each.record for each in pulled.entries() if names.key(each.name) == names.key(entry.name)]
        # A checkpoint goes with its last conversion. One that has none goes by the name of its repository.
        if repository and (entry.record.name.startswith("converted-") if entry else not repository.tag):
            doomed += pulled.unneeded_checkpoint(repository, doomed)
        if not doomed:
            raise _not_found(name)
        files = [file for record in doomed for file in records.files_of(record)]
        for record in doomed:
            record.unlink()
        kept = _release(files)
    blobs.prune()
    return kept


def lookup(name: str) -> Entry | None:
    """Ferrule's own names come before Ollama's, and a name as it is listed before other spellings."""
    key, entries = names.key(name), []
    for entry in _entries():
        if names.key(entry.name) == key:
            return entry
        entries.append(entry)
    if not (repository := names.repository(name)):
        return None
    # Only Ferrule's downloads may lack hf.co/. In Ollama's store, owner/repo is a name in its own registry.
    bare = names.key(f"{repository.place}:{repository.tag or 'latest'}")
    alike = (each for each in entries if names.key(each.name) in (f"hf.co/{bare}", each.origin == "hub" and bare))
    return pulled.lookup(repository) or next(alike, None)


def nearest(name: str) -> str:
    """A sentence that suggests a stored name like this one, if there is one."""
    known = {names.key(entry.name): entry.name for entry in _entries()}
    stem = (key := names.key(name[:200])).rpartition(":")[0]
    alike = [other for other in known if other.rpartition(":")[0] == stem] or difflib.get_close_matches(
        key, known, 1, 0.8
    )
    return f" Did you mean {known[alike[0]]}?" if alike else ""


def _entries() -> Iterator[Entry]:
    return itertools.chain(created.entries(), pulled.entries(), ollama.entries(), conversions.entries())


def _not_found(name: str) -> NotFound:
    return NotFound(f"The model {name!r:.200} was not found.{nearest(name) or ' ' + names.how_to_get(name)}")


def _check(preset: Preset) -> None:
    from ferrule.runtime.options import Options
    from ferrule.store.templates.go_to_jinja import to_jinja
    from ferrule.text.messages import checked_messages
    from ferrule.text.stream import Stops

    Stops(Options.of(preset.options, vocabulary=0).stop or ())
    try:
        to_jinja(preset.template)
    except Error as error:
        raise Error(f"The template cannot be used: {error}") from None
    if preset.messages:
        checked_messages(preset.messages)


def _release(files: Iterable[Path]) -> list[Path]:
    """Delete what is ours among the files that no name leads to any more, and return the rest of them."""
    unused = {file for file in set(files) - records.in_use() if file.is_file()}
    if not records.all_known():
        unused = {file for file in unused if not blobs.is_ours(file)}  # those cannot be made again
    made = {file for file in unused if blobs.is_ours(file) or conversions.is_ours(file)}
    downloaded = set(filter(receipts.is_ours, unused - made))
    for file in made:
        file.unlink()
    receipts.delete(downloaded)
    return sorted(unused - made - downloaded)
