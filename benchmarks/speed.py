"""Tokens a second through `ferrule.LLM`, beside llama.cpp at its best settings.

The programs take turns, because a shared machine drifts. The peer's first round chooses whether it repacks.
"""

import json
import os
import statistics
from pathlib import Path

import files
from ceiling import warm_memory
from peer import arguments, print_header, print_row
from workloads import COPYING, copying, eight_at_once, generation, prompt

import ferrule
from ferrule.base.machine import usable_cores

GROUPS = "main", "formats", "avx2", "avx2-vnni"
parser = arguments(__doc__)
parser.add_argument("work", type=Path, help="a folder for the model files, about 20 GB, and for the results")
parser.add_argument("group", choices=GROUPS, nargs="?", default="main", help="the last two want an AVX2 build as peer")
parser.add_argument("--only", default="", help="part of a model's name")
parser.add_argument("--threads", type=int, default=usable_cores())
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()


def contests():
    """A model's name, how to get its file, and the workloads."""
    both = [prompt(), generation()]
    if args.group == "formats":
        for name in files.FORMATS:
            yield name, (files.all_in, name), [prompt(in_bytes=name not in ("F16", "BF16")), generation()]
        return
    if args.group != "main":
        os.environ["FERRULE_CPU_TARGET"] = args.group
        for name in ("Q4_0", "Q4_K", "Q6_K", "Q8_0"):
            yield name, (files.all_in, name), [prompt("items")]
        return
    yield "1.7B Q4_K_M", (files.smol, "1.7B", "Q4_K_M"), [*both, eight_at_once(), *map(copying, COPYING)]
    for kind in ("Q4_0", "Q8_0"):
        yield f"1.7B {kind}", (files.smol, "1.7B", kind), both
    sampled = [work(depth, 0.8) for depth in (0, 4096) for work in (prompt, generation)]
    yield "135M Q8_0", (files.smol, "135M", "Q8_0"), sampled
    for name, stem in (("Gemma 3 1B", "gemma-3-1b"), ("Experts", "qwen3-30b-a3b-8-layers"), ("Hybrid", "qwen3.5-2b")):
        yield name, (files.realistic, stem), both


def measure(work, llm, file):
    def peer(repack):
        return work.theirs(args.peer, llm.path, args.threads, repack)

    def ceiling():
        return work.ceiling(file, args.threads) if work.ceiling else 0

    first, repack = max((peer(repack), repack) for repack in (0, 1))
    theirs, ours, shares = [first], [], []
    work.ours(llm)  # llama-bench warms up too
    for turn in range(args.rounds):
        theirs += [peer(repack)] if turn else []
        warm_memory()
        before = ceiling()
        ours.append(work.ours(llm))
        shares += [ours[-1] / statistics.mean([before, ceiling()])] if before else []
    return {"ours": ours, "theirs": theirs, "repack": repack, "shares": shares}


def summary(rates):
    return f"{statistics.median(rates):,.1f} ({min(rates):,.1f} to {max(rates):,.1f})"


saved = args.work / f"{args.group}.json"
results = json.loads(saved.read_text()) if args.only and saved.exists() else {}
print_header("Model", "Work", "Ferrule", "llama.cpp", "Repacks", "Ratio", "Of the ceiling")
for name, (make, *recipe), works in contests():
    if args.only not in name:
        continue
    with ferrule.gguf.open(path := make(args.work, *recipe)) as file, ferrule.LLM(path, "cpu", args.threads) as llm:
        for work in works:
            results[f"{name}: {work.name}"] = result = measure(work, llm, file)
            ours, theirs, repack, shares = result.values()
            ratio = statistics.median(ours) / statistics.median(theirs)
            share = f"{statistics.median(shares):.0%}" if shares else ""
            print_row(name, work.name, summary(ours), summary(theirs), repack, f"{ratio:.2f}", share)
    saved.write_text(json.dumps(results))
