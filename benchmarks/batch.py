"""`ferrule batch` beside llama-server at its best settings, and with ten times the rows. Needs Linux or macOS.

Ferrule's time is the whole command's. The peer's runs from its first request to its last, with the model loaded.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clients import sent, serving
from peer import FERRULE, arguments, print_header, print_row

from ferrule.base.machine import usable_cores

parser = arguments(__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("part", choices=["slots", "speed", "scaling"])
parser.add_argument("--rows", type=int, default=1000)
parser.add_argument("--generate", type=int, default=64)
parser.add_argument("--slots", type=int, nargs="+", default=[8, 16, 32, 64], help="of the peer; `speed` tries each")
parser.add_argument("--repack", nargs="+", choices=["repack", "no-repack"], default=["repack"])
parser.add_argument("--threads", type=int, default=usable_cores())
args = parser.parse_args()

WORDS = "river stone market winter letter garden engine window doctor silver forest bridge music paper island"


def bodies(count):
    """About 50 tokens with SmolLM2's template, of which the rows share only the first few."""
    chance = random.Random(count)
    for _ in range(count):
        theme, words = (" ".join(chance.choices(WORDS.split(), k=k)) for k in (4, 25))
        messages = [
            {"role": "system", "content": theme},
            {"role": "user", "content": f"Write a story of these: {words}"},
        ]
        yield {"messages": messages, "max_tokens": args.generate, "temperature": 0, "ignore_eos": True}


def report(name, seconds, usages, *more):
    assert all(usage["completion_tokens"] == args.generate for usage in usages)
    prompt = sum(usage["prompt_tokens"] for usage in usages) / len(usages)
    print_row(
        name, len(usages), f"{prompt:.0f} + {args.generate}", f"{seconds:.1f}", f"{len(usages) / seconds:.2f}", *more
    )


def ours(count):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for number, body in enumerate(bodies(count)):
                print(json.dumps({"custom_id": str(number), "body": body | {"speculate": False}}), file=file)
        command = [*FERRULE, "batch", args.model, source, output, f"--threads={args.threads}"]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds, peak = time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        assert status == 0
        with output.open() as file:
            usages = [json.loads(line)["response"]["body"]["usage"] for line in file]
    return seconds, usages, f"{peak / 1e6:,.0f} MB"


def theirs(count, slots, repack):
    def chat(body):
        with sent(port, "/v1/chat/completions", body) as connection:
            return json.load(connection.getresponse())["usage"]

    settings = "-t", args.threads, "-np", slots, "-c", slots * 256, "-fa", "on", "--cache-ram", 0, f"--{repack}"
    with (
        serving(args.peer / "llama-server", "-m", args.model, *settings) as (_, port),
        ThreadPoolExecutor(slots) as pool,
    ):
        started = time.perf_counter()
        usages = list(pool.map(chat, bodies(count)))
        report(f"llama-server, {slots} slots, --{repack}", time.perf_counter() - started, usages, "")


print_header("Program", "Rows", "Tokens in + out", "Seconds", "Rows a second", "Peak memory")
if args.part != "slots":
    ours(8)  # compiles the kernels, and brings the file into memory
    for count in [args.rows] if args.part == "speed" else [args.rows, 10 * args.rows]:
        report("Ferrule", *ours(count))
if args.part != "scaling":
    for slots, repack in itertools.product(args.slots, args.repack):
        theirs(slots if args.part == "slots" else args.rows, slots, repack)  # one full batch tells the rate
