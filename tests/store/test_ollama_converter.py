"""Checkpoints through the real Ollama's converter, into our engine, against transformers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.families import EXPERTS, GENERATIVE, LONG_ROPE, SIZES, YARN, randomize, seeded
from support.models import PROSE, decibels, expected_logits, mean_kl, random_ids
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ferrule
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.store.resolve import original, parse, resolve
from ferrule.text.pretokenizers import PRE_TOKENIZERS

IDS = random_ids(150)
SPECIAL = {"vocab_size": 258} | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 257)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [3, 3, 2]}}
GEMMA_3 = {"head_dim": 20, "query_pre_attn_scalar": 20, "sliding_window": 70}
# Ollama knows the published sizes by their layers: 34 have eight heads and stretched positions.
GEMMA_3_4B = GEMMA_3 | {"num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4}
GEMMA_3_4B |= {"hidden_size": 32, "intermediate_size": 32, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
# name -> the text model, then the multimodal model around it and its tower
CHECKPOINTS = {
    "llama": (("llama", {}),),
    "qwen2": (GENERATIVE["qwen2"],),
    "phi3": (("phi3", {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 1.0} | {
        name: [*LONG_ROPE[name], 9.5, 9.75] for name in ("short_factor", "long_factor")
    }, "original_max_position_embeddings": 64}),),
    "lfm2": (GENERATIVE["lfm2"],),
    "gptoss": (GENERATIVE["gpt-oss with exact YaRN"],),
    "ministral3": (GENERATIVE["mistral3"],),
    "gemma3": (("gemma3_text", GEMMA_3 | {"num_hidden_layers": 7, "rope_local_base_freq": 300.0}),),
    "gemma3-vision": (("gemma3_text", GEMMA_3_4B), "gemma3", TOWER),
    "gemma4-shared": (GENERATIVE["gemma4 with shared caches"], "gemma4", TOWER),
    "gemma4-experts": (GENERATIVE["gemma4 with experts"], "gemma4", TOWER),
    "mistral3-vision": (GENERATIVE["mistral3"], "mistral3", TOWER),
    "mistral3-small": (("mistral", {"head_dim": 20, "sliding_window": None}), "mistral3", TOWER),
    "qwen35": (GENERATIVE["qwen35"], "qwen3_5", QWEN_TOWER),
    "qwen35moe": (GENERATIVE["qwen35moe"], "qwen3_5_moe", QWEN_TOWER),
    "qwen25vl": (("qwen2_5_vl_text", SECTIONS), "qwen2_5_vl", QWEN_TOWER),
    "qwen3vl": (("qwen3_vl_text", SECTIONS | {"head_dim": 16}), "qwen3_vl", QWEN_TOWER),
    "qwen3vlmoe": (("qwen3_vl_moe_text", SECTIONS | EXPERTS | {"head_dim": 16}), "qwen3_vl_moe", QWEN_TOWER),
}  # fmt: skip


def checkpoint(folder, text, outer=None, tower=None):
    """Save it as it would have been published, in the spellings that Ollama reads, and return transformers' model."""
    model = seeded(folder, *(("llama", {}) if outer else text))
    if outer:
        text_config = json.loads(json.dumps(SIZES | SPECIAL | {"model_type": text[0]} | text[1]))
        config = transformers.AutoConfig.for_model(outer, text_config=text_config, vision_config=dict(tower))
        model = randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.half())  # as Ollama rounds them
    model.save_pretrained(folder)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    own, rng = config.get("text_config", config), np.random.default_rng(0)
    rope = own["rope_parameters"]
    own["rope_theta"] = rope.get("full_attention", rope)["rope_theta"]
    if "mistral3" not in (outer, text[0]) and rope.get("rope_type", "default") != "default":
        own["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if text[0] == "gpt_oss":
        own |= {"experts_per_token": 2, "initial_context_length": YARN["original_max_position_embeddings"]}
        for name, parameter in model.named_parameters():
            if name.endswith("_proj"):
                experts, given, out = tensors.pop(name).shape
                blocks = torch.tensor(rng.integers(256, size=(experts, out, given // 32, 16), dtype=np.uint8))
                scales = torch.tensor(rng.integers(120, 123, size=blocks.shape[:-1], dtype=np.uint8))
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    if outer == "gemma4":
        own |= {key: value for key, value in text[1].items() if "global" in key}
    if outer == "qwen3_vl_moe":
        own["num_experts"] = EXPERTS["num_experts"]
        tensors |= {name: x.transpose(1, 2).contiguous() for name, x in tensors.items() if ".experts." in name}
    if outer == "qwen2_5_vl":
        config |= own
    if text[0] == "gemma3_text":
        config |= {key: own[key] for key in ("max_position_embeddings", "vocab_size")}
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")
    tokenizer, [words] = json.loads((folder / "tokenizer.json").read_text()), PRE_TOKENIZERS["llama-bpe"].patterns
    tokenizer["pre_tokenizer"] = {"pretokenizers": [{"type": "Split", "pattern": {"Regex": words}}]}
    if outer == "gemma4":
        (folder / "tokenizer_config.json").write_text(
            json.dumps(dict.fromkeys(("bos_token", "unk_token"), "<|endoftext|>"))
        )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


def with_our_vocabulary(name, path):
    """Ollama writes the real gpt-oss's token ids, whatever the checkpoint says."""
    with ferrule.gguf.open(resolve(name)) as file:
        metadata = {key: value for key, value in file.typed_metadata.items() if "os_token_id" not in key}
        ferrule.gguf.write(
            path, metadata | {"tokenizer.ggml.bos_token_id": 257, "tokenizer.ggml.eos_token_id": 257}, file.tensors
        )
    return path


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_generative_model(ollama, tmp_path, name):
    model = checkpoint(tmp_path, *CHECKPOINTS[name])
    ollama.create(name, f"FROM {tmp_path}")
    if name == "gptoss":
        name = with_our_vocabulary(name, tmp_path / "model.gguf")
    expected = expected_logits(model, IDS)
    assert mean_kl(expected, ferrule.LLM(name).logits(IDS)) < 0.02
    with ferrule.gguf.open(resolve(name)) as file:  # in F32 the cache is not rounded, so a small mistake shows too
        ferrule.gguf.write(tmp_path / "wide.gguf", file.typed_metadata, {k: x.numpy() for k, x in file.tensors.items()})
    assert decibels(expected, ferrule.LLM(tmp_path / "wide.gguf", "reference").logits(IDS)) > 90


def test_the_first_layout_of_gpt_oss(ollama, tmp_path):
    """Ollama no longer writes it, but still runs it, which shows that the file made here is in that layout."""
    model = checkpoint(tmp_path, *CHECKPOINTS["gptoss"])
    ollama.create("later", f"FROM {tmp_path}")
    with ferrule.gguf.open(with_our_vocabulary("later", tmp_path / "later.gguf")) as file:
        tensors, saved = dict(file.tensors), load_file(tmp_path / "model.safetensors")
        for layer in range(SIZES["num_hidden_layers"]):
            tensors = {name: each for name, each in tensors.items() if not re.match(rf"blk.{layer}.*_exps", name)}
            for part in ("gate_up", "down"):
                scales, pairs, bias = (
                    saved[f"model.layers.{layer}.mlp.experts.{part}_proj_{ending}"].numpy()
                    for ending in ("scales", "blocks", "bias")
                )
                raw, shape = np.concatenate([scales[..., None], pairs], -1), (*scales.shape[:2], scales.shape[2] * 32)
                data = ferrule.gguf.TensorData(shape, TENSOR_TYPES["MXFP4"], lambda raw=raw: [raw])
                tensors |= {f"blk.{layer}.ffn_{part}_exps.weight": data, f"blk.{layer}.ffn_{part}_exps.bias": bias}
        ferrule.gguf.write(path := tmp_path / "first.gguf", file.typed_metadata, tensors)
    entry = re.compile(rb"(?s)(_exps\.weight\x03\0\0\0.{24})\x27")  # its type, 39, was 4
    path.write_bytes(entry.sub(lambda found: found[1] + b"\x04", path.read_bytes()))
    ollama.create("first", f"FROM {path}")
    llm = ferrule.LLM("first", "reference")
    assert decibels(expected_logits(model, IDS), llm.logits(IDS)) > 50

    # One token, because Ollama rounds the ends of YaRN's ramp, and transformers does not.
    letter = next(each for each in "abcdefgh" if llm.generate(each, 1).text.isalnum())
    options = {"num_predict": 1, "temperature": 0, "num_thread": 1}
    [theirs] = ollama.call(
        "generate", model="first", prompt=letter, raw=True, options=options, logprobs=True, top_logprobs=10
    )["logprobs"]
    ours = torch.tensor(llm.logits(llm.tokenize(letter))[-1]).log_softmax(0).topk(10).values
    np.testing.assert_allclose([each["logprob"] for each in theirs["top_logprobs"]], ours, atol=0.05)


def test_real_minilm(ollama, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    folder = shutil.copytree(original(parse(name)), tmp_path / "minilm")
    # Ollama's command uploads it under the name of the model's own configuration.
    shutil.rmtree(folder / "1_Pooling")
    (folder / "modules.json").write_text("[]")
    ollama.create("minilm", f"FROM {folder}")
    texts = PROSE.split(". ")
    assert (ferrule.LLM("minilm").embed(texts) * ferrule.LLM(f"{name}:F16").embed(texts)).sum(axis=1).min() > 0.9999
