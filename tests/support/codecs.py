"""Codecs with seeded random weights, in their reference implementations. No weight keeps its default."""

import importlib
import itertools
import json
import math
import os
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from safetensors.torch import save_file


@dataclass
class Reference:
    """Audio is [samples] or [samples, channels], codes [codebooks, frames] and latents [frames, width]."""

    model: torch.nn.Module
    encode: Callable | None = None
    decode: Callable | None = None  # takes the codes and the samples that they came from
    encode_latents: Callable | None = None
    decode_latents: Callable | None = None


def voice(seconds, rate, channels=1, seed=0):
    """A buzz with a wandering pitch, loudness and colour, over a little noise."""
    random, count = np.random.default_rng(seed), round(seconds * rate)

    def wandering(low, high):
        knots = random.uniform(low, high, int(8 * seconds) + 2)
        return np.interp(np.arange(count) * (8 / rate), np.arange(len(knots)), knots)

    def channel():
        phase = 2 * np.pi * np.cumsum(wandering(90, 240)) / rate
        buzz = sum(wandering(0, 1) ** 3 / harmonic * np.sin(harmonic * phase) for harmonic in range(1, 25))
        return 0.3 * wandering(0, 1) * buzz + 0.003 * random.standard_normal(count)

    return (channel() if channels == 1 else np.stack([channel(), channel()], axis=1)).astype(np.float32)


def _randomize(state):
    torch.manual_seed(0)
    for name, tensor in state.items():
        if name.endswith(("inv_freq", "initialized", "inited")):
            continue
        if "codebook" in name and tensor.ndim == 2:
            tensor.normal_(0, 0.2)
        elif "bias" in name or "shift" in name:
            tensor.normal_(0, 0.05)
        elif tensor.ndim == 1 or name.endswith(("alpha", "original0", "scale.weight")):
            tensor.uniform_(0.5, 1.2)
        else:
            tensor.normal_(0, 0.8 / math.sqrt(tensor[0].numel()))
    return state


def _seeded(model, folder=None):
    _randomize(model.state_dict())
    if folder:
        model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def _batch(audio, multiple=1):
    samples = torch.from_numpy(audio.reshape(len(audio), -1).T.copy())[None]
    return torch.nn.functional.pad(samples, (0, -len(audio) % multiple))


def _long(codes):
    return torch.from_numpy(codes).long()[None]


def _rows(tensor):
    """[1, width, steps] -> [steps, width], or [steps] where the width is 1."""
    rows = tensor.reshape(-1, tensor.shape[-1]).T.numpy()
    return rows[:, 0] if rows.shape[1] == 1 else rows


def mimi_reference(model):
    return Reference(
        model,
        encode=lambda audio, codebooks=None: model.encode(_batch(audio), num_quantizers=codebooks)[0][0].numpy(),
        decode=lambda codes, _: _rows(model.decode(_long(codes))[0]),
    )


_SMALL_MIMI = {"hidden_size": 64, "upsample_groups": 64, "num_filters": 6, "num_hidden_layers": 2}
_SMALL_MIMI |= {"intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 21}


def mimi(folder, small=True):
    sizes = _SMALL_MIMI | {"codebook_size": 64, "codebook_dim": 32, "vector_quantization_hidden_dimension": 32}
    config = transformers.MimiConfig(**sizes | {"num_quantizers": 32} if small else {})
    return mimi_reference(_seeded(transformers.MimiModel(config), folder))


def pocket(folder, small=True):
    config = transformers.PocketTTSAudioTokenizerConfig(**_SMALL_MIMI if small else {})
    model = _seeded(transformers.PocketTTSAudioTokenizerModel(config), folder)
    return Reference(
        model,
        encode_latents=lambda audio: model.encode(_batch(audio)).latents[0].numpy(),
        decode_latents=lambda latents: _rows(model.decode(torch.from_numpy(latents)[None]).audio_values),
    )


def dac(folder, small=True, rate=44100, ratios=(2, 4, 8, 8)):
    sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 160, "n_codebooks": 3, "codebook_size": 64}
    config = transformers.DacConfig(sampling_rate=rate, downsampling_ratios=ratios, **sizes if small else {})
    model = _seeded(transformers.DacModel(config), folder)
    return Reference(
        model,
        encode=lambda audio: model.encode(_batch(audio, config.hop_length)).audio_codes[0].numpy(),
        decode=lambda codes, _: _rows(model.decode(audio_codes=_long(codes)).audio_values),
        encode_latents=lambda audio: _rows(model.encoder(_batch(audio, config.hop_length))),
    )


def dac_24k(folder, small=True):
    return dac(folder, small, 24000, (2, 4, 5, 8))


