"""The decoder of XCodec2: one codebook of scalar levels, and a transformer that sees the whole clip."""

import math
from typing import Any

import numpy as np

from ferrule.graph.nodes import Graph
from ferrule.layers import vocos
from ferrule.layers.activations import silu
from ferrule.layers.basic import linear, rms_norm
from ferrule.layers.chain import signal
from ferrule.layers.codebooks import Codebook, Quantizer, Space
from ferrule.layers.codec_transformer import Attending, transformer
from ferrule.layers.convolution import CENTRED, convolve
from ferrule.layers.derived import constant
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting, setting_list
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import TRANSFORMER, Renames

_MOST_ENTRIES = 1 << 20


def forward(settings: Settings, weights: Weights) -> CodecModel:
    own = Settings(settings.file, settings.file.value("general.architecture", str))
    levels = own.counts("levels", [4] * 8)
    if min(levels) < 2 or math.prod(levels) > _MOST_ENTRIES:
        raise settings.refuse(f"its levels {levels} must each be at least 2, and give at most {_MOST_ENTRIES:,} codes")
    halves = np.array(levels) // 2
    digits = np.stack(np.unravel_index(np.arange(math.prod(levels)), levels, order="F"), axis=1)
    width, hop = weights.count("quantizer.out.bias"), settings.count("hop_size")
    space = Space(None, Graph(linear(weights, "quantizer.out", signal(1, len(levels)), width)))
    quantizer = Quantizer([Codebook(constant(((digits - halves) / halves).astype(np.float32)))], space)

    up = weights.within("decoder")
    x = linear(up, "fc", signal(1, width), up.count("fc.bias"))
    x = convolve(up, "embed", x, x.size, CENTRED)
    for index in range(2):
        x = vocos.resnet_block(up.within(f"prior.{index}"), x)
    # It was trained with rotary angles that follow the head and not the position, and those cancel out.
    attend, epsilon = Attending(own.count("num_heads")), own.number("norm_eps", 1e-6)
    x = transformer(up.within("transformer"), x, attend, epsilon, silu, rms_norm, layers=own.count("num_layers"))
    for index in range(2):
        x = vocos.resnet_block(up.within(f"post.{index}"), x)
    return CodecModel(settings.count("sample_rate"), hop, width, [], [quantizer], vocos.to_audio(up, x, hop))


def metadata(config: Config, architecture: str, input_rate: int, output_rate: int) -> dict[str, Any]:
    require(config, "hidden_act", "silu")
    return {
        "codec.sample_rate": output_rate,
        "codec.hop_size": math.prod(setting_list(config, "downsampling_ratios")) * output_rate // input_rate,
        f"{architecture}.levels": setting_list(config, "quantization_levels"),
        f"{architecture}.num_layers": setting(config, "num_hidden_layers", int),
        f"{architecture}.num_heads": setting(config, "num_attention_heads", int),
        f"{architecture}.norm_eps": setting(config, "rms_norm_eps", float, 1e-6),
    }


def import_metadata(config: Config) -> dict[str, Any]:
    rate = setting(config, "sampling_rate", int)
    return metadata(config, "xcodec2", rate, rate)


RENAMES: Renames = {
    r"^(acoustic_decoder|xcodec2\.decode|neucodec\.decode)\.": "decoder.",
    r"^(quantizer|decoder\.quant)\.project_out\.": "quantizer.out.",
    r"^(?!decoder\.|quantizer\.out\.)|\.(codebook|window)$": None,  # the encoder, and tables that are computed
    r"\.fc_post_a\.": ".fc.",
    r"_net\.": ".",
    r"^decoder\.layers\.": "decoder.transformer.",
    r"^decoder\.(norm|final_ln)\.": "decoder.last_norm.",
    r"\.head\.(linear|out)\.": ".head.",
    **TRANSFORMER,
}

FAMILY = CodecFamily("xcodec2", ("xcodec2",), import_metadata, RENAMES, forward)
