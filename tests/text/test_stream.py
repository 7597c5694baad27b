import random

import pytest
from support.vocabularies import small_bpe, small_sentencepiece

import ferrule
from ferrule.text.stream import TextStream
from ferrule.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(small_bpe())


def pieces(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def test_a_character_across_four_tokens_comes_whole(tokenizer):
    assert pieces(TextStream(tokenizer, [], continues=True), "🦙".encode()) == ["", "", "", "🦙", ""]


def test_a_character_cut_by_the_limit_is_flushed_as_decode_shows_it(tokenizer):
    assert pieces(TextStream(tokenizer, [], continues=True), "a🦙".encode()[:3]) == ["a", "", "", "\ufffd"]


def test_a_stop_string_across_tokens_is_never_shown(tokenizer):
    stream = TextStream(tokenizer, ["END"], continues=True)
    assert pieces(stream, b"aENDb") == ["a", "", "", "", "", ""]
    assert stream.stopped


def test_a_false_start_is_released_once(tokenizer):
    stream = TextStream(tokenizer, ["END"], continues=True)
    assert pieces(stream, b"ENENxE") == ["", "", "EN", "", "ENx", "", "E"]
    assert stream.flush() == "" and not stream.stopped


def test_control_tokens_are_silent_but_can_be_stop_strings(tokenizer):
    ids = tokenizer.encode_prompt("a<s>bE<|im_start|>c")
    assert "".join(pieces(TextStream(tokenizer, [], continues=True), ids)) == "abEc"
    stream = TextStream(tokenizer, ["END", "<|im_start|>"], continues=True)
    assert "".join(pieces(stream, ids)) == "abE"
    assert stream.stopped


def test_sentencepiece_keeps_its_first_space_only_after_raw_text():
    tokenizer = Tokenizer(small_sentencepiece())
    ids = tokenizer.encode("the a")
    assert "".join(pieces(TextStream(tokenizer, [], continues=True), ids)) == " the a"
    assert "".join(pieces(TextStream(tokenizer, [], continues=False), ids)) == "the a"


@pytest.mark.parametrize("metadata", [small_bpe(), small_sentencepiece()])
def test_the_joined_stream_is_the_decoded_text_up_to_the_first_stop(metadata):
    tokenizer, rng = Tokenizer(metadata), random.Random(0)
    likely = tokenizer.encode_prompt("the the a h é🦙<think></s>")
    stopped = 0
    for _ in range(2000):
        ids = [rng.choice(likely) if rng.random() < 0.9 else rng.randrange(tokenizer.size) for _ in range(12)]
        stops = ["".join(rng.choices("the a\ufffd", k=rng.randint(1, 4))) for _ in range(rng.randrange(4))]
        text = tokenizer.decode(token for token in ids if not tokenizer.is_silent(token))
        ends = (text[:end] for end in range(len(text) + 1))
        cut = next((head for head in ends if head.endswith(tuple(stops))), None)
        expected = text if cut is None else min((cut.removesuffix(stop) for stop in stops), key=len)
        stream = TextStream(tokenizer, stops, continues=False)
        assert "".join(pieces(stream, ids)) == expected
        assert stream.stopped == (cut is not None)
        stopped += stream.stopped
    assert 200 < stopped < 1800


@pytest.mark.parametrize("stop", [[""], [3], 3, ["a"] * 257, ["a" * 4097]])
def test_bad_stop_strings_are_refused(tokenizer, stop):
    with pytest.raises(ferrule.Error, match=r"(?i)stop strings"):
        TextStream(tokenizer, stop, continues=True)
