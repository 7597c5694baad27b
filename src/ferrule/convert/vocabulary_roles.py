"""Which of a checkpoint's tokens begin, end and part its texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.convert.vocabulary_rules import Json, steps_of, unsupported

# transformers' name for each special token, and GGUF's (with its misspelling).
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}


def special_tokens(tokens: list[str], tokenizer: Json, settings: Json, configs: Sequence[Json]) -> dict[str, Any]:
    ids = {text: token for token, text in enumerate(tokens)}

    def listed(role: str) -> list[int]:
        """The tokenizer's own choice, then those of config.json and generation_config.json."""
        named: Any = settings.get(f"{role}_token")
        found = [ids.get(named["content"] if isinstance(named, dict) else named)]
        for config in configs:
            value = config.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(token for token in found if type(token) is int and 0 <= token < len(tokens)))

    result: dict[str, Any] = {f"{name}_token_id": found[0] for role, name in _ROLES.items() if (found := listed(role))}
    endings = listed("eos")
    # Where there is a post-processor, it is what transformers runs, whatever the settings say.
    processors = steps_of(tokenizer.get("post_processor"))
    result |= {flag: not processors and bool(settings.get(flag)) for flag in ("add_bos_token", "add_eos_token")}
    for step in processors:
        opening, between, closing = _frame(step)
        if len(opening) > 1 or len(closing) > 1:
            raise unsupported("post-processor", step)
        if opening:
            result |= {"add_bos_token": True, "bos_token_id": opening[0]}
        if closing:
            # GGUF can close a text only with EOS. Qwen3-Embedding names another, which stays a way to end a reply.
            endings = list(dict.fromkeys(closing + endings))
            result |= {"add_eos_token": True, "eos_token_id": closing[0], "add_sep_token": between == closing * 2}
            if between and set(between) == set(closing):
                result["seperator_token_id"] = closing[0]
        if opening or closing or between:
            result["between_token_ids"] = np.array(between, np.int32)
    if len(endings) > 1:
        # llama.cpp has no key for a list, and stops at these two.
        result |= dict(zip(("eot_token_id", "eom_token_id"), endings[1:], strict=False))
        result["eos_token_ids"] = np.array(endings, np.int32)
    return result


def _frame(step: Json) -> tuple[list[int], list[int], list[int]]:
    """What one step of a post-processor puts before a text, between the two of a pair, and after a text."""
    match step:
        case {"type": "ByteLevel"}:
            return [], [], []
        case {"type": "BertProcessing" | "RobertaProcessing" as kind, "cls": [_, first], "sep": [_, last]}:
            return [first], [last] if kind == "BertProcessing" else [last, last], [last]
        case {"type": "TemplateProcessing"}:
            opening, closing = _around_texts(step, "single")
            _, between, _ = _around_texts(step, "pair")
            return opening, between, closing
    raise unsupported("post-processor", step)


def _around_texts(step: Json, template: str) -> list[list[int]]:
    runs: list[list[int]] = [[]]
    for item in step[template]:
        if "Sequence" in item:
            runs.append([])
        else:
            runs[-1] += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return runs
