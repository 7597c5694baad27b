"""Giving a checkpoint's tensors their GGUF names and forms."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from ferrule.base.errors import Error
from ferrule.layers.attention import head_width
from ferrule.layers.settings import ModelSettings
from ferrule.models.lazy import LazyTensor, Tensors

# A checkpoint's name -> GGUF's, or None to drop it. {} stands for a number, and .weight or .bias is left out.
Names: TypeAlias = Mapping[str, str | None]

_WRAPPERS = "base_model", "model", "language_model", "text_model", "transformer", "bert"
# The other senses of a multimodal model, and heads that serve only training or guessing ahead.
_OTHER_PARTS = re.compile(r"visual\.|(embed_)?(vision|audio)|multi_modal_projector\.|connector\.|mtp\.|cls\.")
_NUMBER = re.compile(r"(?a)(?<=\.)\d{1,9}(?=\.)")
_ENDINGS = {".gamma": ".weight", ".beta": ".bias"}


def in_layers(names: Names, prefix: str = "layers") -> Names:
    return {f"{prefix}.{{}}.{name}": target and f"blk.{{}}.{target}" for name, target in names.items()}


def expert_names(block: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Names:
    """A checkpoint has a tensor for each expert, or one for all."""
    parts = {gate: "gate", up: "up", down: "down"}
    apart = {f"{block}.{{}}.{name}": f"ffn_{part}_exps.{{}}" for name, part in parts.items()}
    together = {f"{block}.gate_up_proj": "ffn_gate_up_exps.weight", f"{block}.down_proj": "ffn_down_exps.weight"}
    return in_layers(apart | together)


DECODER_NAMES: Names = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    **in_layers(
        {
            "input_layernorm": "attn_norm",
            "self_attn.q_proj": "attn_q",
            "self_attn.k_proj": "attn_k",
            "self_attn.v_proj": "attn_v",
            "self_attn.o_proj": "attn_output",
            "self_attn.q_norm": "attn_q_norm",
            "self_attn.k_norm": "attn_k_norm",
            "self_attn.rotary_emb.inv_freq": None,
            "post_attention_layernorm": "ffn_norm",
            "mlp.gate_proj": "ffn_gate",
            "mlp.up_proj": "ffn_up",
            "mlp.down_proj": "ffn_down",
            "mlp.gate": "ffn_gate_inp",
        }
    ),
}


def renamed(tensors: Tensors, names: Names, model_types: Iterable[str] = ()) -> Tensors:
    """Names may lie under the usual wrappers, and under a model's own type, as an encoder's do beside its head."""
    result, wrappers = {}, re.compile(rf"^(?:(?:{'|'.join(map(re.escape, (*_WRAPPERS, *model_types)))})\.)+")
    for name, tensor in tensors.items():
        own = wrappers.sub("", name)
        stem, ending = re.match(r"(?s)(.*?)(\.weight|\.bias|\.gamma|\.beta|)$", own).groups()  # type: ignore[union-attr]
        if _OTHER_PARTS.match(own):
            continue
        if (pattern := _NUMBER.sub("{}", stem)) not in names:
            raise Error(f"The checkpoint has a tensor {name!r} that its architecture does not explain.")
        if target := names[pattern]:
            target = target.format(*_NUMBER.findall(stem))
            result[target if target.endswith((".weight", ".bias")) else target + _ENDINGS.get(ending, ending)] = tensor
    return result


def stacked_experts(tensors: Tensors) -> Tensors:
    """One tensor each for all the experts' gates, ups and downs."""
    result, apart = Tensors(), defaultdict[str, dict[int, LazyTensor]](dict)
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*_exps)\.(\d+)\.weight", name):
            apart[f"{found[1]}.weight"][int(found[2])] = tensor
        elif "gate_up_exps" in name and len(tensor.shape) > 1:
            half = tensor.shape[1] // 2
            for part, rows in (("gate", slice(half)), ("up", slice(half, None))):
                result[name.replace("gate_up", part)] = tensor.expert_rows(rows)
        else:
            result[name] = tensor
    for name, parts in apart.items():
        if parts.keys() != set(range(len(parts))) or len({part.shape for part in parts.values()}) > 1:
            raise Error(f"The checkpoint lacks an expert of {name}, or their shapes differ. Download it again.")
        result[name] = LazyTensor.stacked([parts[number] for number in range(len(parts))])
    return result


def changed(tensors: Tensors, pattern: str, change: Callable[[LazyTensor], LazyTensor]) -> Tensors:
    """Those whose names hold the pattern."""
    return {name: change(tensor) if re.search(pattern, name) else tensor for name, tensor in tensors.items()}


def plus_one(gain: LazyTensor) -> LazyTensor:
    """Some checkpoints hold a norm's gain less 1."""
    return gain.map(lambda values: values.astype(np.float32) + 1)


def interleave_pairs(settings: ModelSettings, tensors: Tensors) -> Tensors:
    """Reorder each head's rows so that the two of a rotary pair, half a head apart, become neighbours."""
    width = head_width(settings, "key")
    settings.require("rope.dimension_count", width)

    def interleaved(tensor: LazyTensor) -> LazyTensor:
        if tensor.shape[0] % width or width % 2:
            raise Error(f"A projection of {tensor.shape[0]} rows is not made of rotary heads of {width}.")
        return tensor.take(np.arange(tensor.shape[0]).reshape(-1, 2, width // 2).swapaxes(1, 2).ravel())

    return changed(tensors, r"\.attn_[qk]\.", interleaved)
