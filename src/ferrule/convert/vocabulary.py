"""A checkpoint's tokenizer files to `tokenizer.*` metadata."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.base.errors import Error
from ferrule.base.files import read_json
from ferrule.text.chat import TEMPLATE_KEY
from ferrule.text.pretokenizers import DIGIT, GPT2_WORDS, PRE_TOKENIZERS
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.vocabulary import BYTE_TOKEN, MAX_TOKENS, PREFIX, SPACE_MARK, TokenType

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)

Json = Mapping[str, Any]

# transformers' name for each special token, and GGUF's (with its misspelling).
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# Checkpoints often leave tokens of these shapes unflagged; llama.cpp's converter also takes them for control tokens.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<pad>|<mask>")


def vocabulary_metadata(folder: Path, config: Json, size: int) -> dict[str, Any]:
    """`config` is the checkpoint's config.json, and `size` the number of rows in its embedding."""
    if not (folder / "tokenizer.json").is_file():
        raise Error(
            f"{folder} has no tokenizer.json. Write one with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    if not 0 < size <= MAX_TOKENS:
        raise Error(f"The model's embedding has {size:,} rows, and it must have 1 to {MAX_TOKENS:,}.")
    try:
        tokenizer = _read_json(folder / "tokenizer.json")
        settings = {**_read_json(folder / "special_tokens_map.json"), **_read_json(folder / "tokenizer_config.json")}
        keys = _vocabulary(tokenizer, settings, size)
        keys["clean_spaces"] = bool(settings.get("clean_up_tokenization_spaces"))  # for llama.cpp's decoder
        keys |= _special_tokens(keys, tokenizer, settings, (config, _read_json(folder / "generation_config.json")))
        metadata = {PREFIX + key: value for key, value in keys.items()} | _chat_templates(folder, settings)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Error(
            f"The tokenizer files in {folder} are not laid out as transformers writes them "
            f"({type(error).__name__}: {error}). Download them again."
        ) from None
    Tokenizer(metadata)  # what could not be loaded is refused before any weight is converted
    return metadata


def _read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path.exists() else None
    except (OSError, UnicodeError) as error:
        raise Error(f"Cannot read {path}: {error}.") from None


def _read_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _unsupported(what: str, value: Any) -> Error:
    return Error(f"Ferrule does not support this tokenizer's {what}: {json.dumps(value, ensure_ascii=False)[:1000]}")


def _steps(stage: Json | None) -> list[Json]:
    """A stage of tokenizer.json, with its sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    members = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for member in members for step in _steps(member)]


def _vocabulary(tokenizer: Json, settings: Json, size: int) -> dict[str, Any]:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise _unsupported("model", model.get("type"))
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise _unsupported(option, model[option])
    sentencepiece = bool(model.get("byte_fallback")) and not any(
        step["type"] == "ByteLevel" for step in _steps(tokenizer.get("pre_tokenizer"))
    )
    keys = _sentencepiece_rules(tokenizer) if sentencepiece else _byte_level_rules(tokenizer)

    tokens = [f"[PAD{token}]" for token in range(size)]
    types = np.full(size, TokenType.UNUSED, np.int32)
    for text, token in model["vocab"].items():
        if not 0 <= token < size:
            raise Error(f"The tokenizer has a token {token:,}, but the model's embedding has {size:,} rows.")
        tokens[token] = text
        types[token] = TokenType.BYTE if sentencepiece and BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL
    added = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in tokenizer.get("added_tokens", ())}
    for token, entry in added.items():
        if 0 <= token < size:  # some checkpoints list a padding or image token that has no row
            text = entry["content"]
            control = entry.get("special") or _LOOKS_LIKE_CONTROL.fullmatch(text)
            tokens[token] = text.replace(SPACE_MARK, " ") if sentencepiece and not control else text
            types[token] = TokenType.CONTROL if control else TokenType.USER_DEFINED

    # SentencePiece files need only scores, but the merges keep the checkpoint's exact order for Ferrule.
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if sentencepiece:
        # Added tokens are matched before any merging, under the spelling that they were given above.
        respelled = {text for text, token in model["vocab"].items() if tokens[token] != text}
        merges = [merge for merge in merges if respelled.isdisjoint((*merge.split(" "), merge.replace(" ", "")))]
        if (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
            types[unknown] = TokenType.UNKNOWN
            keys["unknown_token_id"] = unknown
        rank = {merge.replace(" ", ""): index for index, merge in reversed(list(enumerate(merges)))}
        keys["scores"] = np.array([-rank.get(text, len(merges)) for text in tokens], np.float32)
    return keys | {"tokens": tokens, "token_type": types, "merges": merges}


def _byte_level_rules(tokenizer: Json) -> dict[str, Any]:
    steps = _steps(tokenizer.get("pre_tokenizer"))
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    names = [name for name, row in PRE_TOKENIZERS.items() if row.patterns == patterns]
    if not names or steps[-1]["type"] != "ByteLevel":
        raise _unsupported("pre-tokenizer", steps)
    ignore_merges = bool(tokenizer["model"].get("ignore_merges"))
    exact = [name for name in names if PRE_TOKENIZERS[name].ignore_merges == ignore_merges]
    keys: dict[str, Any] = {"model": "gpt2", "pre": (exact or names)[0], "add_space_prefix": False}
    if not exact:
        keys["ignore_merges"] = ignore_merges
    for step in _steps(tokenizer.get("normalizer")):
        if step["type"] != "NFC":
            raise _unsupported("normalizer", step)
        keys["normalizer.nfc"] = True
    return keys


def _patterns(step: Json) -> list[str]:
    """The cuts that one step of a pre-tokenizer makes, spelled as in the table."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2_WORDS] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior, "invert": invert}:
            # Keeping only the matches is the same as isolating them, if every character is part of one.
            if behavior == "Isolated" or (behavior == "Removed" and invert and pattern.endswith(r"|\s+")):
                return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    raise _unsupported("pre-tokenizer", step)


def _sentencepiece_rules(tokenizer: Json) -> dict[str, Any]:
    keys: dict[str, Any] = {"model": "llama", "pre": "default", "add_space_prefix": False}
    if tokenizer["model"].get("ignore_merges"):
        keys["ignore_merges"] = True
    steps = [*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))]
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
                raise _unsupported("normalizer or pre-tokenizer", step)
    if not marks_spaces:
        raise _unsupported("handling of spaces", steps)
    return keys


