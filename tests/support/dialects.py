"""The families' real chat templates, which TRL ships, over a vocabulary of bytes and each family's markers."""

import functools
import importlib.metadata

import numpy as np
from support.vocabularies import small_bpe

from ferrule.api.prompter import Prompter
from ferrule.runtime.generation import Generation
from ferrule.runtime.options import Options
from ferrule.runtime.replies import Reply
from ferrule.store.model import Preset
from ferrule.text.chat import TEMPLATE_KEY
from ferrule.text.tokenizer import Tokenizer

_CHATML = "<|im_start|> <|im_end|>"
_QWEN = _CHATML, "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
_MISTRAL = "[INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
_LLAMA = "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>", ""
_LIQUID = f"{_CHATML} <|tool_call_start|> <|tool_call_end|>"
_GEMMA = "<|turn> <turn|> <|think|>", '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>'
MARKERS = {  # a template -> its control tokens, and its other added tokens
    "qwen2_5": (_CHATML, "<tool_call> </tool_call>"),
    "qwen3": _QWEN,
    "qwen3_coder": _QWEN,
    "qwen3_5_think": _QWEN,
    "qwen3_8": _QWEN,
    "smollm2": (_CHATML, ""),
    "smollm3": _QWEN,
    "llama3_1": _LLAMA,
    "llama3_2": _LLAMA,
    "mistral_7b_v0_3": (_MISTRAL, ""),
    "mistral_nemo": (_MISTRAL, ""),
    "mistral_medium_3_5": (f"{_MISTRAL} [ARGS] [CALL_ID] [THINK] [/THINK]", ""),
    "gptoss": ("<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>", ""),
    "gemma3": ("<start_of_turn> <end_of_turn>", ""),
    "gemma4": _GEMMA,
    "gemma4_v10": _GEMMA,
    "lfm2": (_LIQUID, ""),
    "lfm2_2_5_v2": (_LIQUID, "<think> </think>"),
    "phi4_mini": ("<|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|>", ""),
}


def tool(name, properties, *required, **others):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": "It helps.", "parameters": parameters | others},
    }


class Family:
    """A model with no weights: a test says what it writes, or gives its logits."""

    def __init__(self, name):
        path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
        self.source = path.read_text(encoding="utf-8")
        metadata = small_bpe(*map(str.split, MARKERS[name])) | {TEMPLATE_KEY: self.source}
        self.tokenizer = Tokenizer(metadata)
        self.prompter = Prompter(metadata, self.tokenizer, 1 << 16, Preset())

    def prompt(self, messages, **options):
        return self.tokenizer.decode(self.prompter.encode(messages, Options(**options)).ids)

    def run(self, messages, logits_at, **options):
        checked = Options.of({"max_tokens": 4000} | options, self.tokenizer.size)
        task = Generation(self.prompter.prepare(messages, checked)[0], checked, self.tokenizer, 1 << 16)
        start = len(task.tokens)
        while not task.complete:
            task.consume(logits_at(len(task.tokens) - start)[None], [])
        return Reply.of(task.mailbox.take())

    def writing(self, text, messages=({"role": "user", "content": "Hi"},), **options):
        """The reply of a model that wants to write this text, with its control tokens, and then to stop."""
        ids, size = self.tokenizer.encode_prompt(text), self.tokenizer.size
        ids.append(min(self.tokenizer.stop_ids))
        return self.run(messages, lambda i: np.float32(np.arange(size) == ids[min(i, len(ids) - 1)]), **options)


family = functools.cache(Family)