def snac(folder, small=True, noise=False, **variant):
    from snac import SNAC

    config = {"sampling_rate": 24000, "encoder_dim": 4 if small else 48, "decoder_dim": 128 if small else 1024}
    config |= {"encoder_rates": [2, 4, 8, 8], "decoder_rates": [8, 8, 4, 2], "vq_strides": [4, 2, 1]}
    config |= {"attn_window_size": None, "codebook_size": 64 if small else 4096, "codebook_dim": 8} | variant
    model = _seeded(SNAC(**config))
    for name, tensor in model.state_dict().items():
        if name.endswith("linear.parametrizations.weight.original0") and not noise:
            tensor.zero_()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    strides = config["vq_strides"]
    return Reference(
        model,
        encode=lambda audio: np.stack(
            [c[0].numpy().repeat(s) for c, s in zip(model.encode(_batch(audio)), strides, strict=True)]
        ),
        decode=lambda codes, _: _rows(model.decode([_long(c[::s]) for c, s in zip(codes, strides, strict=True)])),
        encode_latents=lambda audio: _rows(model.encoder(model.preprocess(_batch(audio)))),
    )


def snac_44k(folder, small=True):
    rates = {"encoder_rates": [2, 3, 8, 8], "decoder_rates": [8, 8, 3, 2], "vq_strides": [8, 4, 2, 1]}
    sizes = {"encoder_dim": 8} if small else {"encoder_dim": 64, "decoder_dim": 1536}
    return snac(folder, small, sampling_rate=44100, attn_window_size=32, **rates | sizes)


