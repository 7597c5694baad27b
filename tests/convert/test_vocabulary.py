import itertools
import json

import pytest
import tokenizers
import transformers
from support.vocabularies import (
    converted,
    hub_tokenizer_folder,
    llama_2_pieces,
    llama_cpp_ids,
    shared_metadata,
    spelled,
    varied_texts,
)
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors

import ferrule
from ferrule.convert.vocabulary import vocabulary_metadata
from ferrule.text.chat import TEMPLATE_KEY, ChatTemplate
from ferrule.text.pretokenizers import PRE_TOKENIZERS
from ferrule.text.tokenizer import BYTE_LETTERS, Tokenizer
from ferrule.text.vocabulary import PREFIX, TokenType

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def from_hub(repository):
    # AutoTokenizer rebuilds SmolLM2's pre-tokenizer as GPT-2's. This class keeps the one in tokenizer.json.
    folder = hub_tokenizer_folder(repository)
    return converted(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize("repository", [SMOLLM, GPT2])
def test_ids_equal_transformers(repository):
    metadata, reference = from_hub(repository)
    tokenizer = Tokenizer(metadata)
    for text in [*varied_texts(500), "a<|endoftext|> b<|im_end|>\n", "".join(map(chr, range(0x300))), "\U00050000"]:
        assert tokenizer.encode_prompt(text) == reference.encode(text)
        assert tokenizer.encode(text) == reference.encode(text, split_special_tokens=True)


def test_chat_prompts_equal_transformers():
    metadata, reference = from_hub(SMOLLM)
    template = ChatTemplate(metadata, Tokenizer(metadata))
    for seed, roles in enumerate([["user"], ["system", "user"], ["user", "assistant", "user"]] * 20):
        texts = varied_texts(len(roles), seed)
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert template.encode(messages) == expected


def test_keys_equal_those_of_llama_cpps_converter():
    metadata, _ = from_hub(GPT2)
    for key, expected in shared_metadata("gpt-2").items():
        if key.startswith("tokenizer."):
            assert list(metadata[key]) == list(expected) if hasattr(expected, "__len__") else metadata[key] == expected


def llama_2(folder, metaspace):
    """Llama 2's tokenizer.json in its newer or older layout."""
    ids, merges = llama_2_pieces()
    reference = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if metaspace:
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    reference.add_special_tokens(["<unk>", "<s>", "</s>"])
    reference.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    reference.save(str(folder / "tokenizer.json"))
    return reference, vocabulary_metadata(folder, {"eos_token_id": 2}, 32000)


@pytest.mark.parametrize("metaspace", [False, True])
def test_sentencepiece_ids_equal_the_checkpoints(tmp_path, metaspace):
    reference, metadata = llama_2(tmp_path, metaspace)
    assert (metadata[PREFIX + "token_type"] == shared_metadata("llama-spm")[PREFIX + "token_type"]).all()
    tokenizer, texts = Tokenizer(metadata), varied_texts(400)
    for text in (f"A{first}</s>{second}" for first, second in zip(texts[::2], texts[1::2], strict=True)):
        assert tokenizer.encode_prompt(text) == reference.encode(text).ids


def test_llama_cpp_reads_our_sentencepiece_as_it_does_its_own(tmp_path):
    _, metadata = llama_2(tmp_path, metaspace=False)
    text = "".join(varied_texts(300)) + "".join(f"{' ' * count}x" for count in range(70))
    assert llama_cpp_ids(metadata, text, tmp_path) == llama_cpp_ids(shared_metadata("llama-spm"), text, tmp_path)


def small_checkpoint(folder, name="gpt-2", ignore_merges=False, **files):
    ids = {text: token for token, text in enumerate([*BYTE_LETTERS, "he", "the"])}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, [("h", "e")], ignore_merges=ignore_merges))
    row = PRE_TOKENIZERS[name]
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in row.patterns + row.byte_patterns]
    cuts.insert(len(row.patterns), pre_tokenizers.ByteLevel(False, use_regex=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<a>", "<b>"])
    tokenizer.add_tokens(["<think>", "<|user|>"])
    files["tokenizer"] = json.loads(tokenizer.to_str()) | files.get("tokenizer", {})
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return tokenizer


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("name", {row.patterns: name for name, row in PRE_TOKENIZERS.items()}.values())
def test_every_pre_tokenizer_is_recognised(tmp_path, name, ignore_merges):
    reference = small_checkpoint(tmp_path, name, ignore_merges)
    metadata = vocabulary_metadata(tmp_path, {}, 262)
    assert PRE_TOKENIZERS[metadata[PREFIX + "pre"]].patterns == PRE_TOKENIZERS[name].patterns
    text = "<think>".join(varied_texts(100))
    assert Tokenizer(metadata).encode_prompt(text) == reference.encode(text).ids


def assert_equals_transformers(tokenizer, reference, markers):
    texts = varied_texts(200)
    assert tokenizer.encode_inputs(texts) == reference(texts, add_special_tokens=False).input_ids
    for first, second, marker in zip(texts[::2], texts[1::2], itertools.cycle(markers)):
        first, second = "A" + first, "B" + second
        query, document = tokenizer.encode_inputs([first, second])
        pair = [*tokenizer.opening, *query, *tokenizer.between, *document, *tokenizer.closing]
        assert pair == reference(first, second).input_ids
        text = f"{first} {marker}\n{second}"
        assert tokenizer.encode_prompt(text) + tokenizer.closing == reference.encode(text)


@pytest.mark.parametrize("repository", [MINILM, "cross-encoder/ms-marco-MiniLM-L6-v2", "google-bert/bert-base-cased"])
def test_wordpiece_equals_transformers_here_and_in_llama_cpp(repository, tmp_path):
    folder = hub_tokenizer_folder(repository, generates=False)
    metadata, reference = converted(folder), transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = Tokenizer(metadata)
    assert_equals_transformers(tokenizer, reference, ["[SEP]", "[MASK]"])
    assert metadata[PREFIX + "token_type_count"] == 2
    for text in [*varied_texts(200), "a" * 100, "a" * 101, "[CLS] ##s ▁the İ ΟΣ", "".join(map(chr, range(0x3000)))]:
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text, add_special_tokens=False, split_special_tokens=True)
        ids = tokenizer.opening + ids + tokenizer.closing
        assert tokenizer.decode(ids) == reference.decode(ids, clean_up_tokenization_spaces=False)
    text = " ".join(varied_texts(300)).replace("한국어", "")  # stripping accents, llama.cpp loses Hangul's vowels
    assert llama_cpp_ids(metadata, text, tmp_path, special=True) == reference.encode(text)


def test_a_word_added_to_wordpiece_matches_in_any_case_and_place(tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(hub_tokenizer_folder(MINILM, generates=False))
    reference.add_tokens(["covid-19"])
    reference.save_pretrained(tmp_path)
    tokenizer, text = Tokenizer(converted(tmp_path, vocab_size=len(reference))), "PostCOVID-19s, covid-19"
    assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False)
    assert tokenizer.encode(text).count(len(reference) - 1) == 2


def gemma(folder, model_type, **options):
    """Gemma's layout around Llama 2's tokens. Runs of white space are added tokens in Gemma 3."""
    ids, merges = llama_2_pieces()
    for text in ("\n", "\n\n", "\t", "<pad>", "<eos>", "<bos>", "<mask>"):
        ids[text] = len(ids)
    reference = transformers.GemmaTokenizer(ids, [("\n", "\n"), *merges], **options)
    reference.add_tokens(["<|turn>", "<turn|>", "<|channel>", '<|"|>'], special_tokens=True)
    if model_type == "gemma3_text":
        reference.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁", "▁▁▁▁", "<table>")])
    reference.save_pretrained(folder)
    return reference, converted(folder, model_type=model_type, vocab_size=len(reference))


@pytest.mark.parametrize(
    ("model_type", "embeds", "kind"),
    [("gemma3_text", False, "llama"), ("gemma3_text", True, "llama"), ("gemma4_text", False, "gemma4")],
)
def test_gemma_equals_transformers_here_and_in_llama_cpp(tmp_path, model_type, embeds, kind):
    reference, metadata = gemma(tmp_path, model_type, add_bos_token=True, add_eos_token=embeds)
    assert metadata[PREFIX + "model"] == kind
    assert_equals_transformers(Tokenizer(metadata), reference, ["<turn|>", "<|channel>", "<table>", "</s>"])
    text = "<turn|>".join(varied_texts(300)) + "."
    assert llama_cpp_ids(metadata, text, tmp_path, special=True) == reference.encode(text)


def test_gemma_4_shows_its_markup_and_always_has_bos(tmp_path):
    reference, metadata = gemma(tmp_path, "gemma4")
    assert metadata[PREFIX + "add_bos_token"]
    for keys in ({"add_bos_token": False}, {"model": "gpt2", "pre": "gemma4"}):
        tokenizer = Tokenizer(metadata | {PREFIX + key: value for key, value in keys.items()})
        text = '<|turn><|channel>a b<|"|><turn|>'
        ids = tokenizer.encode_prompt(text)
        assert ids == [reference.bos_token_id, *reference.encode(text)]
        assert tokenizer.decode(token for token in ids if not tokenizer.is_silent(token)) == '<|channel>a b<|"|>'
        assert set(spelled(tokenizer, tokenizer.stop_ids)) == {"<eos>", "<turn|>"}


def byte_level(kind, **options):
    metadata = shared_metadata("gpt-2")
    ids = {text: token for token, text in enumerate(metadata[PREFIX + "tokens"])}
    return getattr(transformers, kind)(
        vocab=ids, merges=[tuple(merge.split(" ")) for merge in metadata[PREFIX + "merges"]], **options
    )


@pytest.mark.parametrize(
    ("kind", "name"), [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35"), ("RobertaTokenizer", "gpt-2")]
)
def test_byte_level_classes_equal_transformers(tmp_path, kind, name):
    reference = byte_level(kind)
    sides = {"<|left|>": {"lstrip": True}, "<|right|>": {"rstrip": True}, "<both>": {"lstrip": True, "rstrip": True}}
    reference.add_tokens([AddedToken(text, normalized=False, **strips) for text, strips in sides.items()])
    reference.save_pretrained(tmp_path)
    metadata = converted(tmp_path, vocab_size=len(reference) + 5)
    assert metadata[PREFIX + "pre"] == name
    assert_equals_transformers(Tokenizer(metadata), reference, sides)


def test_qwen3_embedding_closes_with_another_token_than_its_eos(tmp_path):
    reference = byte_level("Qwen2Tokenizer", eos_token="<|im_end|>")
    closing = processors.TemplateProcessing("$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", 50256)])
    reference.backend_tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), closing])
    reference.save_pretrained(tmp_path)
    metadata = converted(tmp_path, vocab_size=len(reference))
    assert_equals_transformers(Tokenizer(metadata), reference, ["<|im_end|>"])
    assert Tokenizer(metadata).stop_ids == {50256, reference.eos_token_id}
    assert (metadata[PREFIX + "add_eos_token"], metadata[PREFIX + "eos_token_id"]) == (True, 50256)


