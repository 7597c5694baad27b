"""Files from Ollama's converter, seen as llama.cpp's converter would have written them."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule import gguf
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.graph.ops import Weight
from ferrule.layers.derived import Derived
from ferrule.layers.settings import Settings
from ferrule.models.language.gpt_oss import mxfp4_blocks

_ARCHITECTURE, _TOKENIZER = "general.architecture", "tokenizer.ggml."
_MXFP4, _FIRST_MXFP4_ID = TENSOR_TYPES["MXFP4"], 4


@dataclass
class Standard(gguf.Keys):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Weight]

    @property
    def settings(self) -> Settings:
        return Settings(self, self.metadata[_ARCHITECTURE])

    def state(self, values: Mapping[str, Any]) -> None:
        self.metadata |= {self.key(name): value for name, value in values.items()}

    def key(self, name: str) -> str:
        return name if name.startswith(_TOKENIZER) else self.settings.key(name)


@dataclass(frozen=True)
class Dialect:
    """Keys are given without their architecture's prefix."""

    written: str  # the architecture that such a file states
    signs: str = ""  # keys and tensors of which any one gives the dialect away. With none, it applies to every file.
    architecture: str = ""
    keys: Mapping[str, str | None] = field(default_factory=dict)  # to their usual names, or None to drop one
    assumed: Mapping[str, Any] = field(default_factory=dict)  # where the file has no value, or only a placeholder
    tensors: Mapping[str, str | None] = field(default_factory=dict)  # patterns, likewise
    mend: Callable[[Standard], None] = lambda _: None


def standard(file: gguf.File) -> Standard:
    """Files in no dialect come through as they are."""
    view = Standard(file.path, dict(file.metadata), dict(file.tensors))
    for dialect in _DIALECTS:
        if view.value(_ARCHITECTURE, str) == dialect.written:
            signs = (sign in view.tensors or view.key(sign) in view.metadata for sign in dialect.signs.split())
            if not dialect.signs or any(signs):
                _translate(view, dialect)
    return view


def _translate(view: Standard, dialect: Dialect) -> None:
    prefix, architecture = f"{dialect.written}.", dialect.architecture or dialect.written
    view.metadata = {
        architecture + key[len(dialect.written) :] if key.startswith(prefix) else key: value
        for key, value in view.metadata.items()
    } | {_ARCHITECTURE: architecture}
    for old, new in dialect.keys.items():
        if (value := view.metadata.pop(view.key(old), None)) is not None and new:
            view.metadata.setdefault(view.key(new), value)
    view.state({name: value for name, value in dialect.assumed.items() if _is_blank(view.metadata.get(view.key(name)))})
    for pattern, new in dialect.tensors.items():
        kept = (name for name in view.tensors if new is not None or not re.search(pattern, name))
        view.tensors = {re.sub(pattern, new or "", name): view.tensors[name] for name in kept}
    dialect.mend(view)


def _is_blank(value: object) -> bool:
    """Ollama's converter writes Go's zero, or "default", for what a checkpoint does not state."""
    return value is None or (type(value) in (str, int, float) and value in ("", "default", 0))


def _llama(view: Standard) -> None:
    """The first Llama 3 files are older than the key that names a pre-tokenizer."""
    tokens = view.metadata.get(f"{_TOKENIZER}tokens")
    if isinstance(tokens, list) and tokens[128000:128010:9] == ["<|begin_of_text|>", "<|eot_id|>"]:
        _translate(view, Dialect("llama", assumed={f"{_TOKENIZER}pre": "llama-bpe"}))


def _gemma3(view: Standard) -> None:
    settings = view.settings
    if settings.word("rope.scaling.type", "") == "yarn":
        raise settings.refuse("Ollama's files of Gemma 3 with YaRN are not supported. Use one from the hub")
    # Ollama mends these two by the number of layers, which tells the published sizes apart.
    if settings.count("block_count") == 26:
        view.state({"final_logit_softcapping": 0.0})
    elif settings.count("block_count") in (34, 48, 62):
        view.state({"rope.scaling.factor": 8.0})
    # The vocabulary may have tokens for images that the table has no rows for, or lack the table's spare rows.
    if (table := view.tensors.get("token_embd.weight")) and len(table.shape) == 2:
        tokens = view.metadata.get(f"{_TOKENIZER}tokens")
        if isinstance(tokens, list) and 0 < abs(spare := table.shape[0] - len(tokens)) <= 1024:
            view.state({f"{_TOKENIZER}tokens": [*tokens, *(f"[PAD{n}]" for n in range(spare))][: table.shape[0]]})
            for name, unused in ((f"{_TOKENIZER}scores", -1e3), (f"{_TOKENIZER}token_type", 5)):
                if isinstance(values := view.metadata.get(name), np.ndarray):
                    view.state({name: np.append(values, np.full(max(spare, 0), unused))[: table.shape[0]]})


def _gemma4(view: Standard) -> None:
    if view.metadata.get(f"{_TOKENIZER}model") == "llama":
        view.state({f"{_TOKENIZER}model": "gemma4"})


