"""`ferrule serve` beside llama-server at its best settings, beside `LLM.chat`, and with a JSON schema.

The programs take turns, because a shared machine drifts. Every prompt is new to the caches, and speculation is off.
"""

import contextlib
import random
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clients import events, sent, serving
from peer import FERRULE, arguments, print_header, print_row

import ferrule
from ferrule.base.machine import usable_cores

parser = arguments(__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("--other-peer", type=Path, action="append", default=[], help="another build, which competes too")
parser.add_argument("--clients", type=int, default=8)
parser.add_argument("--words", type=int, default=64, help="in each prompt")
parser.add_argument("--generate", type=int, default=64)
parser.add_argument("--threads", type=int, default=usable_cores())
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

WORDS = "river stone market winter letter garden engine window doctor silver forest bridge music paper island"
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
PERSON = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
PEOPLE = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": PERSON, "minItems": 50}}}
LIST_PEOPLE = [{"role": "user", "content": "List fifty people in JSON, each with a name, an age and a city."}]


def chat(port, messages, **fields):
    """Seconds to the first token, and the usage."""
    body = {"messages": messages, "temperature": 0, "max_tokens": args.generate, "speculate": False, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, first = time.perf_counter(), None
    with sent(port, "/v1/chat/completions", body) as connection:
        for event in events(connection.getresponse()):
            if "error" in event:
                raise RuntimeError(event["error"])
            if not first and any(choice["delta"].get("content") for choice in event["choices"]):
                first = time.perf_counter() - started
    assert event["usage"]["completion_tokens"] == body["max_tokens"], event
    return first, event["usage"]


def crowd(port, seed):
    """Tokens a second over all the clients, prompts' time included; the median wait; and the tokens in a prompt."""
    chance = random.Random(seed)
    prompts = [
        f"{' '.join(chance.choices(WORDS.split(), k=args.words))}\nWrite a story of these." for _ in range(args.clients)
    ]
    started = time.perf_counter()
    with ThreadPoolExecutor(args.clients) as pool:
        done = list(pool.map(lambda text: chat(port, [{"role": "user", "content": text}], ignore_eos=True), prompts))
    rate = args.clients * args.generate / (time.perf_counter() - started)
    return rate, statistics.median(first for first, _ in done), done[0][1]["prompt_tokens"]


def rate(work):
    started = time.perf_counter()
    work()
    return args.generate / (time.perf_counter() - started)


def summary(figures, form=",.1f"):
    return f"{statistics.median(figures):{form}} ({min(figures):{form}} to {max(figures):{form}})"


with contextlib.ExitStack() as stack:
    ours = stack.enter_context(serving(*FERRULE, "serve", args.model, "--threads", args.threads))[1]
    ports, room = {"Ferrule": ours}, args.clients * (2 * args.words + args.generate + 128)
    for folder, repack in [(args.peer, "--no-repack"), *((each, "--repack") for each in (args.peer, *args.other_peer))]:
        settings = "-t", args.threads, "-np", args.clients, "-c", room, "-fa", "on", "--cache-ram", 0, repack
        try:
            peer = stack.enter_context(serving(folder / "llama-server", "-m", args.model, *settings))
            ports[f"llama-server ({folder.name}, {repack})"] = peer[1]
        except RuntimeError as error:
            print(f"Left out: {folder} {repack}: {str(error).splitlines()[0]}", file=sys.stderr)
    for port in ports.values():  # compiles the kernels for one row, for a few and for many
        with ThreadPoolExecutor(args.clients) as pool:
            list(pool.map(lambda n, port=port: chat(port, LIST_PEOPLE, max_tokens=n + 2), range(args.clients)))
    crowds = defaultdict(list)
    for seed in range(args.rounds):
        for name, port in ports.items():
            crowds[name].append(crowd(port, seed))

    llm, alone = stack.enter_context(ferrule.LLM(args.model, threads=args.threads)), defaultdict(list)
    works = {
        "In process": lambda: llm.chat(LIST_PEOPLE, max_tokens=args.generate, ignore_eos=True, speculate=False),
        "Served": lambda: chat(ours, LIST_PEOPLE, ignore_eos=True),
        "Served, with a schema": lambda: chat(ours, LIST_PEOPLE, response_format=PEOPLE),
    }
    for _ in range(3 * args.rounds + 1):  # the first warms up
        for name, work in works.items():
            alone[name].append(rate(work))

rates, waits, lengths = zip(*crowds["Ferrule"], strict=True)
print(f"{args.model.stem}, {args.threads} threads, {args.clients} clients, {lengths[0]} + {args.generate} tokens\n")
print_header("Server", "Tokens a second", "Ferrule's over it", "Seconds to the first token", "Ferrule's over it")
for name, rounds in crowds.items():
    own_rates, own_waits, _ = zip(*rounds, strict=True)
    gain, share = (statistics.median(a) / statistics.median(b) for a, b in ((rates, own_rates), (waits, own_waits)))
    print_row(name, summary(own_rates), f"{gain:.2f}", summary(own_waits, ".2f"), f"{share:.2f}")
print()
print_header("One client", "Tokens a second", "Of the row above, round by round")
above = None
for name, figures in alone.items():
    shares = above and [own / other for own, other in zip(figures[1:], above[1:], strict=True)]
    print_row(name, summary(figures[1:]), summary(shares, ".1%") if shares else "")
    above = figures
