from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.vocabularies import (
    llama_cpp_ids,
    shared_file,
    shared_metadata,
    small_bpe,
    small_sentencepiece,
    small_wordpiece,
    spelled,
    varied_texts,
)

import ferrule
from ferrule.text import bpe
from ferrule.text.stream import TextStream
from ferrule.text.tokenizer import MAX_CHARACTERS, MAX_WORD, Tokenizer
from ferrule.text.vocabulary import PREFIX, TokenType


@pytest.mark.parametrize("name", ["gpt-2", "starcoder", "llama-spm", "bert-bge"])
def test_public_vectors(name):
    tokenizer = Tokenizer(shared_metadata(name))
    texts = shared_file(f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = shared_file(f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    assert len(texts) == 46
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text) == [int(token) for token in line.split()]
        assert name == "bert-bge" or tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_equals_llama_cpp(tmp_path):
    metadata = shared_metadata("llama-spm")
    text = "<s>" + "</s>".join(varied_texts(300)) + "".join(f"{' ' * count}x" for count in range(70)) + "."
    assert Tokenizer(metadata).encode_prompt(text) == llama_cpp_ids(metadata, text, tmp_path)


def test_sentencepiece_that_lost_its_scores_tokenizes_the_same():
    metadata = shared_metadata("llama-spm")
    flat = Tokenizer(metadata | {PREFIX + "scores": np.full(32000, -1000, np.float32)})
    text = "".join(varied_texts(300))
    assert flat.encode(text) == Tokenizer(metadata).encode(text)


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
        (small_bpe(controls=["<turn|>"], added=["<|tool_response>"]), {"</s>", "<turn|>", "<|tool_response>"}),
    ],
)
def test_stop_tokens(metadata, expected):
    tokenizer = Tokenizer(metadata)
    assert set(spelled(tokenizer, tokenizer.stop_ids)) == expected
    assert all(map(tokenizer.is_silent, tokenizer.stop_ids))


def test_a_harmony_reply_shows_its_channels_but_no_text_makes_one():
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi"
    tokenizer = Tokenizer(small_bpe(controls=["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]))
    stream = TextStream(tokenizer, continues=False)
    assert "".join(map(stream.push, tokenizer.encode_prompt(reply + "<|return|>"))) == reply
    assert set(tokenizer.encode(reply)).isdisjoint(tokenizer.controls.ids.values())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "▁a"),
        ({"normalizer.lowercase": False}, "▁Á"),
        ({"normalizer.strip_accents": False}, "▁á"),
        ({"normalizer.lowercase": False, "normalizer.strip_accents": True}, "▁A"),
    ],
)
def test_wordpiece_case_and_accents(keys, expected, tmp_path):
    metadata = small_wordpiece(**keys)
    tokenizer = Tokenizer(metadata)
    assert spelled(tokenizer, tokenizer.encode("Á")) == [expected]
    assert tokenizer.encode("Áa ab") == llama_cpp_ids(metadata, "Áa ab", tmp_path)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (small_bpe(), "||"),
        (small_bpe(add_eos_token=True), "|</s>|</s>"),
        (
            small_bpe(pre="roberta-bpe", add_bos_token=True, add_eos_token=True, seperator_token_id=257),
            "<s>|</s></s>|</s>",
        ),
        (small_bpe(controls=["<sep>"], add_sep_token=True, seperator_token_id=258), "|<sep>|<sep>"),
        (small_sentencepiece(add_eos_token=True), "<s>|</s><s>|</s>"),
        (small_wordpiece(add_eos_token=True, eos_token_id=3, add_sep_token=False), "[CLS]|[SEP]|[SEP]"),
        (small_wordpiece(bos_token_id=None, cls_token_id=2), "[CLS]|[SEP]|[SEP]"),
    ],
)
def test_the_tokens_around_embedded_texts_stay_out_of_a_prompts_end(metadata, expected):
    tokenizer = Tokenizer(metadata)
    frame = (tokenizer.opening, tokenizer.between, tokenizer.closing)
    assert "|".join("".join(spelled(tokenizer, ids)) for ids in frame) == expected
    assert tokenizer.encode_prompt("a") == tokenizer.opening + tokenizer.encode("a")


@pytest.mark.parametrize("metadata", [small_bpe(), small_sentencepiece(), small_wordpiece()])
def test_a_batch_is_its_texts_one_by_one(metadata):
    tokenizer, texts = Tokenizer(metadata), ["", "a<think>a", "<think>", "</s>[SEP]", *varied_texts(50)]
    assert tokenizer.encode_inputs(texts) == [tokenizer.encode(text) for text in texts]
    assert tokenizer.encode_inputs([]) == []
    for bad, message in (("a", "not str"), (None, "not NoneType"), (["a", 1], "not int")):
        with pytest.raises(ferrule.Error, match=message):
            tokenizer.encode_inputs(bad)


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
        (small_bpe(model="t5"), "'t5'"),
        (small_sentencepiece(model="gemma4"), "merges is missing"),
        (small_wordpiece(seperator_token_id=None), "seperator_token_id is 102"),
        (small_wordpiece(unknown_token_id=-1), "needs an unknown token"),
        (small_bpe(rstrip_token_ids=np.array([270])), "rstrip_token_ids is 270"),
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
