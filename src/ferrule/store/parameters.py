"""Ollama's parameters, in Ferrule's terms."""

from collections.abc import Mapping
from typing import Any

from ferrule.base.errors import Error, unknown_name

_SAME = "temperature top_k top_p min_p repeat_penalty repeat_last_n presence_penalty frequency_penalty seed stop"
_OPTIONS = {name: name for name in _SAME.split()} | {"num_predict": "max_tokens"}
_LEAST = {"num_predict": 1, "top_k": 1, "seed": 0}  # anything less means no limit, or none chosen
# These size Ollama's buffers and place its work, or are no longer read by Ollama itself.
_WITHOUT_EFFECT = (
    "num_ctx num_keep num_batch num_gpu main_gpu num_thread use_mmap draft_num_predict "
    "use_mlock low_vram f16_kv numa vocab_only logits_all num_gqa embedding_only rope_frequency_base "
    "rope_frequency_scale penalize_newline tfs_z mirostat mirostat_eta mirostat_tau"
)


def as_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of `LLM.generate`. A parameter that would change the reply, and has no such keyword, is refused."""
    options: dict[str, Any] = {}
    for name, value in parameters.items():
        if value is None or name in _WITHOUT_EFFECT.split() or (name, value) == ("typical_p", 1):
            continue
        if name == "typical_p":
            raise Error("The parameter typical_p is not supported. Set it to 1, and use min_p or top_p.")
        if name not in _OPTIONS:
            raise unknown_name("parameter", name, _OPTIONS)
        if name in _LEAST and isinstance(value, int | float) and value < _LEAST[name]:
            value = 0 if name == "top_k" else None
        elif isinstance(value, float) and value.is_integer():  # Go writes all of JSON's numbers alike
            value = int(value)
        options[_OPTIONS[name]] = value
    return options
