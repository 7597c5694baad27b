import json

import pytest
import tokenizers
from support.vocabularies import hub_tokenizer_folder, llama_cpp_ids, shared_metadata, spelled, varied_texts
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

import ferrule
from ferrule.convert.vocabulary import vocabulary_metadata
from ferrule.text.chat import TEMPLATE_KEY, ChatTemplate
from ferrule.text.pretokenizers import PRE_TOKENIZERS
from ferrule.text.tokenizer import BYTE_LETTERS, Tokenizer
from ferrule.text.vocabulary import PREFIX, TokenType

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def from_hub(repository):
    # AutoTokenizer rebuilds SmolLM2's pre-tokenizer as GPT-2's. This class keeps the one in tokenizer.json.
    from transformers import PreTrainedTokenizerFast

    folder = hub_tokenizer_folder(repository)
    config = json.loads((folder / "config.json").read_text())
    return vocabulary_metadata(folder, config, config["vocab_size"]), PreTrainedTokenizerFast.from_pretrained(folder)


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
    """Llama 2's tokenizer.json in its newer or older layout, as transformers derives it from the scores."""
    from transformers.convert_slow_tokenizer import generate_merges

    metadata = shared_metadata("llama-spm")
    ids = {text: token for token, text in enumerate(metadata[PREFIX + "tokens"])}
    merges = generate_merges(ids, dict(zip(ids, metadata[PREFIX + "scores"].tolist(), strict=True)))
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
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[name].patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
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