def _special_tokens(keys: Json, tokenizer: Json, settings: Json, configs: tuple[Json, Json]) -> dict[str, Any]:
    ids = {text: token for token, text in enumerate(keys["tokens"])}

    def listed(role: str) -> list[int]:
        """The tokenizer's own choice, then those of config.json and generation_config.json."""
        named = settings.get(f"{role}_token")
        found = [ids.get(named["content"] if isinstance(named, dict) else named)]
        for config in configs:
            value = config.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(token for token in found if type(token) is int and 0 <= token < len(keys["tokens"])))

    result: dict[str, Any] = {f"{name}_token_id": found[0] for role, name in _ROLES.items() if (found := listed(role))}
    if len(endings := listed("eos")) > 1:
        # llama.cpp has no key for a list, and stops at these two.
        result |= dict(zip(("eot_token_id", "eom_token_id"), endings[1:], strict=False))
        result["eos_token_ids"] = np.array(endings, np.int32)

    # Where there is a post-processor, it is what transformers runs, whatever the settings say.
    processors = _steps(tokenizer.get("post_processor"))
    result["add_bos_token"] = not processors and bool(settings.get("add_bos_token"))
    for step in processors:
        match step:
            case {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": first}}, *_]}:
                result |= {"add_bos_token": True, "bos_token_id": ids[first]}
    return result


def _chat_templates(folder: Path, settings: Json) -> dict[str, Any]:
    found = (
        _read_text(folder / "chat_template.jinja")
        or _read_json(folder / "chat_template.json").get("chat_template")
        or settings.get("chat_template")
        or []
    )
    entries = [{"name": "default", "template": found}] if isinstance(found, str) else found
    templates = {re.sub("[^A-Za-z0-9]", "_", entry["name"]): entry["template"] for entry in entries}
    if not all(isinstance(template, str) for template in templates.values()):
        raise TypeError("a chat template is not a string")
    metadata: dict[str, Any] = {TEMPLATE_KEY: templates.pop("default")} if "default" in templates else {}
    if templates:
        metadata["tokenizer.chat_templates"] = list(templates)
    return metadata | {f"{TEMPLATE_KEY}.{name}": template for name, template in templates.items()}
