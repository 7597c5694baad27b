"""`ferrule plan`."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ferrule.cli.arguments import Draft, Json, Model
from ferrule.cli.display import print_table, size_text
from ferrule.cli.loading import Loading, with_loading

Unit = dict[str, Any]  # an entry of the plan's "layers"


@with_loading
def plan(model: Model, draft: Draft = None, as_json: Json = False, *, loading: Loading) -> None:
    """Show which layer would go to which device, and why.

    It also gives the memory that each device would take. No weights are loaded.
    """
    from ferrule.api.planning import describe_plan

    place = loading.device, loading.threads, loading.context
    facts = describe_plan(model, *place, loading.cache_type, loading.adapters(), draft)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    print_table([("Layers", "Device", "Weights", "Why"), *_layer_rows(facts["layers"])])
    cache = f"Cache of {facts['cache_tokens']:,} tokens" if facts["cache_tokens"] else "State"
    keys = "weight_bytes", "working_bytes", "cache_bytes", "free_bytes"
    sizes = ((each["name"], *(size_text(each[key]) for key in keys)) for each in facts["devices"])
    print()
    print_table([("Device", "Weights", "Working", cache, "Free now"), *sizes])
    if any(each["overfull"] for each in facts["devices"]):
        print("\nThe CPU's share is more than its free memory. Weights that do not fit are read from the disk.")


def _layer_rows(units: list[Unit]) -> Iterator[tuple[str, ...]]:
    model, others = ([unit for unit in units if (unit["graph"] == "model") is wanted] for wanted in (True, False))
    for label, members in (*_graph_rows(others), *_model_rows(model)):
        first, size = members[0], sum(unit["weight_bytes"] for unit in members)
        reasons = (f"no room on {r['device']}" if r["cause"] == "room" else r["text"] for r in first["passed_by"])
        yield label, first["device"], size_text(size), "; ".join(reasons) or "first choice"


def _fate(unit: Unit) -> tuple[str, ...]:
    return unit["device"], *(each["cause"] for each in unit["passed_by"])


def _model_rows(units: list[Unit]) -> Iterator[tuple[str, list[Unit]]]:
    """Layers that fare alike share a row. A layer's parts are named only if they fare differently."""
    rows: dict[tuple[str, str, tuple[str, ...]], list[Unit]] = {}
    for layers, run in itertools.groupby(units, lambda unit: unit["layers"]):
        parts = list(run)
        whole = "(sharing a cache)" if len(layers) > 1 else ""
        for unit in parts:
            part = unit["part"] if len(set(map(_fate, parts))) > 1 else whole
            rows.setdefault((_numbered(layers[0])[0], part, _fate(unit)), []).append(unit)
    for (_, part, _), members in rows.items():
        yield f"{_ranges(name for unit in members for name in unit['layers'])} {part}".strip(), members


def _graph_rows(units: list[Unit]) -> Iterator[tuple[str, list[Unit]]]:
    """Of a codec's graphs, or a draft model."""
    for (graph, _), run in itertools.groupby(units, lambda unit: (unit["graph"], _fate(unit))):
        members = list(run)
        yield f"{graph}: {' to '.join(dict.fromkeys((members[0]['layers'][0], members[-1]['layers'][-1])))}", members


def _numbered(name: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(?a)(.*?)(\d{1,9})", name)
    return (found[1], int(found[2])) if found else (name, None)


def _ranges(names: Iterable[str]) -> str:
    """Such as blk.0-2,4."""
    texts = []
    for stem, run in itertools.groupby(map(_numbered, dict.fromkeys(names)), lambda each: each[0]):
        numbers = [number for _, number in run if number is not None]
        spans = ([n for _, n in span] for _, span in itertools.groupby(enumerate(numbers), lambda e: e[1] - e[0]))
        texts.append(stem + ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans))
    return ", ".join(texts)
