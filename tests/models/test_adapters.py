"""LoRA against PEFT, and control vectors against llama.cpp."""

import copy
import json

import httpx
import numpy as np
import peft
import pytest
import torch
from support.command_line import invoke
from support.families import generative
from support.models import PROSE, decibels, expected_logits, random_ids
from support.peer import converted_by_llama_cpp, llama_cpp_predictions
from support.samples import foreign_file, noise
from support.server import spawned

import ferrule
from ferrule.store.resolve import resolve

IDS = random_ids(100)


@pytest.fixture
def family(tmp_path_factory):
    return lambda name: generative(name, tmp_path_factory.getbasetemp())


def adapted(model, folder, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 3, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(model), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("mistral", "phi3", "qwen35", "gemma4 with shared caches", "gemma4 with experts")),
        ("qwen35moe", {"target_modules": ["shared_expert_gate", "out_proj", "in_proj_a"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen2", {"target_modules": ["embed_tokens", "q_proj"]}),
        (
            "qwen3",
            {"target_modules": ["lm_head", "v_proj"], "use_rslora": True, "alpha_pattern": {"1.self_attn.v_proj": 9}},
        ),
    ],
)
def test_peft(family, tmp_path, name, settings):
    folder, model = family(name)
    expected = expected_logits(adapted(model, tmp_path, **settings), IDS)
    assert decibels(expected, expected_logits(model, IDS)) < 30
    assert decibels(expected, ferrule.LLM(f"{folder}:F32", adapters=tmp_path).logits(IDS)) > 90


@pytest.mark.parametrize(
    ("name", "targets"), [("mistral", "all-linear"), ("qwen2", ["embed_tokens"]), ("qwen35", "all-linear")]
)
def test_gguf_from_llama_cpps_converter(family, tmp_path, name, targets):
    folder, model = family(name)
    expected = expected_logits(adapted(model, tmp_path, target_modules=targets), IDS)
    path = converted_by_llama_cpp(tmp_path, tmp_path / "lora.gguf", "--base", folder, script="convert_lora_to_gguf.py")
    parts = [ferrule.LoRA(path, 0.25), ferrule.LoRA(tmp_path / "adapter_model.safetensors", 0.75)]
    assert decibels(expected, ferrule.LLM(f"{folder}:F32", adapters=parts).logits(IDS)) > 90


def lora_file(path, tensors, architecture="llama"):
    keys = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 6.0,
    }
    return foreign_file(path, keys, tensors)


def control_file(path, layers=(1, 2, 3), width=96):
    directions = {f"direction.{layer}": noise(width, seed=layer) * 9 for layer in layers}
    return foreign_file(path, {"general.architecture": "controlvector"}, directions)


def test_a_lora_on_experts_equals_its_merged_model(family, tmp_path):
    base, name = resolve(f"{family('mixtral')[0]}:F32"), "blk.1.ffn_down_exps.weight"
    down, up = noise(5, 3, 160) * 3, noise(5, 96, 3) * 3
    with ferrule.gguf.open(base) as file:
        merged = {name: file.tensors[name].numpy() + 2 * up @ down}
        ferrule.gguf.write(tmp_path / "merged.gguf", file.typed_metadata, file.tensors | merged)
    llm = ferrule.LLM(
        base, adapters=[lora_file(tmp_path / "lora.gguf", {f"{name}.lora_a": down, f"{name}.lora_b": up})]
    )
    assert decibels(ferrule.LLM(tmp_path / "merged.gguf").logits(IDS), llm.logits(IDS)) > 90


def test_a_control_vector_moves_the_chosen_layers_outputs(family, tmp_path):
    folder, model = family("gemma3")
    model, vector = copy.deepcopy(model), ferrule.ControlVector(control_file(tmp_path / "c.gguf"), -1.5, range(2, 99))
    for layer in (2, 3):
        direction = torch.tensor(noise(96, seed=layer) * 9 * -1.5)
        model.model.layers[layer].register_forward_hook(lambda _, __, x, direction=direction: x + direction)
    assert decibels(expected_logits(model, IDS), ferrule.LLM(f"{folder}:F32", adapters=[vector]).logits(IDS)) > 90


