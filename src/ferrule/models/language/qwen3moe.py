"""Qwen3 with experts."""

from functools import partial
from typing import Any

from ferrule.layers import feed_forward
from ferrule.layers.settings import ModelSettings
from ferrule.models.checkpoint import Config, require
from ferrule.models.family import LanguageFamily
from ferrule.models.language import qwen2, qwen3
from ferrule.models.lazy import LazyTensor, Tensors
from ferrule.models.settings_import import decoder_settings, expert_settings, window_settings
from ferrule.models.tensor_import import DECODER_NAMES, changed, expert_names


def checkpoint_settings(config: Config) -> dict[str, Any]:
    require(config, "decoder_sparse_step", 1)
    require(config, "mlp_only_layers", [])
    return decoder_settings(config) | window_settings(config) | expert_settings(config)


def arrange(settings: ModelSettings, tensors: Tensors) -> Tensors:
    """Qwen3-VL's checkpoints have each expert as [in, out]."""

    def upright(given: int, matrices: LazyTensor) -> LazyTensor:
        return matrices if matrices.shape[-1] == given else matrices.transposed()

    tensors = changed(tensors, r"gate_up_exps\.weight", partial(upright, settings.width))
    return changed(tensors, r"down_exps\.weight", partial(upright, settings.count("expert_feed_forward_length")))


FAMILY = LanguageFamily(
    "qwen3moe",
    partial(qwen3.forward, block=feed_forward.experts),
    {"qwen3_moe": qwen2.DEFAULTS | {"norm_topk_prob": False}, "qwen3_vl_moe_text": qwen2.DEFAULTS},
    checkpoint_settings,
    {**DECODER_NAMES, **expert_names("mlp.experts")},
    arrange,
    other_architectures=("qwen3vlmoe",),
)
