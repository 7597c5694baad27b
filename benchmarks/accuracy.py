"""Mean KL divergence from transformers in F32, for Ferrule and for llama.cpp on the same files and tokens."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from peer import arguments, print_header, print_row, run

import ferrule

parser = arguments(__doc__)
parser.add_argument("checkpoint", help="the folder or repository that the files were made from")
parser.add_argument("models", type=Path, nargs="+")
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--windows", type=int, default=8)
parser.add_argument("--cache-type", default="f16", help="for both programs")
args = parser.parse_args()


def peer_log_probabilities(model):
    """The windows of tokens, and what llama-perplexity expects after each token of their second halves."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "logits"
        options = "-f", args.text, "--chunks", args.windows, "--kl-divergence-base", saved, "--no-repack"
        run(args.peer / "llama-perplexity", "-m", model, *options, "-ctk", args.cache_type, "-ctv", args.cache_type)
        data = saved.read_bytes()
    size, vocabulary, count = np.frombuffer(data, np.int32, 3, offset=8).tolist()
    windows = np.frombuffer(data, np.int32, size * count, offset=20).reshape(count, size)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + windows.nbytes).reshape(count, -1)
    return windows, (each["least"][:, None] + each["step"][:, None] * each["steps"][:, :vocabulary] for each in rows)


def divergence(expected, logits):
    """llama-perplexity saves nothing more than 16 below a row's greatest logit, so all sides get that floor."""
    rows = (torch.as_tensor(each, dtype=torch.float64) for each in (expected, logits))
    p, q = (torch.maximum(each, each.amax(-1, keepdim=True) - 16).log_softmax(-1) for each in rows)
    return (p.exp() * (p - q)).sum(-1).mean().item()


reference = transformers.AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32)
print_header("File", "Ferrule", "llama.cpp", "Ratio")
for model in args.models:
    results = []
    with ferrule.LLM(model, cache_type=args.cache_type) as llm, torch.no_grad():
        for ids, theirs in zip(*peer_log_probabilities(model), strict=True):
            first = len(ids) // 2
            expected = reference(torch.tensor(ids[None, :-1], dtype=torch.long)).logits[0, first:]
            results.append([divergence(expected, llm.logits(ids[:-1], first)), divergence(expected, theirs)])
    ours, peer = np.mean(results, axis=0)
    print_row(model.stem, f"{ours:.3g}", f"{peer:.3g}", f"{ours / peer:.2f}")
