"""Checkpoints and files in the forms that models are published in."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support.families import EXPERTS, GENERATIVE, MIXED_WINDOWS, SIZES, generative, randomize, seeded
from support.models import PROSE, decibels, expected_logits, mean_kl, random_ids
from support.peer import converted_by_llama_cpp
from support.samples import noise
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ferrule
from ferrule.store.resolve import original, parse, resolve

IDS = random_ids(150)
SPECIAL = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 257)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [3, 3, 2]}}


def test_real_gpt2():
    name = "openai-community/gpt2"
    model, llm = transformers.AutoModelForCausalLM.from_pretrained(original(parse(name))), ferrule.LLM(f"{name}:F16")
    ids = llm.tokenize(PROSE)
    assert mean_kl(expected_logits(model.eval(), ids), llm.logits(ids)) < 1e-4


@pytest.mark.parametrize(
    ("outer", "text", "tower"),
    [
        ("gemma3", ("gemma3_text", {"sliding_window": 70}), TOWER),
        ("gemma4", GENERATIVE["gemma4 with shared caches"], TOWER),
        ("mistral3", GENERATIVE["mistral3"], TOWER),
        ("qwen3_5", GENERATIVE["qwen35"], QWEN_TOWER),
        ("qwen3_5_moe", GENERATIVE["qwen35moe"], QWEN_TOWER),
        ("qwen2_5_vl", ("qwen2_5_vl_text", SECTIONS), QWEN_TOWER),
        ("qwen3_vl_moe", ("qwen3_vl_moe_text", SECTIONS | EXPERTS | {"head_dim": 16}), QWEN_TOWER),
        ("qwen3_vl", ("qwen3_vl_text", SECTIONS | {"head_dim": 16}), QWEN_TOWER),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_multimodal_checkpoint_runs_as_its_text_model(tmp_path, outer, text, tower):
    seeded(tmp_path, "llama", {})  # for its tokenizer
    text_config = json.loads(json.dumps(SIZES | {"model_type": text[0], "vocab_size": 258, **SPECIAL} | text[1]))
    config = transformers.AutoConfig.for_model(outer, text_config=text_config, vision_config=dict(tower))
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    if outer == "qwen3_vl_moe":  # as it was published
        tensors = load_file(tmp_path / "model.safetensors")
        turned = {name: x.swapaxes(1, 2).copy() for name, x in tensors.items() if ".experts." in name}
        save_file(tensors | turned, tmp_path / "model.safetensors")
    expected = expected_logits(model, IDS)
    assert decibels(expected, ferrule.LLM(f"{tmp_path}:F32").logits(IDS)) > 90
    if "_vl" in outer:  # llama.cpp gives these architectures of their own
        assert decibels(expected, ferrule.LLM(converted_by_llama_cpp(tmp_path, tmp_path / "m.gguf")).logits(IDS)) > 90


def test_a_file_with_a_vision_tower_and_joined_projections(tmp_path, tmp_path_factory):
    source = resolve(f"{generative('qwen35moe', tmp_path_factory.getbasetemp())[0]}:F32")
    with ferrule.gguf.open(source) as file:
        tensors = {name: each.numpy() for name, each in file.tensors.items()} | {
            "v.blk.0.x": noise(3),
            "mm.0": noise(3),
        }
        for joined, parts in {
            "0.attn_qkv_gate": ("0.attn_qkv", "0.attn_gate"),
            "1.ssm_beta_alpha": ("1.ssm_beta", "1.ssm_alpha"),
            "2.ffn_gate_up_exps": ("2.ffn_gate_exps", "2.ffn_up_exps"),
            "3.attn_qkv": ("3.attn_q", "3.attn_k", "3.attn_v"),
        }.items():
            tensors[f"blk.{joined}.weight"] = np.concatenate([tensors.pop(f"blk.{p}.weight") for p in parts], axis=-2)
        ferrule.gguf.write(tmp_path / "m.gguf", file.typed_metadata, tensors)
    np.testing.assert_array_equal(ferrule.LLM(tmp_path / "m.gguf").logits(IDS), ferrule.LLM(source).logits(IDS))


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    model, rng = seeded(tmp_path, *GENERATIVE["gpt-oss"]), np.random.default_rng(0)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            experts, given, out = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = blocks = rng.integers(256, size=(experts, out, given // 32, 16), dtype=np.uint8)
            tensors[f"{name}_scales"] = scales = rng.integers(120, 123, size=blocks.shape[:-1], dtype=np.uint8)
            parameter.data = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected, path = expected_logits(model, IDS), resolve(f"{tmp_path}:F32")
    assert ferrule.gguf.open(path).tensors["blk.0.ffn_up_exps.weight"].type.name == "MXFP4"
    assert decibels(expected, ferrule.LLM(path, "reference").logits(IDS)) > 90
    assert mean_kl(expected, ferrule.LLM(path).logits(IDS)) < 0.05
    theirs = converted_by_llama_cpp(tmp_path, tmp_path / "theirs.gguf")
    assert decibels(expected, ferrule.LLM(theirs, "reference").logits(IDS)) > 90


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("ministral", MIXED_WINDOWS | {"head_dim": 16}),
        ("gemma4_unified_text", MIXED_WINDOWS | {"head_dim": 16, "global_head_dim": 32}),
    ],
)
def test_other_names_for_a_family(tmp_path, model_type, settings):
    expected = expected_logits(seeded(tmp_path, model_type, settings), IDS)
    assert decibels(expected, ferrule.LLM(f"{tmp_path}:F32").logits(IDS)) > 90


def test_suppressed_tokens_are_never_sampled(tmp_path):
    seeded(tmp_path, "llama", {})
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(250))}))
    assert min(ferrule.LLM(tmp_path).generate([1], 50, temperature=2, seed=0, ignore_eos=True).tokens) >= 250


def test_an_old_config_that_leans_on_its_defaults(tmp_path):
    old = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 300.0, "sliding_window": 70}
    seeded(tmp_path, "gemma3_text", old | {"num_hidden_layers": 7, "num_attention_heads": 8, "num_key_value_heads": 4})
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 7, "vocab_size": 258}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | sizes | old))
    expected = expected_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), IDS)
    assert decibels(expected, ferrule.LLM(f"{tmp_path}:F32").logits(IDS)) > 90


def test_long_rope_goes_by_each_sequences_length(tmp_path_factory):
    folder, model = generative("phi3", tmp_path_factory.getbasetemp())
    llm = ferrule.LLM(f"{folder}:F32")
    for length in (64, 65, 150, 60):  # what is cached for one must not serve the other
        assert decibels(expected_logits(model, IDS[:length])[40:], llm.logits(IDS[:length], first=40)) > 90
    ids = [5, 6, 7] * 19
    replies = [llm.generate(ids, 20, ignore_eos=True, logit_bias={5: 2}, speculate=on).tokens for on in (False, True)]
    for _ in range(20):
        ids.append(int((expected_logits(model, ids)[-1] + 2 * (np.arange(258) == 5)).argmax()))
    assert replies == [ids[57:]] * 2


@pytest.mark.parametrize("name", ["qwen35", "lfm2", "gemma3"])
def test_speculation_changes_no_reply(tmp_path_factory, name):
    folder, prompt = generative(name, tmp_path_factory.getbasetemp())[0], [5, 6, 5, 5, 6] * 30
    options = {"max_tokens": 200, "ignore_eos": True, "logit_bias": {5: 9, 6: 6}, "temperature": 1, "seed": 1}
    plain, guessing = (ferrule.LLM(folder).generate(prompt, speculate=on, **options).tokens for on in (False, True))
    assert plain == guessing and len(set(plain)) > 1
