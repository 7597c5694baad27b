"""Tokens a second through `LLM.generate`, beside llama-bench at its best settings.

The programs take turns, because a shared machine drifts. The peer's figure is that of its best setting's median.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from ceiling import bytes_a_second, bytes_a_token
from peer import arguments, print_header, print_row, run

import ferrule
from ferrule.api.bench import Workload
from ferrule.base.machine import usable_cores

parser = arguments(__doc__)
parser.add_argument("models", type=Path, nargs="+")
parser.add_argument("--other-peer", type=Path, action="append", default=[], help="another build, which competes too")
parser.add_argument("--prompt", type=int, default=512)
parser.add_argument("--generate", type=int, default=64)
parser.add_argument("--depth", type=int, default=0)
parser.add_argument("--threads", type=int, default=usable_cores())
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()


def peer_rates(folder, repack, model):
    sizes = "-p", args.prompt, "-n", args.generate, "-d", args.depth
    settings = "-t", args.threads, "-fa", 1, "--repack", repack, "-r", 1, "-o", "json"
    return [row["avg_ts"] for row in json.loads(run(folder / "llama-bench", "-m", model, *sizes, *settings).stdout)]


def summary(rates):
    return f"{statistics.median(rates):,.1f} ({min(rates):,.1f} to {max(rates):,.1f})"


print_header("Model", "Work", "Ferrule", "llama.cpp", "Its setting", "Ratio", "Of the read ceiling")
for model in args.models:
    settings = [(args.peer, 0), *((folder, 1) for folder in (args.peer, *args.other_peer))]
    work, ours, theirs = Workload(depth=args.depth), [], defaultdict(list)
    with ferrule.gguf.open(model) as file:
        size, shares = bytes_a_token(file), []
    with ferrule.LLM(model, threads=args.threads) as llm:
        for _ in range(args.rounds):
            for setting in list(settings):
                try:
                    theirs[setting].append(peer_rates(*setting, model))
                except RuntimeError as error:
                    print(f"Left out: {setting}: {str(error).splitlines()[0]}", file=sys.stderr)
                    settings.remove(setting)
            work.prompt_rate(llm, args.prompt), work.generation_rate(llm, 1)  # llama-bench warms up the same way
            ours.append([work.prompt_rate(llm, args.prompt), work.generation_rate(llm, args.generate)])
            shares.append(ours[-1][1] * size / bytes_a_second(args.threads))
    for index, name in enumerate((f"{args.prompt}-token prompt", "generation")):
        mine = [rates[index] for rates in ours]
        candidates = {setting: [rates[index] for rates in theirs[setting]] for setting in settings}
        (folder, repack), best = max(candidates.items(), key=lambda pair: statistics.median(pair[1]))
        ratio = statistics.median(mine) / statistics.median(best)
        share = f"{statistics.median(shares):.0%}" if index else ""
        print_row(
            model.stem, name, summary(mine), summary(best), f"{folder.name}, repack {repack}", f"{ratio:.2f}", share
        )
