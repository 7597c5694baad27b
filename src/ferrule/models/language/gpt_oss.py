"""gpt-oss: experts, a window in every other layer, and attention sinks."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.graph.expression import Expression, maximum
from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.activations import sigmoid
from ferrule.layers.attention import self_attention
from ferrule.layers.rotary import rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import decoder
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require
from ferrule.models.family import LanguageFamily
from ferrule.models.lazy import LazyTensor, Packed, Tensors
from ferrule.models.settings_import import all_but_every, decoder_settings, expert_settings, window_settings
from ferrule.models.tensor_import import DECODER_NAMES, changed, expert_names, in_layers

_LIMIT, _SHARPNESS = 7.0, 1.702


def _gating(gate: Expression, up: Expression) -> Expression:
    gate, up = (-maximum(-_LIMIT, -each) for each in (gate, maximum(-_LIMIT, up)))
    return gate * sigmoid(gate * _SHARPNESS) * (up + 1.0)


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    attend = partial(self_attention, rope=rotary(settings, weights, truncate=False), window_period=2, sinks=True)
    experts = partial(feed_forward.experts, gating=_gating)
    return decoder(settings, weights, attend, experts, second_norm="post_attention_norm")


def checkpoint_settings(config: Config) -> dict[str, Any]:
    require(config, "swiglu_limit", _LIMIT)
    require(config, "swiglu_alpha", _SHARPNESS)
    return decoder_settings(config) | window_settings(config, all_but_every(config, 2)) | expert_settings(config)


def arrange(settings: ModelSettings, tensors: Tensors) -> Tensors:
    """Experts are [in, out] in floats, or [out, in] in MXFP4. The gate's rows alternate with the up's."""
    tensors, result = changed(tensors, r"_exps\.weight", lambda matrices: matrices.transposed()), Tensors()
    for name, tensor in tensors.items():
        if name.endswith(".blocks"):
            tensor = _mxfp4(tensor, tensors.get(name.replace(".blocks", ".scales")))
            name = name.replace(".blocks", ".weight")
        if "gate_up" in name and not name.endswith(".scales"):
            result |= {
                name.replace("gate_up", part): tensor.expert_rows(slice(i, None, 2))
                for i, part in enumerate(("gate", "up"))
            }
        elif not name.endswith(".scales"):
            result[name] = tensor
    return result


def mxfp4_blocks(scales: NDArray[np.uint8], pairs: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """In the checkpoint a byte holds two neighbours, and in GGUF two weights that are half a block apart."""
    first, second, out = pairs[..., :8], pairs[..., 8:], np.empty((*pairs.shape[:-1], 17), np.uint8)
    out[..., 0], out[..., 1::2], out[..., 2::2] = scales, first & 15 | second << 4, first >> 4 | second & 240
    return out


def _mxfp4(blocks: LazyTensor, scales: LazyTensor | None) -> LazyTensor:
    if not scales or len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
        raise Error("The checkpoint's MXFP4 blocks and their scales do not fit each other. Download it again.")

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        out = mxfp4_blocks(scales.read(start, stop), blocks.read(start, stop))
        return out.reshape(*out.shape[:2], -1)

    return Packed.holding(LazyTensor((*blocks.shape[:2], blocks.shape[2] * 17), read), TENSOR_TYPES["MXFP4"])


_LAYER = {
    "self_attn.sinks": "attn_sinks.weight",
    "post_attention_layernorm": "post_attention_norm",
    "mlp.router": "ffn_gate_inp",
    **{
        f"mlp.experts.{part}_proj_{ending}": f"ffn_{part}_exps.{ending}"
        for part in ("gate_up", "down")
        for ending in ("bias", "blocks", "scales")
    },
}
_NAMES = {**DECODER_NAMES, **in_layers(_LAYER), **expert_names("mlp.experts")}
_DEFAULTS = {"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150000.0, "sliding_window": 128}
FAMILY = LanguageFamily("gpt-oss", forward, {"gpt_oss": _DEFAULTS}, checkpoint_settings, _NAMES, arrange, packed=True)
