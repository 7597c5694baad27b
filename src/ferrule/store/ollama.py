"""Ollama's store, which is only ever read."""

import contextlib
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ferrule.base.errors import Error
from ferrule.store.model import Entry, Model, Preset
from ferrule.store.names import shortest

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of the service that Ollama's installer sets up on Linux
_LAYER = "application/vnd.ollama.image."
_MAX_TEXT_BYTES = 1 << 24


def folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen).expanduser()]
    return [Path("~/.ollama/models").expanduser(), SERVICE_STORE]


def entries() -> Iterator[Entry]:
    for folder in folders():
        with contextlib.suppress(OSError):  # another user's store may be closed to us
            for manifest in sorted((folder / "manifests").glob("*/*/*/[!.]*")):
                host, namespace, model, tag = manifest.parts[-4:]
                name = shortest(f"{host}/{namespace}/{model}:{tag}")
                yield Entry(name, "ollama", manifest, partial(_load, name, manifest))


def _load(name: str, manifest: Path) -> Model:
    try:
        return _read(name, manifest)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise Error(f"Ollama's files for {name} cannot be read ({error}). Run `ollama pull {name}` again.") from None


def _read(name: str, manifest: Path) -> Model:
    def blob(layer: dict[str, Any]) -> Path:
        if not (found := re.fullmatch(r"sha256[:-]([0-9a-fA-F]{64})", layer["digest"])):
            raise ValueError(f"{layer['digest']!r:.80} is no digest")
        return manifest.parents[4] / "blobs" / f"sha256-{found[1]}"

    def last(kind: str, default: str = "") -> str:
        return _text(layers[kind][-1]) if layers[kind] else default

    listed, layers = json.loads(content := _text(manifest)), defaultdict[str, list[Path]](list)
    for layer in listed["layers"] or ():
        layers[layer["mediaType"].removeprefix(_LAYER)].append(blob(layer))
    config = json.loads(_text(blob(listed["config"]))) if listed.get("config", {}).get("digest") else {}
    if not layers["model"]:
        kind = "runs in Ollama's cloud" if config.get("remote_host") else "is not stored as a GGUF file"
        raise Error(f"Ollama's model {name} {kind}, so Ferrule cannot run it. Pull another of its tags.")
    preset = Preset(
        system=last("system"),
        parameters=json.loads(last("params", "{}")) or {},
        messages=json.loads(last("messages", "[]")) or (),
        template=last("template") or last("prompt"),
        renderer=config.get("renderer") or "",
        licenses=[_text(path) for path in layers["license"]],
    )
    model = Model.of(name, "ollama", layers["model"][-1:], manifest, preset, layers["adapter"])
    return replace(model, digest=hashlib.sha256(content.encode()).hexdigest())  # as `ollama list` shows it


def _text(path: Path) -> str:
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise ValueError(f"{path.name} has more than {_MAX_TEXT_BYTES:,} bytes")
    return path.read_bytes().decode(errors="replace")