def encodec(folder, small=True, **variant):
    sizes = {"num_filters": 4, "hidden_size": 32, "codebook_size": 64, "target_bandwidths": [4.5]}
    config = transformers.EncodecConfig(**variant | (sizes if small else {}))
    model = _seeded(transformers.EncodecModel(config), folder)
    chunk, stride, hop = config.chunk_length, config.chunk_stride, config.hop_length

    def chunks(audio):
        return [_batch(audio[start:][:chunk]) for start in range(0, len(audio), stride or len(audio))]

    def encode(audio):
        """transformers cannot stack two last chunks that are both short, so it gets each by itself."""
        return np.concatenate(
            [model._encode_frame(each, config.target_bandwidths[-1])[0][0] for each in chunks(audio)], 1
        )

    def decode(codes, audio):
        if not chunk:
            return _rows(model.decode(_long(codes)[None], [None])[0])
        parts = np.split(codes, np.cumsum([-(-each.shape[-1] // hop) for each in chunks(audio)])[:-1], axis=1)
        scales = [each.mean(1).square().mean().sqrt() + 1e-8 for each in chunks(audio)]
        return _rows(model.decode(list(map(_long, parts)), scales)[0])

    return Reference(model, encode, decode, None if chunk else lambda audio: _rows(model.encoder(_batch(audio))))


def encodec_48k(folder, small=True):
    chunks = {"chunk_length_s": 1.0, "overlap": 0.01, "normalize": True, "norm_type": "time_group_norm"}
    return encodec(folder, small, sampling_rate=48000, audio_channels=2, use_causal_conv=False, **chunks)


def wavtokenizer(folder, small=True):
    sizes = {"num_filters": 4, "hidden_size": 32, "codebook_dim": 32, "codebook_size": 64, "decoder_num_layers": 2}
    sizes |= {"decoder_hidden_size": 96, "decoder_intermediate_size": 128}
    model = _seeded(transformers.WavTokenizerModel(transformers.WavTokenizerConfig(**sizes if small else {})), folder)
    return Reference(
        model,
        encode=lambda audio: model.encode(_batch(audio)).audio_codes[0].numpy(),
        decode=lambda codes, _: _rows(model.decode(_long(codes)).audio_values),
        encode_latents=lambda audio: _rows(model.encoder_model.encoder(_batch(audio))),
    )


def xcodec2(folder, small=True, name="Xcodec2"):
    width = 64 if small else 1024
    semantic = {"model_type": "wav2vec2-bert", "hidden_size": width, "num_hidden_layers": 1, "intermediate_size": 32}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "quantization_dim": 128}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
    config = getattr(transformers, f"{name}Config")(
        semantic_model_config=semantic, encoder_hidden_size=2, **sizes if small else {}
    )
    model = _seeded(getattr(transformers, f"{name}Model")(config), folder)
    return Reference(
        model,
        decode=lambda codes, _: _rows(model.decode(_long(codes)).audio_values),
        decode_latents=lambda latents: _rows(model.decode(latents=torch.from_numpy(latents.T)[None]).audio_values),
    )


def neucodec(folder, small=True):
    return xcodec2(folder, small, "NeuCodec")


_MOSS_VECTORS = "norm{}.weight", "norm{}.bias", "layer_scale_{}.scale"


def moss_config(channels=1, width=32, layers=2, codebooks=3):
    def transformer(given, out):
        sizes = {"input_dimension": given, "output_dimension": out, "d_model": width, "dim_feedforward": 4 * width}
        kinds = {"causal": True, "gating": "none", "norm": "layer_norm", "positional_embedding": "rope"}
        rest = {"num_heads": max(width // 64, 2), "num_layers": layers, "layer_scale": 0.01, "max_period": 10000}
        return {"module_type": "Transformer"} | sizes | kinds | rest

    def patch(size):
        return {"module_type": "PatchedPretransform", "patch_size": size}

    half, first = width // 2, patch(240)
    middle = [patch(2), transformer(width, half)] * 2
    quantizer = {"input_dim": width, "output_dim": width, "rvq_dim": 24, "quantizer_type": "rlfq"}
    return {
        "model_type": "moss-audio-tokenizer",
        "sampling_rate": 24000 // channels,
        "number_channels": channels,
        "downsample_rate": 1920 // channels,
        "causal_transformer_context_duration": 0.8 if width < 64 else 10,
        "code_dim": width,
        "encoder_kwargs": [first, transformer(240, half), *middle, patch(2), transformer(width, width)],
        "decoder_kwargs": [
            transformer(width, width),
            *[patch(2), transformer(half, width)] * 2,
            patch(2),
            transformer(half, 240),
            first,
        ],
        "quantizer_kwargs": quantizer | {"codebook_dim": 8, "codebook_size": 64, "num_quantizers": codebooks},
    }


def _moss_shapes(config):
    for side in ("encoder", "decoder"):
        for index, module in list(enumerate(config[f"{side}_kwargs"]))[side == "encoder" :: 2]:
            given, width, out = (module[key] for key in ("input_dimension", "d_model", "output_dimension"))
            ends = {"input_proj": (width, given), "output_proj": (out, width)}
            yield from ((f"{side}.{index}.{end}.weight", shape) for end, shape in ends.items() if shape != (width,) * 2)
            layer = {"self_attn.in_projs.0.weight": (3 * width, width), "self_attn.out_projs.0.weight": (width, width)}
            layer |= {"linear1.weight": (4 * width, width), "linear2.weight": (width, 4 * width)}
            layer |= {name.format(n): (width,) for n in "12" for name in _MOSS_VECTORS}
            for number, name in itertools.product(range(module["num_layers"]), layer):
                yield f"{side}.{index}.transformer.layers.{number}.{name}", layer[name]
    projections = {"input_proj": (24, width), "output_proj": (width, 24)}
    for number in range(config["quantizer_kwargs"]["num_quantizers"]):
        yield f"quantizer.quantizers.{number}.codebook.weight", (64, 8)
        projections |= {f"quantizers.{number}.in_proj": (8, 24), f"quantizers.{number}.out_proj": (24, 8)}
    for name, (out, given) in projections.items():
        yield f"quantizer.{name}.bias", (out,)
        yield f"quantizer.{name}.parametrizations.weight.original0", (out, 1, 1)
        yield f"quantizer.{name}.parametrizations.weight.original1", (out, given, 1)


def moss(folder, small=True, channels=1):
    """The reference is mono, and in no package. Stereo is the same model on interleaved samples, at twice the rate."""
    sizes = {} if small else {"width": 256, "layers": 4, "codebooks": 16}
    state = _randomize({name: torch.empty(shape) for name, shape in _moss_shapes(moss_config(**sizes))})
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(moss_config(channels, **sizes)))
    if not (source := os.environ.get("FERRULE_TEST_MOSS")):
        return None
    sys.modules.setdefault("moss_reference", types.ModuleType("moss_reference")).__path__ = [source]
    module = importlib.import_module("moss_reference.modeling_moss_audio_tokenizer")
    model = module.MossAudioTokenizerModel(module.MossAudioTokenizerConfig(**moss_config(**sizes)))
    model.eval().requires_grad_(False).load_state_dict(state)

    def encoded(audio):
        return model.encode(_batch(audio.ravel(), 1920), return_dict=True)

    def decode(codes, _):
        stream = _rows(model.decode(torch.from_numpy(codes).long(), return_dict=True).audio)
        return stream.reshape(-1, 2) if channels == 2 else stream

    return Reference(
        model,
        encode=lambda audio: encoded(audio).audio_codes[:, 0].numpy(),
        decode=decode,
        encode_latents=lambda audio: _rows(model.quantizer.input_proj(encoded(audio).encoder_hidden_states)),
    )


def moss_stereo(folder, small=True):
    return moss(folder, small, channels=2)


BUILDERS = {
    each.__name__: each
    for each in (
        mimi,
        pocket,
        dac,
        dac_24k,
        snac,
        snac_44k,
        encodec,
        encodec_48k,
        wavtokenizer,
        xcodec2,
        neucodec,
        moss,
        moss_stereo,
    )
}
