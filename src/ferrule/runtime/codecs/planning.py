"""Where a codec's graphs would go, if both of its directions were loaded."""

from collections import Counter
from collections.abc import Sequence

from ferrule.backends.protocol import Backend
from ferrule.graph.nodes import Graph
from ferrule.graph.signals import Needs
from ferrule.layers.chain import OnHost
from ferrule.models.codec import CodecModel
from ferrule.runtime.codecs.passes import demand_of
from ferrule.runtime.placement.planner import Plan


def codec_plans(model: CodecModel, backends: Sequence[Backend]) -> dict[str, Plan]:
    plans, promised = {}, Counter[Backend]()
    for direction, links in (("encoder", model.encoder), ("decoder", model.decoder)):
        graphs = [link if isinstance(link, Graph) else link.graph for link in links if not isinstance(link, OnHost)]
        for number, graph in enumerate(graphs, 1):
            plans[f"{direction} {number}"] = plan = Plan(graph, backends, demand_of(graph, Needs.of(graph)), promised)
            promised = promised + Counter({backend: sum(usage) for backend, usage in plan.usage.items()})
    return plans
