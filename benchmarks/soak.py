"""Many clients at once, who also leave early, send bad requests and keep swapping two models.

Every finished reply must be the one that `LLM.chat` gives. The exit status is 1 after a wrong reply, a wrong status,
a traceback in the server's log, a request that is never let go, or memory that grows.
"""

import argparse
import itertools
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from clients import events, sent, serving
from peer import FERRULE, print_header, print_row

import ferrule
from ferrule.base.machine import usable_cores

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", type=Path, nargs=2, help="two GGUF files with chat templates")
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("--clients", type=int, default=64)
parser.add_argument("--swap", type=float, default=10, help="seconds between swaps")
parser.add_argument("--threads", type=int, default=usable_cores())
args = parser.parse_args()

TOPICS = "bread", "the tides", "a café in Zürich", "prime numbers", "月", "sleep"
CASES = [
    (f"{'Answer with care. ' * padding}Tell me about {topic}.", tokens, seed)
    for topic, (padding, tokens, seed) in itertools.product(TOPICS, [(0, 24, None), (3, 8, 1), (20, 16, 2)])
]
PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
GROWTH = 1.1  # of the peak, from the first half of the run to the second


def request(path, model, text, tokens, seed, stream):
    messages, sampling = [{"role": "user", "content": text}], {"temperature": int(bool(seed)), "seed": seed}
    fields = {
        "/v1/responses": {"input": text, "max_output_tokens": tokens, **sampling},
        "/api/chat": {"messages": messages, "options": {"num_predict": tokens, "top_k": 0, "top_p": 1, **sampling}},
    }
    return {"model": model, "stream": stream} | fields.get(
        path, {"messages": messages, "max_tokens": tokens, **sampling}
    )


def words(value):
    """The text in any API's answer, or in one of its events."""
    if isinstance(value, list):
        return "".join(map(words, value))
    if not isinstance(value, dict) or value.get("type", "").endswith((".done", ".completed", ".incomplete")):
        return ""
    return "".join(
        v if isinstance(v, str) and k in ("content", "text", "delta") else words(v) for k, v in value.items()
    )


def act(chance, port):
    """One request, and what came of it."""
    model, case = args.models[int((time.monotonic() - started) / args.swap) % 2].stem, chance.choice(CASES)
    path = chance.choice([each for each in PATHS if not (case[2] and each == "/v1/messages")])  # it has no seed
    body, draw = request(path, model, *case, stream=chance.random() < 0.6), chance.random()
    if draw < 0.2:
        with sent(port, path, request(path, model, f"{draw} {case[0]}", 500, case[2], body["stream"])) as connection:
            if body["stream"] and draw < 0.1:
                list(itertools.islice(connection.getresponse(), chance.randrange(12)))
            else:
                time.sleep(chance.expovariate(2))
        return "left early"
    status = 200
    if draw < 0.35:
        status, body = chance.choice(
            [
                (400, b'{"model": "\\ud800'),
                (400, body | {"wizardry": 1}),
                (400, request(path, model, "word " * 3000, 1, None, True)),
                (400, body | {"tools": [{"name": 7}]}),
                (404, body | {"model": "../absent"}),
            ]
        )
    elif draw < 0.352:
        path, body = "/api/generate", {"model": model, "keep_alive": 0}
    with sent(port, path, body) as connection:
        response = connection.getresponse()
        text = words(list(events(response)))
    if response.status != status:
        return f"WRONG STATUS {response.status}"
    if draw < 0.352:
        return "refused" if status != 200 else "unloaded"
    return "right reply" if text == expected[model, case] else "WRONG REPLY"


def client(number, port):
    chance, outcomes = random.Random(number), Counter()
    while time.monotonic() - started < 60 * args.minutes:
        outcomes[act(chance, port)] += 1
    return outcomes


def metric(port, name):
    with sent(port, "/metrics") as connection:
        found = re.findall(rf"(?m)^ferrule_{name}\b.* (\S+)$", connection.getresponse().read().decode())
    return int(sum(map(float, found)))


expected = {}
for file in args.models:
    with ferrule.LLM(file, threads=args.threads) as llm:
        for case in CASES:
            options = {"max_tokens": case[1], "temperature": int(bool(case[2])), "seed": case[2]}
            expected[file.stem, case] = llm.chat([{"role": "user", "content": case[0]}], **options).text

settings = "--max-loaded", 1, "--context", 2048, "--threads", args.threads
with serving(*FERRULE, "serve", *args.models, *settings) as (process, port), ThreadPoolExecutor(args.clients) as pool:
    started, memory = time.monotonic(), []
    running = [pool.submit(client, number, port) for number in range(args.clients)]
    while not all(each.done() for each in running):
        memory.append(psutil.Process(process.pid).memory_info().rss / 1e6)
        time.sleep(0.1)
    outcomes = sum((each.result() for each in running), Counter())
    time.sleep(3)
    outcomes["NEVER LET GO"] = metric(port, "requests_under_way")
    outcomes["loads"] = metric(port, "model_loads_total")
    process.log.seek(0)
    outcomes["TRACEBACKS"] = (log := process.log.read()).count("Traceback")
    outcomes["STATUS 500"] = metric(port, r'requests_total\{.*status="500')

print_header("Outcome", "Count")
for outcome, count in sorted(outcomes.items()):
    print_row(outcome, count)
tenths = [memory[len(memory) * tenth // 10 : len(memory) * (tenth + 1) // 10] for tenth in range(10)]
print("\nPeak MB in each tenth of the run:", *(f"{max(each):.0f}" for each in tenths))
print("Least MB, between two models:", *(f"{min(each):.0f}" for each in tenths))
growth = max(map(max, tenths[5:])) / max(map(max, tenths[:5]))
print(f"The second half's peak is {growth:.2f} of the first's.")
if "Traceback" in log:
    print(log[log.index("Traceback") :][:4000], file=sys.stderr)
sys.exit(growth > GROWTH or any(count for outcome, count in outcomes.items() if outcome.isupper()))