def test_falcon_cuts_numbers_among_the_letters_that_spell_bytes(tmp_path):
    reference = byte_level("GPT2Tokenizer").backend_tokenizer
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Punctuation("contiguous"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            pre_tokenizers.Digits(),
            pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
        ]
    )
    reference.save(str(tmp_path / "tokenizer.json"))
    metadata, text = converted(tmp_path, vocab_size=50257), "`+~".join(varied_texts(300))
    assert metadata[PREFIX + "pre"] == "falcon"
    assert Tokenizer(metadata).encode(text) == reference.encode(text).ids


def test_special_tokens_and_padding(tmp_path):
    small_checkpoint(
        tmp_path,
        tokenizer_config={"eos_token": {"content": "<b>"}, "added_tokens_decoder": {"999": {"content": "<pad>"}}},
        generation_config={"eos_token_id": [261, 259, 258], "pad_token_id": 999},
    )
    metadata = vocabulary_metadata(tmp_path, {"bos_token_id": 258}, 263)
    tokenizer = Tokenizer(metadata)
    assert spelled(tokenizer, range(258, 263)) == ["<a>", "<b>", "<think>", "<|user|>", "[PAD262]"]
    types = [TokenType(kind).name for kind in metadata[PREFIX + "token_type"][258:]]
    assert types == ["CONTROL", "CONTROL", "USER_DEFINED", "CONTROL", "UNUSED"]
    assert (tokenizer.bos, metadata[PREFIX + "eos_token_id"], tokenizer.stop_ids) == (258, 259, {258, 259, 261})
    assert PREFIX + "padding_token_id" not in metadata


