import itertools
import random
import re
import time

import pytest
from support.peer import llama_cpp
from support.vocabularies import llama_cpp_ids, shared_metadata, small_bpe, varied_texts

from ferrule.text.pretokenizers import PRE_TOKENIZERS
from ferrule.text.tokenizer import BYTE_LETTERS, Tokenizer
from ferrule.text.vocabulary import PREFIX

ONE_OF_EACH_ROW = {row: name for name, row in reversed(PRE_TOKENIZERS.items())}.values()


def revealing_vocabulary(text, name):
    """Every two neighbouring bytes merge, so a cut in the wrong place changes the ids. No merge makes "the"."""
    letters = [BYTE_LETTERS[byte] for byte in text.encode()]
    pairs = sorted(set(itertools.pairwise(letters)))
    random.Random(0).shuffle(pairs)
    tokens = [*BYTE_LETTERS, *map("".join, pairs), "the"]
    keys = {"model": "gpt2", "pre": name, "tokens": tokens, "merges": [" ".join(pair) for pair in pairs]}
    return {PREFIX + key: value for key, value in keys.items()}


def comparable_text(name):
    """Varied text, less what llama.cpp cuts in another way than the model does."""
    text = "".join(varied_texts(300)) + "1234567 " + " " * 600 + "."
    if r"\p{Lu}" in PRE_TOKENIZERS[name].patterns[0]:
        text = re.sub("[ÉПïриветм\u0301]", "", text)  # it tells case apart in ASCII alone
    if name == "kimi-k2":
        text = re.sub("[A-Z\u094d\u0947]", "", text)  # here it cuts at no change of case, but at every combining mark
    if name == "falcon":
        # The model seeks digits among the letters that spell bytes: it finds false ones, and misses Arabic ones.
        text = "".join(
            each for each in text.replace("٣", "") if set(each.encode()).isdisjoint("²³¹¼½¾".encode("latin-1"))
        )
        text = re.sub(r" +(?=\d)", "", text)  # and it parts a number from the space before it
    if name in ("deepseek-coder", "deepseek-llm"):
        text = re.sub("[\u00a0\u3000]", "", text)  # here it takes only ASCII for white space
    return text


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_every_cut_equals_llama_cpps(name, tmp_path):
    llama_cpp()
    text = comparable_text(name)
    metadata = revealing_vocabulary(text, name)
    assert Tokenizer(metadata).encode(text) == llama_cpp_ids(metadata, text, tmp_path)


@pytest.mark.parametrize("name", ONE_OF_EACH_ROW)
def test_a_real_vocabulary_under_each_name_equals_llama_cpp(name, tmp_path):
    metadata, text = shared_metadata("gpt-2") | {PREFIX + "pre": name}, comparable_text(name)
    assert llama_cpp_ids(metadata, text, tmp_path) == Tokenizer(metadata).encode(text)


@pytest.mark.parametrize("name", ONE_OF_EACH_ROW)
def test_long_runs_take_no_quadratic_time(name):
    tokenizer = Tokenizer(small_bpe(pre=name))
    text = "".join(character * 131_072 + "€" for character in "aA1 \n.")
    start = time.process_time()
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert time.process_time() - start < 10
