"""Kyutai's Mimi: SEANet and a windowed transformer at 25 Hz, then frames at 12.5 Hz."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Weight
from ferrule.layers import seanet
from ferrule.layers.chain import Chain, Link, signal
from ferrule.layers.codebooks import Quantizer, Space, plain_codebooks
from ferrule.layers.codec_transformer import Attending, transformer
from ferrule.layers.convolution import CAUSAL, Padding, convolve, upsample_depthwise
from ferrule.layers.derived import Derived, decoded
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import CODEBOOKS, SEANET, TRANSFORMER, Renames
from ferrule.models.rope_import import plain_rope_base

Transform = Callable[[Weights, Tensor], Tensor]


def encoder(weights: Weights, transform: Transform, width: int, latent_width: int, stride: int) -> list[Link]:
    chain = Chain()
    x = chain.cut(seanet.encode(weights.within("encoder"), chain, 1, width, CAUSAL))
    x = chain.cut(transform(weights.within("encoder_transformer"), x), stride)
    return chain.end(
        convolve(weights, "downsample", x, latent_width, Padding(causal=True, edges="repeat"), stride=stride)
    )


def decoder(weights: Weights, transform: Transform, latents: Tensor, stride: int) -> list[Link]:
    chain = Chain()
    x = transform(
        weights.within("decoder_transformer"), chain.cut(upsample_depthwise(weights, "upsample", latents, stride))
    )
    return chain.end(seanet.decode(weights.within("decoder"), chain, x, 1, CAUSAL))


def forward(settings: Settings, weights: Weights) -> CodecModel:
    width, size, inner = (settings.count(name) for name in ("latent_dim", "codebook_size", "codebook_dim"))
    settings.require("rope_scaling_factor", 1.0)
    window, base = settings.count("sliding_window", 250), settings.number("rope_theta", 10000.0)
    transform = partial(
        transformer,
        attend=Attending(settings.count("num_attention_heads"), window, base),
        epsilon=settings.number("norm_eps", 1e-5),
        layers=settings.count("num_hidden_layers"),
    )
    semantic = settings.count("num_semantic_quantizers", 1)
    counts = {"semantic": semantic, "acoustic": settings.count("n_q") - semantic}
    parts = ((weights.within(name), count) for name, count in counts.items() if count > 0)
    return CodecModel(
        sample_rate=settings.count("sample_rate"),
        hop=2 * math.prod(seanet.strides(weights.within("encoder"))),
        latent_width=width,
        encoder=encoder(weights, transform, width, width, stride=2),
        quantizers=[Quantizer(plain_codebooks(own, n, size, inner), Space.of(own, width, inner)) for own, n in parts],
        decoder=decoder(weights, transform, signal(1, width), stride=2),
    )


def require_plain_layers(config: Config) -> None:
    causal = {"use_causal_conv": True, "pad_mode": "constant", "trim_right_ratio": 1}
    for key, value in (causal | {"num_residual_layers": 1, "audio_channels": 1, "normalize": False}).items():
        require(config, key, value)


def import_metadata(config: Config) -> dict[str, Any]:
    require_plain_layers(config)
    require(config, "hidden_act", "gelu")
    same = "codebook_size codebook_dim num_hidden_layers num_attention_heads sliding_window num_semantic_quantizers"
    return {f"codec.{key}": setting(config, key, int) for key in same.split()} | {
        "codec.sample_rate": setting(config, "sampling_rate", int),
        "codec.n_q": setting(config, "num_quantizers", int, 32),
        "codec.latent_dim": setting(config, "hidden_size", int),
        "codec.norm_eps": setting(config, "norm_eps", float, 1e-5),
        "codec.rope_theta": plain_rope_base(config),
    }


def _with_entries(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """A checkpoint holds each codebook as the sums and the sizes of its clusters."""

    def means(sums: Weight, sizes: Weight) -> NDArray[np.float32]:
        return decoded(sums) / decoded(sizes).clip(min=1e-5)[:, None]

    result = dict(tensors)
    for name in filter(lambda name: name.endswith(".embed_sum"), tensors):
        sums, sizes = result.pop(name), result.pop(name.replace("embed_sum", "cluster_usage"), None)
        if not sizes or len(sums.shape) != 2 or sizes.shape != sums.shape[:1]:
            raise Error(f"The checkpoint has {name}, but not the cluster_usage that goes with it.")
        result[name.removesuffix("_sum")] = Derived(name, sums.shape, partial(means, sums, sizes))
    return result


LAYER_RENAMES: Renames = {
    r"^(encoder|decoder)\.(?=\1_|(up|down)sample)": "",
    r"^(encoder|decoder)(_seanet)?\.layers\.": r"\1.",
    r"_transformer\.layers\.": "_transformer.",
    r"^enc\.l": "encoder.",
    r"^dec\.l": "decoder.",
    r"^etr\.l": "encoder_transformer.",
    r"^dtr\.l": "decoder_transformer.",
    **SEANET,
    **TRANSFORMER,
}
_RENAMES: Renames = {
    r"^(dec\.transformer|up\.r\d|mimi)\.|\.cb\.|\.initialized$": None,  # copies, and statistics of the training
    r"^(q\.s|quantizer\.semantic_residual_vector_quantizer)\.(layers\.)?": "semantic.",
    r"^(q\.a|quantizer\.acoustic_residual_vector_quantizer)\.(layers\.)?": "acoustic.",
    r"\.(ip|input_proj)\.": ".in.",
    r"\.(op|output_proj)\.": ".out.",
    r"^dn\.cv\.": "downsample.",
    r"^up\.cv\.": "upsample.",
    **LAYER_RENAMES,
    **CODEBOOKS,
}
# The first eight codebooks, and the convolutions whose rounding costs the most for their size
_PRECISE = (
    "semantic.*",
    "acoustic.[0-6].*",
    "acoustic.[io]*",
    "downsample.*",
    "*.block.*",
    "*coder.[35689].*",
    "*coder.1[14].*",
)

FAMILY = CodecFamily("mimi", ("mimi",), import_metadata, _RENAMES, forward, _PRECISE, _with_entries)
