"""MOSS-Audio-Tokenizer: causal transformers with no convolutions. Between them, steps are joined or split as patches.

Stereo is one stream of samples, left and right in turn.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.graph.nodes import Graph, Tensor
from ferrule.layers.basic import linear
from ferrule.layers.chain import Link, OnHost, signal
from ferrule.layers.codebooks import Quantizer, projected_codebooks
from ferrule.layers.codec_transformer import Attending, transformer
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import CODEBOOKS, TRANSFORMER, Renames


class _Module(NamedTuple):
    """A patch, or else a transformer. The fields are the names of the metadata's lists."""

    patch_sizes: int
    out_dims: int
    d_models: int
    n_heads: int
    n_layers: int
    context_durations: float
    max_periods: float


def _modules(settings: Settings) -> list[_Module]:
    columns = [settings.numbers(name) for name in _Module._fields]
    modules = [_Module(*row) for row in zip(*columns, strict=False)]
    whole = all(type(number) is int for module in modules for number in module[:5])
    if not whole or {*map(len, columns)} != {len(modules)} or not all(each[0] or all(each[1:]) for each in modules):
        raise settings.refuse(f"the lists under {settings.prefix} do not describe patches and transformers")
    return modules


def _transposed(rows: int, values: NDArray[np.float32]) -> NDArray[np.float32]:
    return values.reshape(len(values), rows, -1).swapaxes(1, 2)


def _projected(weights: Weights, name: str, x: Tensor, width: int) -> Tensor:
    return linear(weights, name, x, width) if width != x.size or f"{name}.weight" in weights else x


def _links(weights: Weights, modules: list[_Module], width: int, rate: float, *, joins: bool) -> tuple[list[Link], int]:
    """From steps of that width, at that rate. Also gives the width that they end with."""
    links: list[Link] = []
    for index, (patch, out_width, inner, heads, layers, seconds, base) in enumerate(modules):
        if patch and joins:  # a patch is [channel, step]
            links.append(OnHost(partial(_transposed, patch), patch * width))
            width, rate = width * patch, rate / patch
        elif patch:
            if width % patch:
                raise Error(f"{weights.file.path} cannot run: {width} channels do not split into {patch} steps.")
            links.append(OnHost(partial(_transposed, width // patch), width))
            width, rate = width // patch, rate * patch
        else:
            own, attend = weights.within(f"{index}"), Attending(heads, max(round(seconds * rate), 1), base, True)
            x = transformer(own, _projected(own, "input_proj", signal(1, width), inner), attend, layers=layers)
            links.append(Graph(_projected(own, "output_proj", x, width := out_width)))
    return links, width


def forward(settings: Settings, weights: Weights) -> CodecModel:
    own = Settings(settings.file, "moss")
    rate, channels, width = settings.count("sample_rate"), own.count("number_channels", 1, most=2), own.count("rvq_dim")
    down, up = (_modules(Settings(settings.file, f"moss.{side}")) for side in ("enc", "dec"))
    patches = [math.prod(module.patch_sizes or 1 for module in side) for side in (down, up)]
    if patches[0] != patches[1] or patches[0] % channels or not (channels == 1 or own.flag("channel_interleave", True)):
        raise settings.refuse("its channels must be interleaved, and its encoder's patches must match its decoder's")
    if "lfq" not in own.word("quantizer_type", "rlfq"):
        raise settings.refuse("only the quantizer rlfq is supported")
    hop, quantizer = patches[0] // channels, weights.within("quantizer")

    # The latents are those between the quantizer's two projections, the only ones that both directions share.
    encoder, outer = _links(weights.within("encoder"), down, 1, rate * channels, joins=True)
    encoder.append(Graph(_projected(quantizer, "input_proj", signal(1, outer), width)))
    restored = _projected(quantizer, "output_proj", signal(1, width), outer)
    decoder, last = _links(weights.within("decoder"), up, outer, rate / hop, joins=False)
    if last != 1:
        raise settings.refuse(f"its decoder ends in {last} channels, not in one stream of samples")
    sizes = settings.count("codebook_size"), width, settings.count("codebook_dim")
    codebooks = projected_codebooks(quantizer, [1] * settings.count("n_q"), *sizes)
    return CodecModel(rate, hop, width, encoder, [Quantizer(codebooks)], [Graph(restored), *decoder], channels, hop)


def _import_module(module: Any, seconds: float) -> _Module:
    if not isinstance(module, dict):
        raise Error(f"config.json must describe each module as an object, not as {module!r}.")
    require(module, "module_type", "Transformer", "PatchedPretransform")
    if module.get("module_type") == "PatchedPretransform":
        return _Module(setting(module, "patch_size", int), 0, 0, 0, 0, 0.0, 0.0)
    needed = {"causal": True, "positional_embedding": "rope", "norm": "layer_norm", "gating": "none"}
    for key, value in needed.items():
        require({"causal": False, "positional_embedding": "sin"} | module, key, value)
    out, inner, heads, layers = (
        setting(module, key, int) for key in ("output_dimension", "d_model", "num_heads", "num_layers")
    )
    seconds, base = setting(module, "context_duration", float, seconds), setting(module, "max_period", float, 10000.0)
    return _Module(0, out, inner, heads, layers, seconds, base)


def import_metadata(config: Config) -> dict[str, Any]:
    quantizer, sides = (
        config.get("quantizer_kwargs"),
        {side: config.get(f"{side}oder_kwargs") for side in ("enc", "dec")},
    )
    if not isinstance(quantizer, dict) or not all(side and isinstance(side, list) for side in sides.values()):
        raise Error("config.json must have quantizer_kwargs, encoder_kwargs and decoder_kwargs.")
    metadata = {
        "codec.sample_rate": setting(config, "sampling_rate", int),
        "codec.n_q": setting(quantizer, "num_quantizers", int),
        "codec.codebook_size": setting(quantizer, "codebook_size", int),
        "codec.codebook_dim": setting(quantizer, "codebook_dim", int),
        "moss.rvq_dim": setting(quantizer, "rvq_dim", int, quantizer.get("input_dim")),
        "moss.quantizer_type": str(quantizer.get("quantizer_type", config.get("quantizer_type"))),
        "moss.number_channels": setting(config, "number_channels", int, 1),
        "moss.channel_interleave": bool(config.get("enable_channel_interleave", True)),
    }
    seconds = setting(config, "causal_transformer_context_duration", float, 10.0)
    for side, modules in sides.items():
        columns = zip(*(_import_module(module, seconds) for module in modules or ()), strict=True)
        metadata |= {f"moss.{side}.{name}": list(column) for name, column in zip(_Module._fields, columns, strict=True)}
    return metadata


_RENAMES: Renames = {
    r"^moss\.(en|de)c\.b": r"\1coder.",
    r"^(moss\.q|quantizer\.quantizers)\.": "quantizer.",
    r"\.(transformer\.layers\.|l)(\d+)\.": r".\2.",
    **TRANSFORMER,
    **CODEBOOKS,
}
_MODEL_TYPES = "moss-audio-tokenizer", "moss_audio_tokenizer", "speech_tokenizer"

FAMILY = CodecFamily("moss_audio_tokenizer", _MODEL_TYPES, import_metadata, _RENAMES, forward, ("quantizer.*",))
