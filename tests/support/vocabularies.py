"""Vocabularies and texts for the tests of the text layer."""

import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest
from support.peer import run_llama_cpp

import ferrule.gguf
from ferrule.convert.vocabulary import vocabulary_metadata
from ferrule.text.tokenizer import BYTE_LETTERS
from ferrule.text.vocabulary import PREFIX, TokenType

SHARED = Path(__file__).resolve().parents[3] / "shared" / "vocab"

_FRAGMENTS = (
    *("the", "The", " quick", "HTTPServer", "camelCase", "naïve", "É", "e\u0301", "Привет", "мир", "你好", "世界"),
    *("こんにちは", "한국어", "مرحبا", "नमस्ते", "🦙", "👩\u200d👩\u200d👧"),
    *("'s", "'LL", "don't", "1", "42", "12345", "3.14", "½", "٣"),
    *(" ", " ", "  ", "     ", " " * 19, "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000"),
    *(".", ",", "!?", "...", "/", "//", "->", "$", "_", "#", '"', "(", ")", "。", "—", "<", "|>"),
)


def varied_texts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(_FRAGMENTS, k=rng.randrange(30))) for _ in range(count)]


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip("the public tokenizer test files are not beside this checkout")
    return SHARED / name


@functools.cache
def shared_metadata(name):
    return dict(ferrule.gguf.open(shared_file(f"ggml-vocab-{name}.gguf")).metadata)


@functools.cache
def hub_tokenizer_folder(repository, generates=True):
    from huggingface_hub import hf_hub_download

    names = ("config.json", *["generation_config.json"] * generates, "tokenizer_config.json", "tokenizer.json")
    return Path([hf_hub_download(repository, name) for name in names][-1]).parent


def converted(folder, **config):
    """The metadata of the tokenizer in a folder. `config` stands in for a config.json that is not there."""
    config = config or json.loads((folder / "config.json").read_text())
    return vocabulary_metadata(folder, config, config["vocab_size"])


def llama_2_pieces():
    """Llama 2's tokens and merges, as transformers derives them from the scores."""
    from transformers.convert_slow_tokenizer import generate_merges

    metadata = shared_metadata("llama-spm")
    ids = {text: token for token, text in enumerate(metadata[PREFIX + "tokens"])}
    return ids, generate_merges(ids, dict(zip(ids, metadata[PREFIX + "scores"].tolist(), strict=True)))


def _metadata(groups, keys):
    return {
        PREFIX + "tokens": [text for _, texts in groups for text in texts],
        PREFIX + "token_type": np.array([kind for kind, texts in groups for _ in texts], np.int32),
        **{PREFIX + key: value for key, value in keys.items()},
    }


def small_bpe(controls=("<|im_start|>", "<|im_end|>"), added=("<think>", "</think>"), **keys):
    """Byte n is token n. BOS is 256, EOS 257, and `controls` follow."""
    merges = ["Ġ t", "h e", "Ġt he", "Ċ Ċ", "< |", "| >", "Ġ <"]
    groups = [
        (TokenType.NORMAL, BYTE_LETTERS),
        (TokenType.CONTROL, ["<s>", "</s>", *controls]),
        (TokenType.USER_DEFINED, added),
        (TokenType.NORMAL, [merge.replace(" ", "") for merge in merges]),
        (TokenType.UNUSED, ["[PAD]"]),
    ]
    defaults = {"model": "gpt2", "pre": "gpt-2", "merges": merges, "bos_token_id": 256, "eos_token_id": 257}
    return _metadata(groups, defaults | keys)


def small_sentencepiece(controls=("<|user|>", "<|end|>"), added=("<think>", "</think>"), **keys):
    """<unk>, BOS and EOS are 0, 1 and 2, and `controls` follow."""
    groups = [
        (TokenType.UNKNOWN, ["<unk>"]),
        (TokenType.CONTROL, ["<s>", "</s>", *controls]),
        (TokenType.USER_DEFINED, added),
        (TokenType.BYTE, [f"<0x{byte:02X}>" for byte in range(256)]),
        (TokenType.NORMAL, ["▁t", "he", "▁the", "▁a", "▁▁", "▁", *"theab<>/s"]),
    ]
    scores = -np.arange(sum(len(texts) for _, texts in groups), dtype=np.float32)
    return _metadata(groups, {"model": "llama", "scores": scores} | keys)


def small_wordpiece(**keys):
    groups = [
        (TokenType.CONTROL, ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]),
        (TokenType.NORMAL, ["▁a", "▁A", "▁á", "▁Á", "a", "▁[", "▁]", "▁sep"]),
    ]
    ids = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    return _metadata(groups, {"model": "bert"} | ids | keys)


def spelled(tokenizer, ids):
    return [tokenizer.vocabulary.tokens[token] for token in ids]


def llama_cpp_ids(metadata, text, folder, special=False):
    """What llama.cpp makes of `text` with this vocabulary. With `special`, it adds BOS, EOS and the like."""
    keys = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    ferrule.gguf.write(folder / "vocabulary.gguf", {"general.architecture": "llama", **keys}, {})
    (folder / "text").write_bytes(text.encode())
    files = ("-m", folder / "vocabulary.gguf", "-f", folder / "text")
    options = () if special else ("--no-bos",)
    return json.loads(run_llama_cpp("llama-tokenize", *files, "--ids", "--no-escape", *options).stdout)
