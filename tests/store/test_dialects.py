"""What only the files of Ollama's library have, and its converter no longer writes. The real one is not needed."""

import numpy as np
import pytest
from support.families import GEMMA_3, GPT_OSS, YARN, seeded
from support.models import random_ids
from support.samples import noise
from support.vocabularies import small_sentencepiece

import ferrule
from ferrule.models.dialects import standard
from ferrule.store.resolve import resolve
from ferrule.text.tokenizer import Tokenizer

IDS = random_ids(90)


def rewritten(path, keys, names=(), extra=None, prefix=("", "")):
    """A copy with these keys set, or dropped where they are None, and these parts of tensor names replaced."""
    with ferrule.gguf.open(path) as file:
        metadata = {key.replace(*prefix): value for key, value in file.typed_metadata.items()} | keys
        tensors = dict(file.tensors)
        for old, new in names:
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        kept = {key: value for key, value in metadata.items() if value is not None}
        ferrule.gguf.write(copy := path.with_name("ollama.gguf"), kept, tensors | (extra or {}))
    return copy


def converted(folder, *arguments):
    seeded(folder, *arguments)
    return resolve(f"{folder}:F32")


@pytest.mark.parametrize("spare", [1, -6])
def test_gemma_3_with_a_false_cap_and_a_vocabulary_that_does_not_fit_its_table(tmp_path, spare):
    path = converted(tmp_path, "gemma3_text", GEMMA_3 | {"num_hidden_layers": 26})
    metadata = ferrule.gguf.open(path).metadata
    keys = {
        "gemma3.final_logit_softcapping": 3.0,
        "gemma3.rope.global.freq_base": 5000.0,
        "gemma3.rope.local.freq_base": 300.0,
        "tokenizer.ggml.tokens": [*metadata["tokenizer.ggml.tokens"], "<image>"][: 258 + spare],
        "tokenizer.ggml.token_type": np.ones(258 + spare, np.int32),
        "tokenizer.ggml.merges": [],
    }
    dropped = [key for key in metadata if key.endswith(("freq_base", "freq_base_swa", "epsilon", "_token_id", "_ids"))]
    theirs = rewritten(path, keys | dict.fromkeys(dropped))
    np.testing.assert_array_equal(
        ferrule.LLM(theirs, "reference").logits(IDS), ferrule.LLM(path, "reference").logits(IDS)
    )


def test_gemma_3_puts_no_space_before_a_text(tmp_path):
    metadata = small_sentencepiece() | {"general.architecture": "gemma3", "gemma3.block_count": 1}
    ferrule.gguf.write(tmp_path / "m.gguf", metadata | {"gemma3.mm.tokens_per_image": 256}, {})
    expected = Tokenizer(metadata | {"tokenizer.ggml.add_space_prefix": False}).encode("the")
    assert Tokenizer(standard(ferrule.gguf.open(tmp_path / "m.gguf")).metadata).encode("the") == expected
    assert Tokenizer(metadata).encode("the") != expected


def test_embedding_gemma_under_the_name_gemma_3(tmp_path):
    settings = GEMMA_3 | {"use_bidirectional_attention": True}
    dense = {"dense_2.weight": noise(130, 96), "dense_3.weight": noise(96, 130)}
    path = rewritten(converted(tmp_path, "gemma3_text", settings, "AutoModel"), {}, extra=dense).rename(tmp_path / "m")
    names = ("dense_2", "dense.0"), ("dense_3", "dense.1"), ("output_norm", "norm")
    theirs = rewritten(path, {"general.architecture": "gemma3"}, names, prefix=("gemma-embedding", "gemma3"))
    np.testing.assert_array_equal(*(ferrule.LLM(each, "reference").embed(["Why? " * 30]) for each in (theirs, path)))


def test_gptoss_with_its_gates_joined(tmp_path):
    path = converted(tmp_path, "gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": False}})
    tensors = ferrule.gguf.open(path).tensors
    joined = {}
    for name in filter(lambda name: "gate_exps" in name, tensors):
        gate, up = tensors[name].numpy(), tensors[name.replace("gate", "up")].numpy()
        joined[name.replace("gate", "gate_up")] = np.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])
    names = [("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")]
    names += [(f"ffn_{part}_exps", "ffn_gate_up_exps") for part in ("gate", "up")]
    keys = {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None, "tokenizer.ggml.pre": "default"}
    theirs = rewritten(path, keys, names, joined, ("gpt-oss", "gptoss"))
    np.testing.assert_array_equal(
        ferrule.LLM(theirs, "reference").logits(IDS), ferrule.LLM(path, "reference").logits(IDS)
    )


@pytest.mark.parametrize(("last", "expected"), [("<|eot_id|>", "llama-bpe"), ("other", None)])
def test_only_llama_3s_vocabulary_has_its_pre_tokenizer_assumed(tmp_path, last, expected):
    tokens = [""] * 128000 + ["<|begin_of_text|>"] * 9 + [last]
    ferrule.gguf.write(tmp_path / "m.gguf", {"general.architecture": "llama", "tokenizer.ggml.tokens": tokens}, {})
    assert standard(ferrule.gguf.open(tmp_path / "m.gguf")).metadata.get("tokenizer.ggml.pre") == expected
