"""SNAC: DAC's layers made depthwise, with coarser codebooks at lower rates. The music models also attend locally."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ferrule.graph import build
from ferrule.graph.nodes import Graph, Tensor
from ferrule.graph.ops import Weight
from ferrule.layers import snake_net
from ferrule.layers.basic import layer_norm
from ferrule.layers.chain import Blocks, Chain, signal
from ferrule.layers.codebooks import Quantizer, projected_codebooks
from ferrule.layers.codec_transformer import Attending
from ferrule.layers.convolution import CENTRED, convolve
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, setting, setting_list
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import CODEBOOKS, Renames

_HEAD_WIDTH = 64


def forward(settings: Settings, weights: Weights) -> CodecModel:
    own = Settings(settings.file, "snac")
    strides, block = own.counts("vq_strides"), own.count("attn_window_size", 1, most=1024)
    if any(strides[0] % stride for stride in strides) or strides[0] > 64:
        raise settings.refuse(f"the codebooks' strides {strides} must each divide the first, which is at most 64")

    def attended(weights: Weights, chain: Chain, x: Tensor) -> Tensor:
        if "attention.qkv.weight" not in weights:
            return x
        x, inner = chain.cut(x), weights.within("attention")
        attend = Attending(max(x.size // _HEAD_WIDTH, 1), rope_base=10000.0)
        chain.links.append(Blocks(Graph(build.add(x, attend(inner, layer_norm(inner, "norm", x, 1e-5)))), block))
        return signal(1, x.size)

    down, up, encoder, decoder = weights.within("encoder"), weights.within("decoder"), Chain(), Chain()
    latents = snake_net.keep_width(down, "last", attended(down, encoder, snake_net.descend(down, encoder)))
    width, hop = latents.shape[-1], math.prod(snake_net.strides(down))
    x = snake_net.keep_width(up, "depthwise", signal(1, width)) if "depthwise.weight" in up else signal(1, width)
    x = attended(up, decoder, convolve(up, "first", x, up.count("first.bias"), CENTRED))
    audio = snake_net.ascend(up, decoder, x, short=False)
    sizes = settings.count("codebook_size"), width, settings.count("codebook_dim")
    quantizer = Quantizer(projected_codebooks(weights.within("quantizer"), strides, *sizes))
    rate, padded_to = settings.count("sample_rate"), hop * math.lcm(strides[0], block)
    return CodecModel(rate, hop, width, encoder.end(latents), [quantizer], decoder.end(audio), padded_to=padded_to)


def import_metadata(config: Config) -> dict[str, Any]:
    return {
        "codec.sample_rate": setting(config, "sampling_rate", int, 44100),
        "codec.codebook_size": setting(config, "codebook_size", int, 4096),
        "codec.codebook_dim": setting(config, "codebook_dim", int, 8),
        "snac.vq_strides": setting_list(config, "vq_strides"),
        "snac.attn_window_size": setting({"attn_window_size": 32, **config}, "attn_window_size", int, 1),
    }


def _by_role(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """A checkpoint numbers its layers through lists, whose lengths depend on the variant."""
    roles: dict[str, str] = {}
    for side, inner in (("encoder.block", "encoder"), ("decoder.model", "decoder")):
        members = {
            found[0] for name in tensors if (found := re.match(rf"{side}\.\d{{1,3}}\.(block|to_qkv|alpha|)", name))
        }
        kinds = {int(member.split(".")[2]): member.split(".")[3] for member in sorted(members)}
        levels, plain = (sorted(place for place in kinds if kinds[place] == kind) for kind in ("block", ""))
        names = {place: {"to_qkv": "attention", "alpha": "snake"}.get(kinds[place]) for place in kinds}
        names |= {place: f"{level}" for level, place in enumerate(levels)}
        names |= dict(zip(reversed(plain), ("last", "first", "depthwise"), strict=False))
        roles |= {f"{side}.{place}": f"{inner}.{name}" for place, name in names.items()}
    noisy = any(".linear." in name for name in tensors)
    units = ["unit0", "unit1", "unit2"]
    parts = {"encoder": [*units, "snake", "resample"], "decoder": ["snake", "resample", *["noise"] * noisy, *units]}

    def renamed(name: str) -> str:
        name = re.sub(r"^\w+\.\w+\.\d+", lambda m: roles.get(m[0], m[0]), name)
        for side, names in parts.items():
            for place, part in enumerate(names):
                name = re.sub(rf"^({side}\.\d+)\.block\.{place}\.", rf"\1.{part}.", name)
        return name

    return {renamed(name): tensor for name, tensor in tensors.items()}


_RENAMES: Renames = {
    r"\.inv_freq$": None,
    r"\.block\.([0-3])\.": lambda m: (".snake1.", ".conv1.", ".snake2.", ".conv2.")[int(m[1])],
    r"\.(to_|linear\.)": ".",
    r"^(snac\.q|quantizer\.quantizers)\.": "quantizer.",
    # codec.cpp's
    r"^snac\.enc\.b(\d)": lambda m: f"encoder.{int(m[1]) - 1}",
    r"^snac\.dec\.b": "decoder.",
    r"^snac\.(en|de)c\.": r"\1coder.",
    r"\.r(\d)\.": r".unit\1.",
    r"\.act(\d?)(_final)?\.": r".snake\1.",
    r"\.(down|convtr)\.": ".resample.",
    r"\.(conv0|conv_in_pw)\.": ".first.",
    r"\.conv_in_dw\.": ".depthwise.",
    r"\.conv_final\.": ".last.",
    **CODEBOOKS,
}

FAMILY = CodecFamily(
    "snac",
    ("snac",),
    import_metadata,
    _RENAMES,
    forward,
    ("quantizer.*",),
    _by_role,
    lambda config: "vq_strides" in config,
)
