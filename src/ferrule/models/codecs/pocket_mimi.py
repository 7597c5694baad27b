"""Pocket TTS's Mimi: smaller, with its transformer at 200 Hz, and continuous latents in place of codes."""

import math
from functools import partial
from typing import Any

from ferrule.layers import seanet
from ferrule.layers.activations import gelu, gelu_tanh
from ferrule.layers.basic import linear
from ferrule.layers.chain import signal
from ferrule.layers.codec_transformer import Attending, transformer
from ferrule.layers.convolution import stride_of
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import Renames
from ferrule.models.codecs import mimi
from ferrule.models.rope_import import plain_rope_base


def forward(settings: Settings, weights: Weights) -> CodecModel:
    own = Settings(settings.file, "pocket_mimi")
    width, latent_width = own.count("outer_dim"), settings.count("latent_dim")
    # The defaults are the original model's, as codec.cpp keeps it. transformers pairs the channels in another way.
    rope = own.number("tf_max_period"), own.flag("tf_interleaved", True)
    transform = partial(
        transformer,
        attend=Attending(own.count("tf_heads"), own.count("tf_context"), *rope),
        epsilon=own.number("tf_norm_eps", 1e-5),
        activation=gelu_tanh if own.flag("tf_gelu_tanh", False) else gelu,
        layers=own.count("tf_layers"),
    )
    stride = stride_of(weights, "downsample", width * latent_width)
    return CodecModel(
        sample_rate=settings.count("sample_rate"),
        hop=stride * math.prod(seanet.strides(weights.within("encoder"))),
        latent_width=latent_width,
        encoder=mimi.encoder(weights, transform, width, latent_width, stride),
        quantizers=[],
        decoder=mimi.decoder(
            weights, transform, linear(weights, "latent_proj", signal(1, latent_width), width), stride
        ),
    )


def import_metadata(config: Config) -> dict[str, Any]:
    mimi.require_plain_layers(config)
    require(config, "hidden_act", "gelu_pytorch_tanh", "gelu")
    return {
        "codec.sample_rate": setting(config, "sampling_rate", int),
        "codec.latent_dim": setting(config, "latent_dim", int),
        "pocket_mimi.outer_dim": setting(config, "hidden_size", int),
        "pocket_mimi.tf_layers": setting(config, "num_hidden_layers", int),
        "pocket_mimi.tf_heads": setting(config, "num_attention_heads", int),
        "pocket_mimi.tf_context": setting(config, "sliding_window", int),
        "pocket_mimi.tf_max_period": plain_rope_base(config),
        "pocket_mimi.tf_norm_eps": setting(config, "norm_eps", float, 1e-5),
        "pocket_mimi.tf_interleaved": False,
        "pocket_mimi.tf_gelu_tanh": config.get("hidden_act") != "gelu",
    }


_RENAMES: Renames = {
    r"^pocket_mimi\.": "",
    r"^quant\.out_proj\.": "latent_proj.",
    r"^(enc|dec)\.r(\d)\.c([12])": lambda m: (
        f"{m[1]}.l{3 * int(m[2]) + (1 if m[1] == 'enc' else 3)}.block.{2 * int(m[3]) - 1}"
    ),
    **mimi.LAYER_RENAMES,
}

FAMILY = CodecFamily("pocket_mimi", ("pocket_tts_audio_tokenizer",), import_metadata, _RENAMES, forward)
