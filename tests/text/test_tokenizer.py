import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.peer import llama_cpp
from support.vocabularies import (
    llama_cpp_ids,
    shared_file,
    shared_metadata,
    small_bpe,
    small_sentencepiece,
    spelled,
    varied_texts,
)

import ferrule
from ferrule.text import bpe
from ferrule.text.pretokenizers import PRE_TOKENIZERS
from ferrule.text.tokenizer import BYTE_LETTERS, MAX_CHARACTERS, MAX_WORD, Tokenizer
from ferrule.text.vocabulary import PREFIX, TokenType


@pytest.mark.parametrize("name", ["gpt-2", "starcoder", "llama-spm"])
def test_public_vectors(name):
    tokenizer = Tokenizer(shared_metadata(name))
    texts = shared_file(f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = shared_file(f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    assert len(texts) == 46
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text) == [int(token) for token in line.split()]
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_equals_llama_cpp(tmp_path):
    metadata = shared_metadata("llama-spm")
    text = "<s>" + "</s>".join(varied_texts(300)) + "".join(f"{' ' * count}x" for count in range(70)) + "."
    assert Tokenizer(metadata).encode_prompt(text) == llama_cpp_ids(metadata, text, tmp_path)


def test_sentencepiece_that_lost_its_scores_tokenizes_the_same():
    metadata = shared_metadata("llama-spm")
    flat = Tokenizer(metadata | {PREFIX + "scores": np.full(32000, -1000, np.float32)})
    text = "".join(varied_texts(300))
    assert flat.encode(text) == Tokenizer(metadata).encode(text)


def revealing_vocabulary(text, name):
    """Every two neighbouring bytes merge, so a cut in the wrong place changes the ids. No merge makes "the"."""
    letters = [BYTE_LETTERS[byte] for byte in text.encode()]
    pairs = sorted(set(itertools.pairwise(letters)))
    random.Random(0).shuffle(pairs)
    tokens = [*BYTE_LETTERS, *map("".join, pairs), "the"]
    keys = {"model": "gpt2", "pre": name, "tokens": tokens, "merges": [" ".join(pair) for pair in pairs]}
    return {PREFIX + key: value for key, value in keys.items()}


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_pre_tokenizer_equals_llama_cpp(name, tmp_path):
    llama_cpp()
    text = "".join(varied_texts(300)) + "."
    # Where llama.cpp only approximates a model's pattern, that part of the text is left out.
    if r"\p{Lu}" in PRE_TOKENIZERS[name].patterns[0]:
        text = re.sub("[ÉПïриветм\u0301]", "", text)  # it tells case apart in ASCII alone
    if name == "deepseek-coder":
        text = re.sub("[\u00a0\u3000]", "", text)  # here it takes only ASCII for white space
    metadata = revealing_vocabulary(text, name)
    assert Tokenizer(metadata).encode(text) == llama_cpp_ids(metadata, text, tmp_path)


@pytest.mark.parametrize(
    "metadata",
    [
        small_bpe(),
        small_bpe(pre="llama-bpe"),
        small_sentencepiece(),
        small_sentencepiece(add_space_prefix=False),
        small_sentencepiece(**{"metaspace.prepend_scheme": "first"}),
    ],
)
def test_any_text_comes_back_and_makes_no_control_token(metadata):
    tokenizer = Tokenizer(metadata)
    fragments = st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.sampled_from(
        [" ", "<s>", "</s>", "<unk>", "<think>", "<|im_end|>", "<0x41>", "[PAD]"]
    )

    @given(st.lists(fragments).map("".join))
    def check(text):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert not any(map(tokenizer.is_silent, ids))

    check()


def test_a_control_token_is_out_of_reach_of_merges_and_whole_words():
    tokenizer = Tokenizer(small_bpe(controls=["ab"], pre="llama-bpe", merges=["a b"]))
    assert tokenizer.encode("ab") == list(b"ab")


def test_added_tokens_match_longest_first_in_plain_text():
    tokenizer = Tokenizer(small_bpe(added=["  ", "   ", "<think>", "é"]))
    assert spelled(tokenizer, tokenizer.encode("a     <think>é")) == ["a", "   ", "  ", "<think>", "é"]


@pytest.mark.parametrize(
    ("adds_bos", "prompt", "expected"),
    [
        (True, "a</s>", ["<s>", "a", "</s>"]),
        (True, "<s>a", ["<s>", "a"]),
        (True, "", ["<s>"]),
        (False, "a", ["a"]),
        (False, "<s>a", ["<s>", "a"]),
    ],
)
def test_raw_prompts_get_one_bos(adds_bos, prompt, expected):
    tokenizer = Tokenizer(small_bpe(add_bos_token=adds_bos))
    assert spelled(tokenizer, tokenizer.encode_prompt(prompt)) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["<s>", "▁a", "<|user|>", "▁a"]),
        ({"metaspace.prepend_scheme": "first"}, ["<s>", "▁a", "<|user|>", "a"]),
        ({"add_space_prefix": False}, ["<s>", "a", "<|user|>", "a"]),
    ],
)
def test_where_sentencepiece_adds_its_space(keys, expected):
    tokenizer = Tokenizer(small_sentencepiece(**keys))
    assert spelled(tokenizer, tokenizer.encode_prompt("a<|user|>a")) == expected


