"""Where a model would go, and why, without loading its weights."""

from collections.abc import Sequence
from typing import Any

from ferrule import gguf
from ferrule.api.loading import CACHE_TYPES, CHUNK, chosen, demand_of, devices_for, open_model, shared_tokens
from ferrule.backends.protocol import Backend
from ferrule.base.errors import Error, whole_number
from ferrule.convert.adapters import Adapter
from ferrule.convert.source import is_codec
from ferrule.models.assembly import LONGEST_CONTEXT
from ferrule.models.registry import codec_model
from ferrule.runtime.codecs.planning import codec_plans
from ferrule.runtime.devices import open_devices, require_use
from ferrule.runtime.placement.planner import Plan
from ferrule.store.resolve import Named, locate


def describe_plan(
    model: Named,
    device: str,
    threads: int | None,
    context: int | None,
    cache_type: str | None,
    adapters: Sequence[Adapter],
    draft: Named | None,
) -> dict[str, Any]:
    """As plain data. Sizes are in bytes."""
    backends, cache_type = open_devices(device, threads), chosen("cache type", cache_type, CACHE_TYPES)
    context = None if context is None else whole_number("context", context, 1, LONGEST_CONTEXT)
    stored, tokens = locate(model), None
    with gguf.open(stored.path) as file:
        plans = codec_plans(codec_model(file)[0], backends) if is_codec(file) else {}
    if plans and (adapters or draft is not None):
        raise Error(f"{stored.path.name} is an audio codec, which takes no adapter and no draft model.")
    if not plans:
        with open_model(stored.path, context, cache_type, adapters=[*stored.adapters, *adapters]) as opened:
            demand, promised = demand_of(opened, CHUNK, context), {}
            if draft is not None:
                with open_model(locate(draft).path, None, cache_type) as small:
                    shared_tokens(small, opened)
                    plans["draft"] = Plan(small.graph, backends, demand)
                promised = {backend: sum(usage) for backend, usage in plans["draft"].usage.items()}
            plans["model"] = Plan(opened.graph, devices_for(opened, device, backends), demand, promised)
            tokens = plans["model"].ledger.tokens
    require_use(device, [plan.placement() for name, plan in plans.items() if name != "draft"])
    backends = list(dict.fromkeys(backend for plan in plans.values() for backend in plan.backends))
    return {
        "model": str(stored.path),
        "cache_tokens": tokens,
        "devices": [_memory(backend, list(plans.values())) for backend in backends],
        "layers": [
            {
                "graph": name,
                "layers": list(unit.layers),
                "part": unit.role or None,
                "device": plan.homes[unit].name,
                "weight_bytes": plan.ledger.weights(unit, plan.homes[unit]),
                "passed_by": [reason._asdict() for reason in plan.reasons[unit]],
            }
            for name, plan in plans.items()
            for unit in plan.units
        ],
    }


def _memory(backend: Backend, plans: Sequence[Plan]) -> dict[str, Any]:
    plans = [plan for plan in plans if backend in plan.backends]  # a package brings devices of its own
    weights, working, state = map(sum, zip(*(plan.usage[backend] for plan in plans), strict=True))
    return {
        "name": backend.name,
        "weight_bytes": weights,
        "working_bytes": working,
        "cache_bytes": state,
        "free_bytes": plans[0].ledger.free[backend],
        "overfull": any(plan.overfull is backend for plan in plans),
    }
