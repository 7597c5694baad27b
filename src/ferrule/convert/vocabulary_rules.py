"""How a tokenizer.json prepares text, as the GGUF keys that say the same. What they cannot say is refused."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

from ferrule.base.errors import Error
from ferrule.text.pretokenizers import DIGIT, GPT2_WORDS, NUMBER, PRE_TOKENIZERS, PUNCTUATION
from ferrule.text.wordpiece import CONTINUATION

Json = Mapping[str, Any]


def unsupported(what: str, value: Any) -> Error:
    return Error(f"Ferrule does not support this tokenizer's {what}: {json.dumps(value, ensure_ascii=False)[:1000]}")


def steps_of(stage: Json | None) -> list[Json]:
    """A stage of tokenizer.json, with its sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    members = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for member in members for step in steps_of(member)]


def text_rules(tokenizer: Json) -> dict[str, Any]:
    """`model`, which is "gpt2", "llama" or "bert", and the keys that go with it."""
    model = tokenizer["model"]
    kind = model.get("type") or ("WordPiece" if "max_input_chars_per_word" in model else "BPE")  # old files omit it
    if kind == "WordPiece":
        return _wordpiece_rules(tokenizer)
    if kind != "BPE" or "merges" not in model:
        raise unsupported("model", model.get("type"))
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise unsupported(option, model[option])
    byte_level = any(step["type"] == "ByteLevel" for step in steps_of(tokenizer.get("pre_tokenizer")))
    if model.get("byte_fallback") and not byte_level:
        return _sentencepiece_rules(tokenizer)
    return _byte_level_rules(tokenizer)


def _byte_level_rules(tokenizer: Json) -> dict[str, Any]:
    steps = steps_of(tokenizer.get("pre_tokenizer"))
    cuts = [_patterns(step) for step in steps]
    as_bytes = [index + 1 for index, step in enumerate(steps) if step["type"] == "ByteLevel"]
    if len(as_bytes) != 1:
        raise unsupported("pre-tokenizer", steps)
    patterns = tuple(chain(*cuts[: as_bytes[0]])), tuple(chain(*cuts[as_bytes[0] :]))
    names = [name for name, row in PRE_TOKENIZERS.items() if (row.patterns, row.byte_patterns) == patterns]
    if not names:
        raise unsupported("pre-tokenizer", steps)
    ignore_merges = bool(tokenizer["model"].get("ignore_merges"))
    exact = [name for name in names if PRE_TOKENIZERS[name].ignore_merges == ignore_merges]
    keys: dict[str, Any] = {"model": "gpt2", "pre": (exact or names)[0], "add_space_prefix": False}
    if not exact:
        keys["ignore_merges"] = ignore_merges
    for step in steps_of(tokenizer.get("normalizer")):
        if step["type"] != "NFC":
            raise unsupported("normalizer", step)
        keys["normalizer.nfc"] = True
    return keys


def _patterns(step: Json) -> list[str]:
    """The cuts that one step of a pre-tokenizer makes, spelled as in the table."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2_WORDS] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": individual}:
            return [DIGIT if individual else NUMBER]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [PUNCTUATION]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior, "invert": invert}:
            # Keeping only the matches is the same as isolating them, if every character is part of one.
            if behavior == "Isolated" or (behavior == "Removed" and invert and pattern.endswith(r"|\s+")):
                return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    raise unsupported("pre-tokenizer", step)


def _sentencepiece_rules(tokenizer: Json) -> dict[str, Any]:
    keys: dict[str, Any] = {"model": "llama", "pre": "default", "add_space_prefix": False}
    if tokenizer["model"].get("ignore_merges"):
        keys["ignore_merges"] = True
    steps = [*steps_of(tokenizer.get("normalizer")), *steps_of(tokenizer.get("pre_tokenizer"))]
    marks_spaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                keys["add_space_prefix"] = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}:
                keys |= {"add_space_prefix": scheme != "never", "metaspace.prepend_scheme": scheme}
                marks_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # no space is left to split at
            case _:
                raise unsupported("normalizer or pre-tokenizer", step)
    if not marks_spaces:
        raise unsupported("handling of spaces", steps)
    return keys


def _wordpiece_rules(tokenizer: Json) -> dict[str, Any]:
    if (prefix := tokenizer["model"]["continuing_subword_prefix"]) != CONTINUATION:
        raise unsupported("continuing_subword_prefix", prefix)
    if (steps := steps_of(tokenizer.get("pre_tokenizer"))) != [{"type": "BertPreTokenizer"}]:
        raise unsupported("pre-tokenizer", steps)
    match steps := steps_of(tokenizer.get("normalizer")):
        case [{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True} as step]:
            lowercase, accents = step["lowercase"], step.get("strip_accents")
            return {
                "model": "bert",
                "pre": "default",
                "normalizer.lowercase": lowercase,
                "normalizer.strip_accents": lowercase if accents is None else accents,
            }
    raise unsupported("normalizer", steps)
