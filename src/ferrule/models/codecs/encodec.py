"""Meta's EnCodec: SEANet with an LSTM. The 24 kHz model is causal; the 48 kHz one works on chunks of stereo."""

import math
from typing import Any

from ferrule.base.errors import Error
from ferrule.graph.nodes import Graph
from ferrule.layers import seanet
from ferrule.layers.chain import Chain, Chunks, Link, Uncut, signal
from ferrule.layers.codebooks import Quantizer, plain_codebooks
from ferrule.layers.convolution import Padding
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import CODEBOOKS, SEANET, Renames


def forward(settings: Settings, weights: Weights) -> CodecModel:
    width, channels = settings.count("latent_dim"), settings.count("channels", most=2)
    hop, chunked = math.prod(seanet.strides(weights.within("encoder"))), settings.flag("chunked", False)
    if chunked == ("encoder.0.norm.weight" not in weights):
        raise settings.refuse("chunks and norms over time must go together, as in the published models")
    padding = Padding(causal=not chunked, edges="reflect")
    chains = (Uncut(), Uncut()) if chunked else (Chain(), Chain())
    latents = seanet.encode(weights.within("encoder"), chains[0], channels, width, padding)
    audio = seanet.decode(weights.within("decoder"), chains[1], signal(1, width), channels, padding)
    encoder: list[Link] = chains[0].end(latents)
    decoder: list[Link] = chains[1].end(audio)
    if chunked:
        length = settings.count("chunk_length")
        stride = settings.count("chunk_stride", most=length)
        if length % hop or length - stride > length // 2:
            raise settings.refuse("a chunk must be whole frames, and overlap the next by at most half")
        encoder = [Chunks(Graph(latents), length, stride, hop, channels, decodes=False)]
        decoder = [Chunks(Graph(audio), length, stride, hop, channels, decodes=True)]
    count = len(weights.layers("quantizer.{}.entries")) or 1
    quantizer = Quantizer(plain_codebooks(weights.within("quantizer"), count, settings.count("codebook_size"), width))
    return CodecModel(settings.count("sample_rate"), hop, width + chunked, encoder, [quantizer], decoder, channels)


def import_metadata(config: Config) -> dict[str, Any]:
    rate, chunked = setting(config, "sampling_rate", int), config.get("chunk_length_s") is not None
    variant = {"normalize": chunked, "use_causal_conv": not chunked}
    for key, value in (variant | {"pad_mode": "reflect", "trim_right_ratio": 1, "num_residual_layers": 1}).items():
        require(config, key, value)
    metadata = {
        "codec.sample_rate": rate,
        "codec.channels": setting(config, "audio_channels", int, 1),
        "codec.latent_dim": setting(config, "hidden_size", int),
        "codec.codebook_size": setting(config, "codebook_size", int),
        "codec.chunked": chunked,
    }
    if chunked:
        length, overlap = int(setting(config, "chunk_length_s", float) * rate), setting(config, "overlap", float)
        if overlap >= 1:
            raise Error(f"config.json must give overlap as a fraction of a chunk, not {overlap}.")
        metadata |= {"codec.chunk_length": length, "codec.chunk_stride": int((1 - overlap) * length)}
    return metadata


_RENAMES: Renames = {r"\.layers\.": ".", **SEANET, **CODEBOOKS}

FAMILY = CodecFamily("encodec", ("encodec",), import_metadata, _RENAMES, forward, ("quantizer.[0-7].entries",))
