"""The two ends of a language model: tokens in, logits out."""

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers.basic import linear
from ferrule.layers.weights import Weights

TOKENS = "tokens"  # the name of a language model's input


def embed(weights: Weights, vocabulary: int, width: int) -> Tensor:
    return build.gather(weights.tensor("token_embd.weight", vocabulary, width), build.ids(TOKENS, vocabulary))


def logits(weights: Weights, x: Tensor, vocabulary: int) -> Tensor:
    """Through the embedding table, where the file has no output matrix."""
    return build.select_outputs(
        linear(weights, "output" if "output.weight" in weights else "token_embd", x, vocabulary)
    )
