"""Files from codec.cpp's converter. Where it reads only a model's first checkpoint, the tensors get those names."""

import importlib
import json
import os
import re

import numpy as np
import pytest
import torch
from support.codecs import BUILDERS, voice
from support.models import decibels

import ferrule

NORMS = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}


@pytest.fixture
def converters(monkeypatch):
    if not (checkout := os.environ.get("FERRULE_TEST_CODEC_CPP")):
        pytest.skip("FERRULE_TEST_CODEC_CPP does not name a checkout of mybigday/codec.cpp")
    monkeypatch.syspath_prepend(f"{checkout}/scripts")
    return importlib.import_module("converters")


def renamed(model, renames):
    state = model.state_dict()
    for pattern, replacement in renames.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def fused(state, name):
    for query in [key for key in state if ".q_proj." in key]:
        parts = [state.pop(query.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        state[query.replace("q_proj", name)] = torch.cat(parts)
    return state


class WithStandIns(dict):
    """For the parts that Ferrule leaves out: XCodec2's and NeuCodec's encoders, and Pocket TTS's language model."""

    def __missing__(self, name):
        return np.ones((3, 1, 1), np.float32)

    def get(self, name):
        return None if name.startswith("generator.backbone") and name not in self else self[name]


def load_as_it_is(converter, folder, model):
    converter.load_from_checkpoint(folder)


def load_moss(converter, folder, model):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    converter.load_from_checkpoint(folder)
    for module in converter.config["encoder_kwargs"] + converter.config["decoder_kwargs"]:
        module["context_duration"] = converter.config["causal_transformer_context_duration"]  # it assumes 10 s


def load_wavtokenizer(converter, folder, model):
    encodec = "feature_extractor.encodec"
    renames = {
        r"^encoder_model\.encoder\.layers": f"{encodec}.encoder.model",
        r"^encoder_model\.quantizer\.": f"{encodec}.quantizer.vq.layers.0._",
        r"\.conv\.": ".conv.conv.",
        r"^head\.linear": "head.out",
    }
    torch.save(renamed(model, renames | NORMS), folder / "first.ckpt")
    converter.load_from_checkpoint(folder / "first.ckpt")


def load_xcodec2(converter, folder, model):
    renames = {
        r"^acoustic_decoder\.fc\.": "fc_post_a.",
        r"^acoustic_decoder\.head\.linear": "generator.head.out",
        r"^acoustic_decoder\.norm": "generator.backbone.final_layer_norm",
        r"^acoustic_decoder\.layers": "generator.backbone.transformers",
        r"^acoustic_decoder": "generator.backbone",
        r"^quantizer": "generator.quantizer",
        "input_layernorm": "att_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn": "att",
        "o_proj": "c_proj",
    }
    state = {name: tensor for name, tensor in renamed(model, renames).items() if name.startswith(("gen", "fc_post"))}
    torch.save(fused(state, "c_attn"), folder / "pytorch_model.bin")
    converter.load_from_checkpoint(folder / "pytorch_model.bin")
    converter.state_dict = WithStandIns(converter.state_dict)
    converter.config |= {"num_layers": 2, "num_heads": 4, "w2v_layers": 0}


def load_pocket(converter, folder, model):
    renames = {
        r"^\w+\.(\w+)_seanet\.layers": r"mimi.\1.model",
        r"^\w+\.(\w+_transformer)": r"mimi.\1.transformer",
        r"(decoder\.model\.[258])\.conv": r"\1.convtr",
        r"^decoder\.upsample\.conv": "mimi.upsample.convtr.convtr",
        r"^encoder\.downsample": "mimi.downsample.conv",
        r"^latent_proj": "mimi.quantizer.output_proj",
        "input_layernorm": "norm1",
        "post_attention_layernorm": "norm2",
        "self_attn_layer_scale": "layer_scale_1",
        "mlp_layer_scale": "layer_scale_2",
        r"mlp\.fc": "linear",
        "o_proj": "out_proj",
    }
    state = renamed(model, renames)
    for name in [name for name in state if re.search("[qk]_proj", name)]:  # rotary pairs were neighbours
        state[name] = state[name].unflatten(0, (2, 2, -1)).transpose(1, 2).flatten(0, 2)
    converter.load_from_checkpoint(folder)
    converter.state_dict = WithStandIns({name: tensor.numpy() for name, tensor in fused(state, "in_proj").items()})
    converter.config |= {"outer_dim": 64, "tf_heads": 2, "tf_context": 21}


@pytest.mark.parametrize(
    ("name", "converter", "load"),
    [
        ("mimi", "MimiConverter", load_as_it_is),
        ("dac_24k", "DacConverter", load_as_it_is),
        ("snac", "SnacConverter", load_as_it_is),
        ("moss_stereo", "MossAudioConverter", load_moss),
        ("wavtokenizer", "WavTokenizerConverter", load_wavtokenizer),
        ("xcodec2", "XCodec2Converter", load_xcodec2),
        ("neucodec", "NeuCodecConverter", load_xcodec2),
        ("pocket", "PocketTTSConverter", load_pocket),
    ],
)
def test_its_files_open_as_they_are(converters, tmp_path, name, converter, load):
    model = getattr(BUILDERS[name](tmp_path), "model", None)
    if name == "mimi":  # its files do not state the window
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window": 250}))
    with ferrule.Codec(f"{tmp_path}:F32") as ours:
        load(converter := getattr(converters, converter)(quantization="F32"), tmp_path, model)
        converter.convert_and_save(tmp_path / "theirs.gguf")
        with ferrule.Codec(tmp_path / "theirs.gguf") as theirs:
            assert theirs.sample_rate == ours.sample_rate
            random, audio = np.random.default_rng(0), voice(1, ours.sample_rate, ours.channels)
            # Some tensors are F16 whatever type is asked for.
            if ours.codebooks:
                codes = random.integers(ours.codebook_size, size=(ours.codebooks, 8)).repeat(4, axis=1)
                assert decibels(ours.decode(codes), theirs.decode(codes)) > 45
            if name not in ("xcodec2", "neucodec"):
                latents = ours.encode_latents(audio, ours.sample_rate)
                assert decibels(latents, theirs.encode_latents(audio, ours.sample_rate)) > 45
                assert decibels(ours.decode_latents(latents), theirs.decode_latents(latents)) > 45
