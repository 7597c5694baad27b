"""A language model's checkpoint, as GGUF metadata and tensors."""

from pathlib import Path
from typing import Any

from ferrule.base.errors import Error
from ferrule.base.files import read_json
from ferrule.convert import checkpoint
from ferrule.convert.checkpoint import Unwritten
from ferrule.convert.vocabulary import vocabulary_metadata
from ferrule.layers.pooling import Pooling
from ferrule.layers.settings import ModelSettings
from ferrule.models.assembly import language_model, model_settings
from ferrule.models.checkpoint import Config
from ferrule.models.family import LanguageFamily
from ferrule.models.lazy import Tensors
from ferrule.models.rope_import import rope_tensors
from ferrule.models.tensor_import import renamed, stacked_experts

_POOLING_MODES = {"mean": Pooling.MEAN, "cls": Pooling.CLS, "lasttoken": Pooling.LAST}


def import_language_model(
    folder: Path, family: LanguageFamily, config: Config, general: dict[str, Any], tensors: Tensors
) -> tuple[dict[str, Any], Tensors]:
    config = {**family.model_types[config["model_type"]], **config}
    keys, tensors = family.checkpoint_settings(config), renamed(tensors, family.names, family.model_types)
    if not (embedding := tensors.get("token_embd.weight")) or len(embedding.shape) != 2:
        raise Error(f"The checkpoint in {folder} has no table of token embeddings. Download it again.")
    module_keys, module_tensors = _embedding_modules(folder)
    keys |= module_keys | {"vocab_size": (size := embedding.shape[0])}
    metadata = general | {f"{family.architecture}.{key}": value for key, value in keys.items()}
    metadata |= vocabulary_metadata(folder, config, size)

    def settings() -> ModelSettings:
        return model_settings(Unwritten.of(folder, metadata, tensors), size)

    tensors = stacked_experts(family.arrange(settings(), tensors)) | module_tensors
    if "rope.dimension_count" in keys:
        tensors |= rope_tensors(config, keys["rope.dimension_count"])
    generates = language_model(settings()).use == "generate"
    if generates and "output.weight" not in tensors and not config.get("tie_word_embeddings"):
        raise Error("The checkpoint lacks lm_head.weight, and its config.json does not tie it to the embeddings.")
    return metadata, tensors


def _embedding_modules(folder: Path) -> tuple[dict[str, Any], Tensors]:
    """The pooling and the projections that sentence-transformers puts after the model."""
    keys, tensors, free_names = dict[str, Any](), Tensors(), ["dense_2", "dense_3"]
    for kind, place in checkpoint.modules(folder):
        settings = read_json(folder / place / checkpoint.CONFIG) if kind in ("Pooling", "Dense") else {}
        if kind == "Pooling":
            flagged = [key.split("_")[2] for key, on in settings.items() if key.startswith("pooling_mode_") and on]
            stated = settings.get("pooling_mode") or flagged
            mode = "+".join(map(str, stated)) if isinstance(stated, list) else str(stated)
            if mode not in _POOLING_MODES or settings.get("pooling_mode_mean_sqrt_len_tokens"):
                raise Error(f"The checkpoint pools by {mode!r}. Supported: {', '.join(_POOLING_MODES)}.")
            keys["pooling_type"] = _POOLING_MODES[mode].value
        elif kind == "Dense" and free_names and str(settings.get("activation_function")).endswith("Identity"):
            name = free_names.pop(0)
            tensors |= renamed(checkpoint.read_tensors(checkpoint.weight_files(folder / place)), {"linear": name})
            keys |= {f"{name}_feat_{side}": settings.get(f"{side}_features", 0) for side in ("in", "out")}
        elif kind != "Normalize":
            raise Error(f"The checkpoint's step {place} is not supported: only pooling and two plain projections are.")
    return keys, tensors
