"""`ferrule inspect`."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import TYPE_CHECKING, Any

from ferrule.cli.arguments import Json, Model
from ferrule.cli.display import print_table, size_text

if TYPE_CHECKING:
    from ferrule.gguf import File

_ITEMS_SHOWN, _LETTERS_SHOWN = 6, 100


def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's type, metadata, tensors and memory use."""
    from ferrule import gguf
    from ferrule.store.resolve import resolve

    with gguf.open(resolve(model)) as file:
        facts = _facts(file)
        if as_json:
            print(json.dumps(facts | {"metadata": {key: _for_json(value) for key, value in file.metadata.items()}}))
        else:
            _print(file, facts)


def _facts(file: File) -> dict[str, Any]:
    from ferrule.gguf import summary

    kind, description = summary.file_type(file)
    tensors = file.tensors.values()
    weights, weight_bytes = sum(tensor.size for tensor in tensors), sum(tensor.nbytes for tensor in tensors)
    return {
        "files": [str(path) for path in file.paths],
        "version": file.version,
        "file_type": kind and kind.name,
        "file_type_description": description,
        "weights": weights,
        "bits_per_weight": 8 * weight_bytes / weights if weights else None,
        "memory": {
            "weight_bytes": weight_bytes,
            "cache_bytes_per_token": summary.cache_bytes_per_token(file),
            "context": summary.count(file.metadata, "context_length") or None,
        },
        "tensors": [
            {"name": tensor.name, "shape": tensor.shape, "type": tensor.type_name, "bytes": tensor.nbytes}
            for tensor in tensors
        ],
    }


def _for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if hasattr(value, "tolist"):
        return list(map(_for_json, value.tolist())) if value.dtype.kind == "f" else value.tolist()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _brief(value: Any) -> str:
    if isinstance(value, str):
        cut = f"... ({len(value):,} characters)" if len(value) > _LETTERS_SHOWN else ""
        return json.dumps(value[:_LETTERS_SHOWN], ensure_ascii=False) + cut
    if hasattr(value, "__len__"):
        return f"[{', '.join(map(_brief, value[:_ITEMS_SHOWN]))}{', ...' * (len(value) > _ITEMS_SHOWN)}]"
    return str(value).lower()


def _print(file: File, facts: dict[str, Any]) -> None:
    from ferrule.gguf.editing import type_name

    weight_bytes, per_token, context = facts["memory"].values()
    types = Counter(tensor["type"] for tensor in facts["tensors"])
    rows = [
        ("File", f"{file.path}" + f" ({len(file.paths)} shards)" * (len(file.paths) > 1)),
        ("Format", f"GGUF version {file.version}"),
        ("File type", facts["file_type_description"]),
        ("Tensors", ", ".join(f"{count} {name}" for name, count in types.most_common()) or "none"),
    ]
    if facts["weights"]:
        rows.append(("Weights", f"{facts['weights']:,}, at {facts['bits_per_weight']:.2f} bits a weight"))
        cache = f", and up to {size_text(per_token)} a token of context" if per_token else ""
        rows.append(("Memory", f"{size_text(weight_bytes)} for weights{cache}"))
        if per_token and context:
            rows.append(("", f"up to {size_text(weight_bytes + per_token * context)} with all {context:,} tokens"))
    print_table(rows)
    print("\nMetadata")
    described = (
        (key, type_name(value) + (f" x {len(value):,}" if type_name(value).endswith("[]") else ""), _brief(value))
        for key, value in file.typed_metadata.items()
    )
    print_table(described, indent="  ")
    if file.tensors:
        print("\nTensors (name, shape, type, bytes)")
        listed = ((each["name"], list(each["shape"]), each["type"], each["bytes"]) for each in facts["tensors"])
        print_table(listed, indent="  ")
