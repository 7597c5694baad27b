"""From a text's hidden states to its embedding, or to a reranker's score."""

from enum import IntEnum

from ferrule.graph import build
from ferrule.graph.nodes import Graph, Tensor
from ferrule.layers.activations import sigmoid, tanh
from ferrule.layers.basic import biased, linear
from ferrule.layers.derived import constant, decoded
from ferrule.layers.settings import ModelSettings
from ferrule.layers.weights import Weights


class Pooling(IntEnum):
    """As GGUF numbers them."""

    NONE = 0
    MEAN = 1
    CLS = 2
    LAST = 3
    RANK = 4


def stated_pooling(settings: ModelSettings, weights: Weights, x: Tensor) -> Pooling:
    """An encoder that states none takes the mean, as in sentence-transformers."""
    if "cls.weight" in weights or "cls.output.weight" in weights:
        return Pooling.RANK
    if (number := settings.value("pooling_type", int, 0)) not in list(Pooling):
        raise settings.refuse(f"its pooling type {number} is unknown")
    return Pooling(number) or (Pooling.MEAN if Graph(x).needs_whole_sequences else Pooling.NONE)


def embedding(weights: Weights, x: Tensor, pooling: Pooling) -> Tensor:
    x = build.select_outputs(x) if pooling is Pooling.LAST else build.pool(x, first=pooling is Pooling.CLS)
    for name in ("dense_2", "dense_3"):
        if f"{name}.weight" in weights:
            x = linear(weights, name, x, weights.count(f"{name}.weight", x.size))
    return x


def score(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    """An encoder's logit; or, from a model that answers yes or no, the probability of yes."""
    if not Graph(x).needs_whole_sequences:
        answers = linear(weights, "cls.output", build.select_outputs(x), 2)
        return build.elementwise(
            lambda yes, no: sigmoid(yes - no), build.part(answers, 0, 1), build.part(answers, 1, 1)
        )
    settings.require("classifier.pooling_type", Pooling.CLS.value)
    settings.require("classifier.activation", "tanh")
    if "cls.weight" not in weights:
        raise settings.refuse(
            "its converter left out BERT's pooler (cls.weight), without which a reranker's scores are wrong. "
            "Give Ferrule the model's original checkpoint"
        )
    x = build.elementwise(tanh, linear(weights, "cls", build.pool(x, first=True), settings.width))
    if (labels := weights.count("cls.output.weight", x.size)) != 1:
        raise settings.refuse(f"it sorts texts into {labels} classes, where a reranker gives one score")
    row = constant(decoded(weights.find("cls.output.weight")).reshape(1, -1))  # some files drop the axis of length 1
    return biased(weights, "cls.output", build.matmul(x, row, round_activations=False), 1)
