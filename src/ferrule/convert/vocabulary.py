"""A checkpoint's tokenizer files to `tokenizer.*` metadata."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.base.errors import Error
from ferrule.base.files import read_json
from ferrule.convert.vocabulary_roles import special_tokens
from ferrule.convert.vocabulary_rules import Json, text_rules
from ferrule.text.chat import TEMPLATE_KEY
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.vocabulary import BYTE_TOKEN, MAX_TOKENS, PREFIX, SPACE_MARK, TokenType
from ferrule.text.wordpiece import CONTINUATION

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)

# Checkpoints often leave tokens of these shapes unflagged; llama.cpp's converter also takes them for control tokens.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<pad>|<mask>")
# Gemma 4 flags these as special, but a reply's reasoning and tool calls cannot be read without them.
_GEMMA4_MARKUP = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
}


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
        keys = _vocabulary(tokenizer, settings, config, size)
        keys["clean_spaces"] = bool(settings.get("clean_up_tokenization_spaces"))  # for llama.cpp's decoder
        generation = _read_json(folder / "generation_config.json")
        keys |= special_tokens(keys["tokens"], tokenizer, settings, (config, generation))
        if suppressed := _suppressed_tokens(generation, size):
            keys["suppress_tokens"] = np.array(suppressed, np.int32)
        if keys["model"] == "gemma4":
            keys["add_bos_token"] = True  # the model needs it, though its post-processor may add none
        if keys["model"] == "bert" or "type_vocab_size" in config:
            keys["token_type_count"] = int(config.get("type_vocab_size", 2))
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


def _vocabulary(tokenizer: Json, settings: Json, config: Json, size: int) -> dict[str, Any]:
    model, keys = tokenizer["model"], text_rules(tokenizer)
    sentencepiece, wordpiece = keys["model"] == "llama", keys["model"] == "bert"
    gemma4 = str(config.get("model_type")).startswith("gemma4")
    if gemma4 and sentencepiece and not keys["add_space_prefix"]:
        keys["model"] = "gemma4"

    tokens = [f"[PAD{token}]" for token in range(size)]
    types = np.full(size, TokenType.UNUSED, np.int32)
    for text, token in model["vocab"].items():
        if not 0 <= token < size:
            raise Error(f"The tokenizer has a token {token:,}, but the model's embedding has {size:,} rows.")
        tokens[token] = text
        types[token] = TokenType.BYTE if sentencepiece and BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL
    added = _added_tokens(tokenizer, settings, size)
    for token, entry in added.items():
        text = entry["content"]
        if (entry.get("special") or _LOOKS_LIKE_CONTROL.fullmatch(text)) and not (gemma4 and text in _GEMMA4_MARKUP):
            tokens[token], types[token] = text, TokenType.CONTROL
        elif sentencepiece and SPACE_MARK in text and tokens[token] == text and entry.get("normalized") is False:
            pass  # Gemma's runs of spaces: they are sought before spaces become marks, so only merges make them
        else:
            tokens[token] = text.replace(SPACE_MARK, " ") if sentencepiece else text
            types[token] = TokenType.USER_DEFINED
    for side in ("lstrip", "rstrip"):
        stripping = [token for token, entry in added.items() if entry.get(side)]
        if stripping or config.get("model_type") == "phi3":  # for which no list would mean Phi-3's own
            keys[f"{side}_token_ids"] = np.array(stripping, np.int32)

    if (sentencepiece or wordpiece) and (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
        types[unknown] = TokenType.CONTROL if wordpiece else TokenType.UNKNOWN
        keys["unknown_token_id"] = unknown
    if wordpiece:
        words = np.isin(types, (TokenType.NORMAL, TokenType.USER_DEFINED))
        tokens = [_with_word_mark(text) if word else text for text, word in zip(tokens, words, strict=True)]
    else:
        keys |= _merges(model, tokens, sentencepiece=sentencepiece)
    return keys | {"tokens": tokens, "token_type": types}


def _suppressed_tokens(generation: Json, size: int) -> list[int]:
    listed = generation.get("suppress_tokens")
    return [token for token in listed if type(token) is int and 0 <= token < size] if isinstance(listed, list) else []


def _added_tokens(tokenizer: Json, settings: Json, size: int) -> dict[int, Json]:
    added = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in tokenizer.get("added_tokens", ())}
    # Some checkpoints list a padding or image token that has no row.
    return {token: entry for token, entry in added.items() if 0 <= token < size}


def _with_word_mark(text: str) -> str:
    rest = text.removeprefix(CONTINUATION)
    return rest if rest not in ("", text) else SPACE_MARK + text


def _merges(model: Json, tokens: list[str], *, sentencepiece: bool) -> dict[str, Any]:
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if not sentencepiece:
        return {"merges": merges}
    # Added tokens are matched before any merging, under the spelling that they have in `tokens`.
    respelled = {text for text, token in model["vocab"].items() if tokens[token] != text}
    merges = [merge for merge in merges if respelled.isdisjoint((*merge.split(" "), merge.replace(" ", "")))]
    rank = {merge.replace(" ", ""): index for index, merge in reversed(list(enumerate(merges)))}
    # SentencePiece files need only scores, but the merges keep the checkpoint's exact order for Ferrule.
    return {"merges": merges, "scores": np.array([-rank.get(text, len(merges)) for text in tokens], np.float32)}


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
