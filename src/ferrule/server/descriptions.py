"""What can be told of a model without loading its weights."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ferrule import gguf
from ferrule.base.errors import Error
from ferrule.gguf import summary
from ferrule.models.assembly import Use, language_model, model_settings
from ferrule.models.codec import CodecFamily
from ferrule.models.dialects import standard
from ferrule.models.registry import family_for_file
from ferrule.server.shapes import Object
from ferrule.store.catalog import Model
from ferrule.text.chat import TEMPLATE_KEY, ChatTemplate, has_chat_template
from ferrule.text.tokenizer import Tokenizer

_CAPABILITIES = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}


@dataclass(frozen=True)
class Outline:
    """A damaged file has an empty one, so that it can still be listed and deleted."""

    family: str = ""
    weights: int = 0
    file_type: str = "unknown"
    has_template: bool = False
    context: int = 0
    width: int = 0


def outline(model: Model) -> Outline:
    return _outline(model.path, model.digest)


def has_template(model: Model) -> bool:
    return bool(model.preset.template or model.preset.renderer) or outline(model).has_template


def use_of(model: Model) -> Use | Literal["codec", "unknown"]:
    return _use(model.path, model.digest)


def is_codec(model: Model) -> bool:
    return use_of(model) == "codec"


@functools.lru_cache(1024)
def _use(path: Path, digest: str) -> Use | Literal["codec", "unknown"]:
    with contextlib.suppress(Error), gguf.open(path) as written:
        with contextlib.suppress(Error):
            family_for_file(written, CodecFamily)
            return "codec"
        tokens = (file := standard(written)).metadata.get("tokenizer.ggml.tokens", ())
        return language_model(model_settings(file, len(tokens) if _is_array(tokens) else 0)).use
    return "unknown"


@functools.lru_cache(1024)
def _outline(path: Path, digest: str) -> Outline:
    with contextlib.suppress(Error), gguf.open(path) as file:
        kind, metadata = summary.file_type(file)[0], file.metadata
        weights = sum(tensor.size for tensor in file.tensors.values())
        sizes = (summary.count(metadata, key) for key in ("context_length", "embedding_length"))
        family = str(metadata.get("general.architecture", ""))
        return Outline(family, weights, kind.name if kind else "unknown", has_chat_template(metadata), *sizes)
    return Outline()


def particulars(model: Model, context: int | None, verbose: bool) -> Object:
    """For /api/show. Clients size their prompts by the context here, so it is the one that the server will use."""
    with gguf.open(model.path) as file:
        info: Object = {
            key: (value.tolist() if hasattr(value, "tolist") else list(value)) if _is_array(value) else value
            for key, value in file.metadata.items()
            if verbose or not (key.startswith(TEMPLATE_KEY) or (_is_array(value) and len(value) > 1024))
        }
        info["general.parameter_count"] = (brief := outline(model)).weights
        if context and brief.context:
            info[f"{brief.family}.context_length"] = context
        tensors = [
            {"name": each.name, "type": each.type_name, "shape": each.shape[::-1]} for each in file.tensors.values()
        ]
        # The one that runs. From `.Suffix` in a Go template, Continue would take it that it can send a `suffix`.
        template = str(model.preset.over(file.metadata).get(TEMPLATE_KEY, ""))
        return {"model_info": info, "tensors": tensors, "template": template, "capabilities": _able(model, file)}


def _able(model: Model, written: gguf.File) -> list[str]:
    """Under Ollama's names. A codec has none, nor has a model that Ferrule cannot run."""
    if (use := use_of(model)) not in _CAPABILITIES:
        return []
    able = []
    with contextlib.suppress(Error):
        tokenizer = Tokenizer((file := standard(written)).metadata)
        able.append(_CAPABILITIES[use])
        if use == "generate":
            template = ChatTemplate(model.preset.over(file.metadata), tokenizer)
            able += ["tools", *["thinking"] * template.renderer.thinks]
    return able


def _is_array(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)