def test_phi3_turn_markers_swallow_the_white_space_after_them():
    tokenizer = Tokenizer(small_sentencepiece() | {"general.architecture": "phi3"})
    assert spelled(tokenizer, tokenizer.encode_prompt("<|user|>\na<|end|>\n")) == ["<s>", "<|user|>", "▁a", "<|end|>"]


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (small_bpe(), {"</s>", "<|im_end|>"}),
        (small_bpe(controls=["<a>", "<b>"], eot_token_id=258, eom_token_id=259), {"</s>", "<a>", "<b>"}),
        (small_bpe(controls=["<a>"], eos_token_ids=np.array([258], np.int32)), {"</s>", "<a>"}),
        (small_bpe(controls=[], added=["<end_of_turn>", "<eos>"]), {"</s>", "<end_of_turn>"}),
        (small_bpe(controls=["<|end|>"]), {"</s>", "<|end|>"}),
        (small_bpe(controls=["<|end|>", "<|return|>", "<|call|>"]), {"</s>", "<|return|>", "<|call|>"}),
    ],
)
def test_stop_tokens(metadata, expected):
    tokenizer = Tokenizer(metadata)
    assert set(spelled(tokenizer, tokenizer.stop_ids)) == expected
    assert all(map(tokenizer.is_silent, tokenizer.stop_ids))


def test_a_plain_token_that_ends_replies_is_still_text():
    tokenizer = Tokenizer(small_bpe(eos_token_id=ord("\n")))
    assert ord("\n") in tokenizer.stop_ids
    assert tokenizer.encode("a\n") == list(b"a\n")


def test_a_byte_without_a_token_is_reported(caplog):
    metadata = small_bpe()
    metadata[PREFIX + "token_type"][4] = TokenType.UNUSED
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("ab") == list(b"ab") and not caplog.text
    assert tokenizer.encode("a\x04b") == list(b"ab")
    assert "0x04" in caplog.text


def test_a_merge_that_looks_like_a_file_header_is_kept():
    word = "#version"
    merges = [f"{word[:cut]} {word[cut]}" for cut in range(1, len(word))] + ["#version s"]
    metadata = small_bpe(pre="qwen2", merges=merges)
    metadata[PREFIX + "tokens"] += [merge.replace(" ", "") for merge in merges]
    del metadata[PREFIX + "token_type"]
    tokenizer = Tokenizer(metadata)
    assert spelled(tokenizer, tokenizer.encode("#versions")) == ["#versions"]


@pytest.mark.parametrize("character", ["a", "A", "\n", " "])
@pytest.mark.parametrize("metadata", [small_bpe(), small_bpe(pre="gpt-4o"), small_sentencepiece()])
def test_a_long_run_of_one_character(metadata, character):
    tokenizer = Tokenizer(metadata)
    assert tokenizer.decode(tokenizer.encode(character * 131_072)) == character * 131_072


def test_half_a_character_decodes_to_a_replacement():
    assert Tokenizer(small_bpe()).decode(np.array([0x61, 0xF0, 0x9F, 257])) == "a\ufffd</s>"


@pytest.mark.parametrize(("ids", "message"), [([10**6], "1000000 is outside"), ([-1], "-1"), ([1.0], "integers")])
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(ferrule.Error, match=message):
        Tokenizer(small_bpe()).decode(ids)


def test_the_longest_word_is_within_the_pattern_matchers_reach():
    tokenizer, word = Tokenizer(small_bpe(pre="gpt-4o")), "\u0301" + "A" * (MAX_WORD - 1)
    assert tokenizer.encode(word) == list(word.encode())
    with pytest.raises(ferrule.Error, match="no white space"):
        tokenizer.encode(word + "A")


def test_bad_text_is_refused():
    tokenizer = Tokenizer(small_bpe())
    for text, message in (("a\ud83d", "U\\+D83D"), (b"a", "not bytes"), ("a" * (MAX_CHARACTERS + 1), "limit")):
        for encode in (tokenizer.encode, tokenizer.encode_prompt):
            with pytest.raises(ferrule.Error, match=message):
                encode(text)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "model is missing"),
        (small_bpe(model="bert"), "'bert'"),
        (small_bpe(pre="qwen9"), "pre-tokenizer 'qwen9'"),
        (small_bpe(pre=None), "does not name its pre-tokenizer"),
        (small_bpe(tokens=[]), "tokens must hold"),
        (small_bpe(tokens=[1, 2]), "UTF-8 strings"),
        (small_bpe(tokens="abc"), "of type list"),
        (small_bpe(merges=None), "merges is missing"),
        (small_bpe(merges=["ab"]), "not two tokens"),
        (small_bpe(merges=["a b"]), "needs 'ab'"),
        (small_bpe(token_type=np.ones(3, np.int32)), "3 entries"),
        (small_bpe(token_type=np.ones(270)), "integers"),
        (small_bpe(token_type=np.full(270, 9)), "type outside"),
        (small_bpe(eos_token_id=270), "eos_token_id is 270"),
        (small_bpe(bos_token_id=True), "of type int"),
        (small_bpe(add_bos_token="yes"), "of type bool"),
        (small_bpe(**{"normalizer.lowercase": True}), "lowercase"),
        (small_sentencepiece(scores=np.full(278, np.nan)), "NaN"),
        (small_sentencepiece(**{"metaspace.prepend_scheme": "often"}), "often"),
    ],
)
def test_bad_metadata_is_refused(metadata, message):
    with pytest.raises(ferrule.Error, match=message):
        Tokenizer(metadata)


def test_the_encoder_is_built_once_for_each_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path))
    expected = Tokenizer(small_bpe()).encode(" the")
    assert Tokenizer(small_bpe(merges=["h e"])).encode(" the") != expected
    monkeypatch.delattr(bpe, "_describe")
    assert Tokenizer(small_bpe()).encode(" the") == expected


def test_threads_share_a_tokenizer():
    tokenizer, texts = Tokenizer(small_sentencepiece()), varied_texts(400)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: tokenizer.decode(tokenizer.encode(text)), texts)) == texts