def test_a_control_vector_does_what_it_does_in_llama_cpp(family, tmp_path):
    base, vector = resolve(f"{family('qwen3')[0]}:F32"), control_file(tmp_path / "c.gguf")
    ids, theirs = llama_cpp_predictions(base, PROSE * 2, tmp_path, "--control-vector", vector)
    ours = ferrule.LLM(base, adapters=vector).logits(ids)[128:-1]
    assert decibels(*(each - each.mean(axis=1, keepdims=True) for each in (theirs, ours))) > 45


def test_the_commands_take_them(family, tmp_path):
    (folder, model), vector = family("qwen3"), control_file(tmp_path / "c=1.gguf")
    adapted(model, tmp_path / "lora")
    adapters = [ferrule.LoRA(tmp_path / "lora", 2), ferrule.ControlVector(vector, layers=[2, 3])]
    expected = ferrule.LLM(folder, adapters=adapters).generate("abc", 30, ignore_eos=True).text
    options = "--lora", f"{tmp_path}/lora=2", "--control-vector", vector, "--control-layers", "2-3"
    assert expected != ferrule.LLM(folder).generate("abc", 30, ignore_eos=True).text
    printed = invoke("run", folder, "abc", "--raw", "--max-tokens", 30, "--ignore-eos", *options).stdout
    assert printed.split() == expected.split()

    plain, changed = (json.loads(invoke("plan", folder, "--json", *each).stdout) for each in ((), options))
    assert changed["devices"][0]["weight_bytes"] > plain["devices"][0]["weight_bytes"]
    with spawned(folder, "--alias", "other", *options) as (_, url):
        body = {"prompt": "abc", "max_tokens": 30, "temperature": 0, "ignore_eos": True}
        for name in ("", "other"):
            reply = httpx.post(f"{url}/v1/completions", json=body | {"model": name}, timeout=60, trust_env=False)
            assert reply.json()["choices"][0]["text"] == expected


def test_an_adapter_that_does_not_fit_is_refused(family, tmp_path):
    folder, model = family("mistral")
    adapted(model, tmp_path / "dora", use_dora=True)
    adapted(model, tmp_path / "saved", target_modules=["q_proj"], modules_to_save=["norm"])
    adapted(family("qwen2")[1], tmp_path / "other")
    pair = {"blk.9.attn_q.weight.lora_a": noise(2, 96), "blk.9.attn_q.weight.lora_b": noise(120, 2)}
    for adapter, message in [
        (tmp_path / "absent", "no adapter at"),
        (folder, "not an adapter that PEFT saved"),
        (resolve(folder), "not a LoRA"),
        (tmp_path / "dora", "use_dora"),
        (tmp_path / "saved", "no low-rank factor"),
        (tmp_path / "other", "not made of rotary heads|another model"),
        (lora_file(tmp_path / "a.gguf", pair), "multiplies by no blk.9.attn_q"),
        (lora_file(tmp_path / "b.gguf", pair, "qwen2"), "for qwen2 models"),
        (lora_file(tmp_path / "c.gguf", dict(list(pair.items())[:1])), "only one of the two"),
        (control_file(tmp_path / "d.gguf", width=95), "another model"),
        (control_file(tmp_path / "e.gguf", layers=[4]), "layers 0 to 3"),
        (ferrule.ControlVector(control_file(tmp_path / "f.gguf"), layers=[0]), "no direction for the chosen layers"),
        (ferrule.LoRA(tmp_path / "a.gguf", np.nan), "finite"),
    ]:
        with pytest.raises(ferrule.Error, match=message):
            ferrule.LLM(folder, adapters=[adapter])
