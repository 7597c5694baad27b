"""The two ends of a language model: tokens in, logits out."""

from ferrule.base.errors import Error
from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers.activations import tanh
from ferrule.layers.adapters import EMBEDDING
from ferrule.layers.basic import adapted, times, unadapted
from ferrule.layers.derived import constant, decoded
from ferrule.layers.settings import ModelSettings
from ferrule.layers.weights import Weights

# The names of a language model's inputs. A segment is 1 in the second text of a pair, and otherwise 0.
TOKENS, POSITIONS, SEGMENTS = "tokens", "positions", "segments"


def embed(settings: ModelSettings, weights: Weights, name: str = EMBEDDING, width: int | None = None) -> Tensor:
    if f"{name}.scale" in weights:
        raise Error(f"{weights.file.path} scales its embeddings by a tensor, which Ferrule does not support.")
    tokens, width = build.ids(TOKENS, settings.vocabulary), width or settings.width
    x = build.gather(weights.tensor(f"{name}.weight", settings.vocabulary, width), tokens)
    for change in weights.adapters.changes_to(name, (width, settings.vocabulary)) if name == EMBEDDING else ():
        added = build.matmul(build.gather(change.down, tokens), change.up, round_activations=False)
        x = build.add(x, times(added, change.scale))
    return x


def positions(settings: ModelSettings, weights: Weights) -> Tensor:
    if (count := weights.count("position_embd.weight", settings.width)) < settings.context:
        raise settings.refuse(
            f"it has learned only {count} positions, and a context of {settings.context} was asked for"
        )
    return build.gather(weights.tensor("position_embd.weight", count, settings.width), build.ids(POSITIONS, count))


def segments(settings: ModelSettings, weights: Weights) -> Tensor:
    """A model that has learned only one gives it to both texts."""
    count = weights.count("token_types.weight", settings.width)
    table = decoded(weights.find("token_types.weight")).reshape(count, -1)[[0, min(count - 1, 1)]]
    return build.gather(constant(table), build.ids(SEGMENTS, 2))


def logits(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    """Through the embedding table, where the file has no output matrix."""
    y = unadapted(weights, "output" if "output.weight" in weights else EMBEDDING, x, settings.vocabulary)
    y = adapted(weights, "output", x, y, settings.vocabulary)
    if cap := settings.value("final_logit_softcapping", float, 0.0):
        y = build.elementwise(lambda logit: tanh(logit / cap) * cap, y)
    return build.select_outputs(y)
