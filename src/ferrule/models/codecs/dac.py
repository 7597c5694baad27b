"""The Descript Audio Codec."""

import math
from typing import Any

from ferrule.layers import snake_net
from ferrule.layers.chain import Chain, signal
from ferrule.layers.codebooks import Quantizer, projected_codebooks
from ferrule.layers.convolution import CENTRED, convolve
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, setting
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import CODEBOOKS, Renames


def forward(settings: Settings, weights: Weights) -> CodecModel:
    down, up, encoder, decoder = weights.within("encoder"), weights.within("decoder"), Chain(), Chain()
    width, hop = down.count("last.bias"), math.prod(snake_net.strides(down))
    latents = convolve(down, "last", snake_net.snake(down, "snake", snake_net.descend(down, encoder)), width, CENTRED)
    x = convolve(up, "first", signal(1, width), up.count("first.bias"), CENTRED)
    audio = snake_net.ascend(up, decoder, x, short=True)
    sizes = settings.count("codebook_size"), width, settings.count("codebook_dim")
    quantizer = Quantizer(projected_codebooks(weights.within("quantizer"), [1] * settings.count("n_q"), *sizes))
    rate = settings.count("sample_rate")
    return CodecModel(rate, hop, width, encoder.end(latents), [quantizer], decoder.end(audio), padded_to=hop)


def import_metadata(config: Config) -> dict[str, Any]:
    keys = {
        "sample_rate": "sampling_rate",
        "n_q": "n_codebooks",
        "codebook_size": "codebook_size",
        "codebook_dim": "codebook_dim",
    }
    return {f"codec.{key}": setting(config, name, int) for key, name in keys.items()}


_RENAMES: Renames = {
    # codec.cpp's, to transformers'
    r"^enc\.block\.": "encoder.",
    r"^dec\.model\.": "decoder.",
    r"^(\w+coder)\.0\.": r"\1.conv1.",
    r"^(\w+coder)\.5\.": r"\1.snake1.",
    r"^(\w+coder)\.6\.": r"\1.conv2.",
    r"^(\w+coder)\.([1-4])\.block\.": lambda m: f"{m[1]}.block.{int(m[2]) - 1}.",
    # and those to Ferrule's
    r"^(vq\.q|quantizer\.quantizers\.)": "quantizer.",
    r"coder\.conv1\.": "coder.first.",
    r"coder\.conv2\.": "coder.last.",
    r"(coder|block\.\d+)\.snake1\.": r"\1.snake.",
    r"(block\.\d+)\.conv(_t)?1\.": r"\1.resample.",
    r"\.res_unit(\d)\.": lambda m: f".unit{int(m[1]) - 1}.",
    r"\.block\.": ".",
    **CODEBOOKS,
}

FAMILY = CodecFamily("dac", ("dac",), import_metadata, _RENAMES, forward, ("quantizer.*",))
