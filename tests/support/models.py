"""Models to run: small seeded ones from transformers, and SmolLM2-135M."""

import functools
import json
from pathlib import Path

import numpy as np
from support.samples import checkpoint_folder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}assistant:"
PROSE = (
    "The lighthouse keeper counted 214 steps every evening, and wrote the weather in a green ledger. Ships bound for "
    "Lisbon passed at dusk; their captains never saw him. In the winter of 1893 the oil froze, so he burned the "
    "furniture, chair by chair, until the supply boat came.\n\ndef mean(values):\n    return sum(values) / len(values)"
    "\n\nPhotosynthesis turns light, water and carbon dioxide into sugar and oxygen. Why is the sky blue? Air scatters "
    "short wavelengths more strongly than long ones, which is also why sunsets are red."
)


def seeded_llama(folder, **settings):
    """Save a small Llama with a vocabulary of bytes, and return transformers' own. No weight keeps its default."""
    import torch
    import transformers

    checkpoint_folder(folder)
    config = json.loads((folder / "config.json").read_text())
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    config |= sizes | {"max_position_embeddings": 1024} | settings
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.12)
    model.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return model


def expected_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@functools.cache
def smol_in_transformers():
    import torch
    import transformers

    from ferrule.store.resolve import original, parse

    return transformers.AutoModelForCausalLM.from_pretrained(Path(original(parse(SMOL))), dtype=torch.float32).eval()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def mean_kl(expected, actual):
    def log_probabilities(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    p, q = log_probabilities(expected), log_probabilities(actual)
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


def decibels(expected, actual):
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(expected - actual))


def watch_steps(llm, monkeypatch):
    program, steps = llm._engine._scheduler._program, []
    monkeypatch.setattr(
        program, "run", lambda batch, inputs, run=program.run: steps.append(batch) or run(batch, inputs)
    )
    return steps
