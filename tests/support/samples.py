"""Small made-up GGUF files and checkpoints, written by libraries other than Ferrule."""

import json

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def foreign_file(path, metadata=None, tensors=None, *, alignment=None, **writer_options):
    """A file from the gguf package. A tensor is an array, or a pair of stored bytes and a type's name."""
    metadata = dict(metadata or {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **writer_options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if isinstance(value, np.generic):
            writer.add_key_value(key, value.item(), gguf.GGUFValueType[value.dtype.name.upper()])
        elif type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        raw, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, raw, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def noise(*shape, seed=0, dtype=np.float32):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) / 20).astype(dtype)


def sample_file(path, **options):
    """A few keys and tensors of several kinds. The last tensor needs padding."""
    metadata = {
        "general.name": "sample",
        "llama.block_count": 1,
        "llama.rope.freq_base": 10000.0,
        "small": np.int8(-3),
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.tokens": ["a", "", "语言", "b c"],
        "tokenizer.ggml.scores": [0.5, -1.0, 2.0, 0.0],
    }
    tensors = {
        "first.weight": noise(3, 64, dtype=np.float16),
        "second.weight": (gguf.quantize(noise(2, 3, 32), gguf.GGMLQuantizationType.Q8_0), "Q8_0"),
        "ids": np.arange(6, dtype=np.int32).reshape(2, 3),
        "last.bias": noise(5),
    }
    return foreign_file(path, metadata, tensors, **options)


def retyped(path, tensor, type_id):
    """Give a tensor another type id, in place."""
    field = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == tensor).field
    field.parts[4][0] = type_id
    return path


def llama_shapes(path, *, layers=2, row=256, key_heads=8, experts=0, tied=True, extra=None):
    """An F16 file with Llama's keys and names, whose matrices have only two rows each. It cannot be run."""
    metadata = {
        "llama.block_count": layers,
        "llama.context_length": 64,
        "llama.embedding_length": row,
        "llama.feed_forward_length": row,
        "llama.attention.head_count": 8,
        "llama.attention.head_count_kv": key_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.vocab_size": 2,
        "general.file_type": 1,
    }
    if experts:
        metadata |= {"llama.expert_count": experts, "llama.expert_used_count": 2}
    shapes = {"token_embd": (2, row), "output_norm": (row,)} | ({} if tied else {"output": (2, row)})
    for layer in range(layers):
        block = {"attn_norm": (row,)} | {f"attn_{name}": (2, row) for name in ("q", "k", "v", "output")}
        if experts:
            block |= {f"ffn_{name}_exps": (experts, 2, row) for name in ("gate", "up", "down")}
            block["ffn_gate_inp"] = (experts, row)
        else:
            block |= {f"ffn_{name}": (2, row) for name in ("gate", "up", "down")}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    tensors = {
        f"{name}.weight": noise(*shape, seed=seed, dtype=np.float32 if "norm" in name or "inp" in name else np.float16)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return foreign_file(path, metadata, tensors | (extra or {}))


def importance_file(path, sums, counts=None):
    """An importance matrix in llama-imatrix's GGUF format, from each tensor's sums, [experts, weights a row]."""
    tensors = {}
    for name, values in sums.items():
        tensors[f"{name}.in_sum2"] = np.float32(values)
        tensors[f"{name}.counts"] = np.float32((counts or {}).get(name, np.ones(len(values)))).reshape(-1, 1)
    metadata = {"imatrix.datasets": ["text"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    return foreign_file(path, {"general.type": "imatrix"} | metadata, tensors)


def importance_for(model, path):
    """An importance matrix with uneven values for every matrix in the model's layers."""
    sums = {
        tensor.name: noise(int(np.prod(tensor.data.shape[:-2])), tensor.data.shape[-1], seed=1) ** 2
        for tensor in gguf.GGUFReader(model).tensors
        if tensor.name.startswith("blk.") and tensor.data.ndim > 1
    }
    return importance_file(path, sums)


def checkpoint_folder(folder, *, width=64, shards=1, seed=0, dtype=ml_dtypes.bfloat16):
    """A two-layer Llama checkpoint with a vocabulary of bytes. Returns its tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "vocab_size": size,
        "tie_word_embeddings": True,
        "bos_token_id": size - 1,
        "eos_token_id": size - 1,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    block = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    block |= {f"mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {"embed_tokens": (size, width), "norm": (width,)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    tensors = {
        f"model.{name}.weight": noise(*shape, seed=100 * seed + index, dtype=dtype)
        for index, (name, shape) in enumerate(shapes.items())
    }
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return tensors
    homes = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensor for name, tensor in tensors.items() if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return tensors


def contents(path):
    """What the gguf package finds in a file: each key's types and value, and each tensor's type, shape and bytes."""
    reader = gguf.GGUFReader(path)
    keys = {key: (field.types, field.contents()) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys, {
        each.name: (each.tensor_type.name, each.shape.tolist(), each.data.tobytes()) for each in reader.tensors
    }
