"""Write Q4_K_M files with random weights, in the published shapes of a dense model, one with experts, and a hybrid."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from ferrule.convert.conversion import write_converted
from ferrule.convert.language import import_language_model
from ferrule.convert.plan import Request, make_plan
from ferrule.convert.source import Source
from ferrule.formats.file_types import file_type
from ferrule.models.lazy import LazyTensor
from ferrule.models.registry import family_for_checkpoint

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
SHAPES = {
    "gemma-3-1b": ("gemma3_text", (262144, 1152, 6912, 26, 4, 1, 256), {"sliding_window": 512}),
    "qwen3-30b-a3b-8-layers": ("qwen3_moe", (151936, 2048, 6144, 8, 32, 4, 128), {"norm_topk_prob": True}),
    "qwen3.5-2b": (
        "qwen3_5_text",
        (248320, 2048, 6144, 24, 8, 2, 256),
        {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    ),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("names", nargs="*", default=list(SHAPES))
args = parser.parse_args()
rng = np.random.default_rng(0)
noise = rng.standard_normal(1 << 24, np.float32)


def random_tensor(name, shape):
    """Embeddings are large, so that tokens stay distinct and choose different experts."""
    if len(shape) == 1:
        return LazyTensor.of(np.full(shape, 0.5, np.float32))

    def read(start, stop):
        count = (stop - start) * int(np.prod(shape[1:]))
        return noise[rng.integers(len(noise) - count) :][:count].reshape(-1, *shape[1:]) * (
            1 if "embed" in name else 0.02
        )

    return LazyTensor(shape, read)


for name in args.names:
    model_type, sizes, others = SHAPES[name]
    config = transformers.AutoConfig.for_model(model_type, **dict(zip(SIZES.split(), sizes, strict=True)), **others)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
    tensors = {key: random_tensor(key, tuple(tensor.shape)) for key, tensor in shapes}
    family = family_for_checkpoint(settings := config.to_dict())
    with tempfile.TemporaryDirectory() as folder:
        letters = [*pre_tokenizers.ByteLevel.alphabet(), "ab"]
        tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, [("a", "b")]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.save(f"{folder}/tokenizer.json")
        imported = import_language_model(
            Path(folder), family, settings, {"general.architecture": family.architecture}, tensors
        )
    source = Source([], *imported, {})
    write_converted(
        source, make_plan(source, Request(file_type("Q4_K_M"))), args.folder / f"{name}.gguf", progress=name
    )
