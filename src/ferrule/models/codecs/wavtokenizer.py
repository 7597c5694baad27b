"""WavTokenizer: EnCodec's encoder without its causality, one codebook, and a decoder of ConvNeXt blocks."""

import math
from typing import Any

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers import seanet, vocos
from ferrule.layers.activations import gelu
from ferrule.layers.basic import scaled
from ferrule.layers.chain import Chain, signal
from ferrule.layers.codebooks import Quantizer, plain_codebooks
from ferrule.layers.codec_transformer import Attending, feed_forward
from ferrule.layers.convolution import CENTRED, Padding, convolve, depthwise, group_norm
from ferrule.layers.derived import constant
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import CODEBOOKS, SEANET, TRANSFORMER, Renames


def _adaptive_norm(weights: Weights, x: Tensor, epsilon: float) -> Tensor:
    """The file has a gain and a bias for each of several bandwidths, and only the first was trained."""
    width = x.shape[-1]
    tables = (
        weights.values(name, weights.count(name, width), width) for name in ("norm.scale.weight", "norm.shift.weight")
    )
    gain, bias = (build.parameter(constant(table[0]), width) for table in tables)
    return build.add(build.norm(x, gain, epsilon, centred=True), bias)


def forward(settings: Settings, weights: Weights) -> CodecModel:
    groups, epsilon = settings.count("norm_groups", vocos.GROUPS), settings.number("norm_eps", vocos.EPSILON)
    down, up, encoder = weights.within("encoder"), weights.within("decoder"), Chain()
    size = weights.find("quantizer.0.entries").shape[0] or 1
    width, hop = weights.count("quantizer.0.entries", size), math.prod(seanet.strides(down))
    latents = seanet.encode(down, encoder, 1, width, Padding(causal=False, edges="reflect"))

    x = convolve(up, "embed", signal(1, width), up.count("embed.bias"), CENTRED)
    for block in (up.within(f"pos_net.{index}") for index in range(5)):
        if "q.weight" in block:
            x = build.add(x, Attending(heads=1)(block, group_norm(block, "norm", x, groups, epsilon)))
        else:
            x = vocos.resnet_block(block, x, groups, epsilon)
    x = _adaptive_norm(up, group_norm(up, "pos_net.5", x, groups, epsilon), epsilon)
    for index in up.layers("convnext.{}.dwconv.weight"):
        block = up.within(f"convnext.{index}")
        mixed = _adaptive_norm(block, depthwise(block, "dwconv", x, CENTRED), epsilon)
        x = build.add(x, scaled(block, "gamma", feed_forward(block, mixed, gelu)))

    quantizer = Quantizer(plain_codebooks(weights.within("quantizer"), 1, size, width))
    decoder = vocos.to_audio(up, x, hop, epsilon)
    return CodecModel(settings.count("sample_rate"), hop, width, encoder.end(latents), [quantizer], decoder)


def import_metadata(config: Config) -> dict[str, Any]:
    plain = {"use_causal_conv": False, "pad_mode": "reflect", "norm_type": "weight_norm", "num_residual_layers": 1}
    for key, value in plain.items():
        require(config, key, value)
    return {
        "codec.sample_rate": setting(config, "sampling_rate", int),
        "codec.norm_groups": setting(config, "decoder_attention_num_groups", int, vocos.GROUPS),
        "codec.norm_eps": setting(config, "norm_eps", float, vocos.EPSILON),
    }


_RENAMES: Renames = {
    r"^(wt|dec\.feat)\.|\.window$": None,
    r"^(encoder_model\.encoder\.layers|enc\.model)\.": "encoder.",
    r"^(encoder_model\.quantizer|vq\.vq\.layers\.0)\.": "quantizer.0.",
    r"^(backbone|dec\.bb)\.": "decoder.",
    r"^(head\.linear|dec\.head\.out)\.": "decoder.head.",
    r"\.(final_layer_norm|fln)\.": ".last_norm.",
    r"\.cnx\.": ".convnext.",
    r"\.proj_out\.": ".out.",
    r"\.gamma$": ".gamma.weight",
    **SEANET,
    **TRANSFORMER,
    **CODEBOOKS,
}

FAMILY = CodecFamily("wavtokenizer_large", ("wavtokenizer",), import_metadata, _RENAMES, forward, ("quantizer.*",))
