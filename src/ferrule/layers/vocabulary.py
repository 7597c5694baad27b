"""The two ends of a language model: tokens in, logits out."""

from ferrule.base.errors import Error
from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers.basic import linear
from ferrule.layers.weights import Weights

TOKENS = "tokens"  # the name of a language model's input


def embed(weights: Weights, vocabulary: int, width: int) -> Tensor:
    if "token_embd.scale" in weights:
        raise Error(f"{weights.file.path} scales its embeddings by a tensor, which Ferrule does not support.")
    return build.gather(weights.tensor("token_embd.weight", vocabulary, width), build.ids(TOKENS, vocabulary))


def logits(weights: Weights, x: Tensor, vocabulary: int) -> Tensor:
    """Through the embedding table, where the file has no output matrix."""
    return build.select_outputs(
        linear(weights, "output" if "output.weight" in weights else "token_embd", x, vocabulary)
    )