def test_named_templates_and_the_template_file(tmp_path):
    named = [{"name": "default", "template": "A"}, {"name": "tool use", "template": "B"}]
    small_checkpoint(tmp_path, tokenizer_config={"chat_template": named})
    metadata = vocabulary_metadata(tmp_path, {}, 262)
    assert (metadata[TEMPLATE_KEY], metadata[f"{TEMPLATE_KEY}.tool_use"]) == ("A", "B")
    (tmp_path / "chat_template.jinja").write_text("Ç", encoding="utf-8")
    assert vocabulary_metadata(tmp_path, {}, 262)[TEMPLATE_KEY] == "Ç"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer.*Whitespace"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "add_prefix_space"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}}, "pre-tokenizer"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"vocab": {"a": 500}, "merges": []}}, "token 500, but .* 262 rows"),
        ({"model": {"vocab": {"a": 0}, "merges": ["a a"]}}, "needs 'aa'"),
        ({"post_processor": {"type": "Other"}}, "post-processor.*Other"),
        ({"model": {"type": "WordPiece", "continuing_subword_prefix": "@@"}}, "prefix.*@@"),
        ({"model": {"type": "WordPiece", "continuing_subword_prefix": "##"}}, "pre-tokenizer"),
        ({"model": []}, "not laid out"),
        ({"added_tokens": [{"id": "x"}]}, "not laid out"),
    ],
)
def test_a_tokenizer_that_cannot_be_kept_exactly_is_refused(tmp_path, change, message):
    small_checkpoint(tmp_path, tokenizer=change)
    with pytest.raises(ferrule.Error, match=message):
        vocabulary_metadata(tmp_path, {}, 262)


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(ferrule.Error, match=r"no tokenizer\.json"):
        vocabulary_metadata(tmp_path, {}, 262)
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs")
    with pytest.raises(ferrule.Error, match=r"tokenizer\.json is not valid JSON"):
        vocabulary_metadata(tmp_path, {}, 262)
