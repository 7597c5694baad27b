"""Embedding 1,000 sentences through `LLM.embed`, in turns with transformers in F32 on the same threads.

transformers gets its best case: sentences sorted by length, so that little is padded, and the fastest batch size.
"""

import argparse
import re
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from peer import print_header, print_row

import ferrule
from ferrule.base.machine import usable_cores
from ferrule.store.resolve import original, parse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="to take the sentences from")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="one that pools by the mean")
parser.add_argument("--count", type=int, default=1000)
args = parser.parse_args()
sentences = [each for each in re.split(r"(?<=\.)\s+", args.text.read_text()) if len(each) < 1000][: args.count]
torch.set_num_threads(usable_cores())
folder = original(parse(args.model))
tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModel.from_pretrained(folder)


@torch.inference_mode()
def through_transformers(batch):
    order, vectors = np.argsort([len(ids) for ids in tokenizer(sentences).input_ids]), []
    for start in range(0, len(order), batch):
        inputs = tokenizer([sentences[i] for i in order[start : start + batch]], padding=True, return_tensors="pt")
        vectors.append((model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(vectors)).numpy()[np.argsort(order)]


ours = {kind: ferrule.LLM(f"{args.model}:{kind}") for kind in ("F16", "Q8_0")}
runs = {size: lambda size=size: through_transformers(size) for size in (16, 32, 64)}
runs |= {kind: lambda llm=llm: llm.embed(sentences) for kind, llm in ours.items()}
seconds, results = {name: [] for name in runs}, {}
for _ in range(5):
    for name, run in runs.items():
        start = time.perf_counter()
        results[name] = run()
        seconds[name].append(time.perf_counter() - start)
theirs = min(statistics.median(times) for name, times in seconds.items() if name not in ours)
print(f"{len(sentences)} sentences, {sum(map(len, tokenizer(sentences).input_ids))} tokens")
print_header("Type", "Ferrule, s", "transformers, s", "Ratio", "Least cosine")
for kind in ours:
    mine, cosine = statistics.median(seconds[kind]), (results[kind] * results[32]).sum(axis=1).min()
    print_row(kind, f"{mine:.2f}", f"{theirs:.2f}", f"{theirs / mine:.1f}", f"{cosine:.6f}")
