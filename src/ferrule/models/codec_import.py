"""A codec's tensors under Ferrule's names, whether they come from a checkpoint or from codec.cpp's converter."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.graph.ops import Weight
from ferrule.layers.derived import Derived, decoded

# Regular expressions and their replacements, applied in turn. None drops the tensor.
Renames = Mapping[str, str | Callable[[re.Match[str]], str] | None]

_COMMON: Renames = {r"^lm\.": None, r"\.w$": ".weight", r"\.b$": ".bias"}  # codec.cpp may pack a language model too
_DIRECTION = re.compile(r"(?P<layer>.*)\.(weight_v|parametrizations\.weight\.original1)")

# For the layers that several families share
SEANET: Renames = {r"(\.conv)+\.(weight|bias)$": r".\2", r"\.(inited|cluster_size|embed_avg)$": None}
TRANSFORMER: Renames = {
    r"\.(input_layernorm|inln|att_norm)\.": ".norm1.",
    r"\.(post_attention_layernorm|paln|ffn_norm)\.": ".norm2.",
    r"\.(self_attn_layer_scale\.scale|sa_ls\.scale|layer_scale_1\.scale|ls1)$": ".scale1.weight",
    r"\.(mlp_layer_scale\.scale|mlp_ls\.scale|layer_scale_2\.scale|ls2)$": ".scale2.weight",
    r"\.(self_attn|attn)\.([qkv])_proj\.": r".\2.",
    r"\.(self_attn|attn|att)\.(in_proj|in_projs\.0|qkv|c_attn)\.": ".qkv.",
    r"\.(self_attn|attn|att)\.(o_proj|out_proj|out_projs\.0|out|c_proj)\.": ".out.",
    r"\.((mlp|ffn)\.fc1|linear1|ffn\.0|pwconv1)\.": ".up.",
    r"\.((mlp|ffn)\.fc2|linear2|ffn\.2|pwconv2)\.": ".down.",
}
CODEBOOKS: Renames = {
    r"\.codebook_norm$": None,
    r"\._?codebook(\.weight|\.embed)?$": ".entries",
    r"^(quantizer\..*)\.(in|out)_proj\.": r"\1.\2.",
}


def canonical(tensors: Mapping[str, Weight], renames: Renames) -> dict[str, Weight]:
    result: dict[str, Weight] = {}
    for original, tensor in _weight_norms_folded(tensors).items():
        name = original
        for pattern, replacement in (*_COMMON.items(), *renames.items()):
            if replacement is not None:
                name = re.sub(pattern, replacement, name)
            elif re.search(pattern, name):
                break
        else:
            if result.setdefault(name, tensor) is not tensor:
                raise Error(f"The tensors {result[name].name!r} and {original!r} stand for the same weights.")
    return result


def _weight_norms_folded(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    result = dict(tensors)
    for name, direction in tensors.items():
        if found := _DIRECTION.fullmatch(name):
            length = result.pop(name[:-1] + ("g" if name.endswith("v") else "0"), None)
            if not length or length.shape != (*direction.shape[:1], *[1] * (len(direction.shape) - 1)):
                raise Error(f"The checkpoint has {name}, but not the lengths that go with it.")
            del result[name]
            result[f"{found['layer']}.weight"] = Derived(name, direction.shape, partial(_folded, direction, length))
    return result


def _folded(direction: Weight, length: Weight) -> NDArray[np.float32]:
    values = decoded(direction)
    norms = np.sqrt(np.square(values, dtype=np.float64).sum(axis=tuple(range(1, values.ndim)), keepdims=True))
    return values * (decoded(length) / np.maximum(norms, 1e-30)).astype(np.float32)
