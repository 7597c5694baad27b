"""A small seeded model of each family, with odd sizes, from transformers."""

import functools
import json

from safetensors.numpy import load_file, save_file
from support.samples import checkpoint_folder

SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 1.5, 2.5, 4.0, 7.0, 9.0],
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DELTA = {
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
MIXED_WINDOWS = {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_3 = {
    "num_hidden_layers": 7,
    "head_dim": 20,
    "query_pre_attn_scalar": 20,
    "sliding_window": 70,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
GPT_OSS = {"head_dim": 20, "sliding_window": 70, "num_local_experts": 5, "num_experts_per_tok": 2}
GEMMA_4 = {**MIXED_WINDOWS, "head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": 258}

# name -> model_type and settings
GENERATIVE = {
    "llama with YaRN": ("llama", {"rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 70, "head_dim": 20}),
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "mistral3": (
        "ministral3",
        {"head_dim": 20, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "qwen3moe": ("qwen3_moe", {"head_dim": 20, "norm_topk_prob": True, **EXPERTS}),
    "gemma3": ("gemma3_text", GEMMA_3 | {"final_logit_softcapping": 3.0}),
    "gemma4 with shared caches": (
        "gemma4_text",
        GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA_4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
        | {"final_logit_softcapping": 3.0},
    ),
    "phi3": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}),
    "phi3 with a window": ("phi3", {"sliding_window": 70}),
    "smollm3": ("smollm3", {}),
    "gpt2": ("gpt2", {"n_ctx": 1024}),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": True}}),
    "gpt-oss with exact YaRN": ("gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": False}}),
    "qwen35": ("qwen3_5_text", DELTA),
    "qwen35moe": ("qwen3_5_moe_text", DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "conv", "full_attention", "conv"], "block_multiple_of": 32}),
}
# llama.cpp's converter drops these models' windows, or its engine ignores them.
WINDOWS_LOST_IN_CONVERTING = {"mistral", "qwen2 with windows"}
WINDOWS_LOST_IN_RUNNING = {*WINDOWS_LOST_IN_CONVERTING, "phi3 with a window"}


def randomize(model):
    """No weight keeps its default, which could hide a mistake. Activations stay near 1."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1 and "bias" not in name:
            tensor.normal_(0, 0.4 if "conv" in name and tensor.ndim == 3 else 0.1)
        else:  # a gain is near 1, or near 0 where 1 is added to it
            tensor.normal_(float(tensor.eq(1).all()) - 3 * ("A_log" in name), 0.2)
    return model.eval()


def seeded(folder, model_type, settings, kind="AutoModelForCausalLM"):
    """Save a checkpoint with a vocabulary of bytes, and return transformers' own model."""
    import torch
    import transformers

    checkpoint_folder(folder)
    settings_of_tokenizer = {"eos_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings_of_tokenizer))
    torch.manual_seed(0)
    special = {"vocab_size": 258, "bos_token_id": 257, "eos_token_id": 257, "pad_token_id": 257}
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | special | settings)))
    model = randomize(getattr(transformers, kind).from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    return model


@functools.cache
def generative(name, parent):
    """Its folder and its model, made once."""
    folder = parent / f"family-{list(GENERATIVE).index(name)}"  # llama.cpp reads things into a model's name
    model = seeded(folder, *GENERATIVE[name])
    if name.startswith("qwen35"):  # real ones have a layer for guessing ahead, which transformers does not save
        tensors = load_file(folder / "model.safetensors")
        tensors |= {key.replace("model.layers.3", "mtp.layers.0"): each for key, each in tensors.items()}
        save_file(tensors | {"mtp.norm.weight": tensors["model.norm.weight"]}, folder / "model.safetensors")
    return folder, model