def _gpt_oss(view: Standard) -> None:
    """The first files kept the checkpoint's layout: its MXFP4 blocks, and gate rows that alternate with the up's."""
    for name, tensor in list(view.tensors.items()):
        if isinstance(tensor, gguf.Tensor) and tensor.type_id == _FIRST_MXFP4_ID:
            view.tensors[name] = _from_first_mxfp4(view, tensor)
        if "ffn_gate_up_exps" in name:
            joined = view.tensors.pop(name)
            if len(joined.shape) < 2 or joined.shape[1] % 2:
                raise view.settings.refuse(f"{name} cannot be split into a gate and an up half")
            view.tensors |= {
                name.replace("gate_up", part): _alternate(joined, i) for i, part in enumerate(("gate", "up"))
            }


def _from_first_mxfp4(view: Standard, tensor: gguf.Tensor) -> Weight:
    stored = copy.copy(tensor)
    stored.type_id, stored.nbytes = _MXFP4.id, tensor.size // 32 * 17
    if stored.nbytes > tensor.nbytes or math.prod(tensor.shape[-1:]) % 32:
        raise view.settings.refuse(f"{tensor.name} is cut short. Pull the model again")

    def compute() -> NDArray[np.uint8]:
        blocks = stored.raw().reshape(-1, 17)
        return mxfp4_blocks(blocks[:, 0], blocks[:, 1:])

    return Derived(tensor.name, tensor.shape, compute, _MXFP4, stored)


def _alternate(joined: Weight, first: int) -> Weight:
    def compute() -> NDArray[Any]:
        return (joined.raw() if joined.type.quantized else joined.raw().view(joined.type.dtype))[:, first::2]

    experts, rows, *rest = joined.shape
    return Derived(joined.name, (experts, rows // 2, *rest), compute, joined.type, joined)


def _rows_of(tensor: str, key: str) -> Callable[[Standard], None]:
    """For a width that the file leaves out, or states wrongly."""

    def mend(view: Standard) -> None:
        if (matrix := view.tensors.get(tensor)) and len(matrix.shape) > 1:
            view.state({key: matrix.shape[-2]})

    return mend


def _mistral3(view: Standard) -> None:
    if "rope.scaling.original_context_length" in view.settings:
        view.metadata.setdefault(view.key("attention.temperature_scale"), 0.1)


def _qwen35(view: Standard) -> None:
    view.settings.require("ssm.v_head_reordered", True)
    if isinstance(key_heads := view.metadata.get(view.key("attention.head_count_kv")), np.ndarray):
        view.state({"attention.recurrent_layers": key_heads == 0})


_PRE = f"{_TOKENIZER}pre"
_DIALECTS = (
    Dialect("llama", mend=_llama),
    Dialect(
        "gemma3",
        f"rope.local.freq_base rope.global.freq_base mm.tokens_per_image vision.block_count dense.0.weight "
        f"{_TOKENIZER}add_padding_token {_TOKENIZER}add_unknown_token",
        keys={"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"},
        assumed={
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 1e6,
            f"{_TOKENIZER}add_space_prefix": False,
        },
        tensors={r"^vision_tower\.": None},
        mend=_gemma3,
    ),
    Dialect(
        "gemma3",
        "dense.0.weight",
        "gemma-embedding",
        keys={"attention.causal": None, "attention.sliding_window_pattern": None},
        tensors={r"^dense\.0": "dense_2", r"^dense\.1": "dense_3", r"^norm\.": "output_norm."},
    ),
    Dialect(
        "gemma4",
        keys={"rope.local.freq_base": "rope.freq_base_swa"},
        tensors={r"^model\.vision_tower\.": None, r"ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale"},
        mend=_gemma4,
    ),
    Dialect(
        "gptoss",
        architecture="gpt-oss",
        assumed={"rope.scaling.type": "yarn", _PRE: "gpt-4o"},
        tensors={r"attn_out\.": "attn_output.", r"attn_sinks$": "attn_sinks.weight", "ffn_norm": "post_attention_norm"},
        mend=_gpt_oss,
    ),
    Dialect(
        "lfm2",
        "output_norm.weight",
        assumed={_PRE: "lfm2"},
        tensors={"^output_norm": "token_embd_norm"},
        mend=_rows_of("blk.0.ffn_gate.weight", "feed_forward_length"),
    ),
    Dialect(
        "mistral3",
        "rope.scaling.beta_fast rope.scaling_beta vision.block_count",
        keys={
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        },
        assumed={
            "rope.scaling.type": "none",
            "rope.scaling.yarn_beta_fast": 32.0,
            "rope.scaling.yarn_beta_slow": 1.0,
            _PRE: "tekken",
        },
        mend=_mistral3,
    ),
    Dialect("qwen25vl", architecture="qwen2vl", assumed={_PRE: "qwen2"}),
    Dialect(
        "qwen3vlmoe", "vision.block_count", mend=_rows_of("blk.0.ffn_gate_exps.weight", "expert_feed_forward_length")
    ),
    *(
        Dialect(
            name,
            keys={"norm_top_k_prob": "expert_weights_norm"},
            tensors={r"ssm_dt$": "ssm_dt.bias", r"^mtp\.": None},
            mend=_qwen35,
        )
        for name in ("qwen35", "qwen35moe")
    ),
)
