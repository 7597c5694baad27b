"""Each workload as both programs run it. Rates are tokens a second."""

import inspect
import json
import statistics
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from ceiling import byte_products_a_second, bytes_a_second, bytes_a_token, products_a_prompt_token
from peer import run

from ferrule.api.bench import Workload

_CODE, _PROSE = inspect.getsource(statistics.median_grouped), textwrap.dedent(statistics.__doc__)[:900]
COPYING = {
    "an edit": f"Rewrite this function in full, with the parameter `interval` renamed to `step`:\n\n{_CODE[:1100]}",
    "a quotation": f"Repeat this text word for word:\n\n{_PROSE}",
}


class Work(NamedTuple):
    name: str
    ours: Callable  # LLM -> rate
    theirs: Callable  # the peer's folder, the file, threads, whether to repack -> rate
    ceiling: Callable | None = None  # the open file, threads -> rate


def _llama_bench(prompt, generate, depth=0):
    def rate(folder, model, threads, repack):
        sizes, settings = ("-p", prompt, "-n", generate, "-d", depth), ("-t", threads, "-fa", 1, "--repack", repack)
        (row,) = json.loads(run(folder / "llama-bench", "-m", model, *sizes, *settings, "-r", 1, "-o", "json").stdout)
        return row["avg_ts"]

    return rate


def prompt(depth=0, temperature=0, *, in_bytes=True):
    def ceiling(file, threads):
        return byte_products_a_second(threads) / products_a_prompt_token(file)

    work, name = Workload(depth, 1, temperature), f"prompt at depth {depth:,}" if depth else "prompt"
    bounded = ceiling if in_bytes and not depth else None
    return Work(name, lambda llm: work.prompt_rate(llm, 512), _llama_bench(512, 0, depth), bounded)


def generation(depth=0, temperature=0):
    def ceiling(file, threads):
        return bytes_a_second(threads) / bytes_a_token(file)

    work, name = Workload(depth, 1, temperature), f"generation at depth {depth:,}" if depth else "generation"
    return Work(name, lambda llm: work.generation_rate(llm, 64), _llama_bench(0, 64, depth), None if depth else ceiling)


def eight_at_once():
    """Prompts and replies count alike. The peer also runs each reply's last token, and counts it."""

    def theirs(folder, model, threads, repack):
        sizes, settings = ("-npp", 32, "-ntg", 32, "-npl", 8, "-c", 1024), ("-t", threads, "-fa", "on")
        choices = "--repack" if repack else "--no-repack", "--output-format", "jsonl"
        printed = run(folder / "llama-batched-bench", "-m", model, *sizes, *settings, *choices).stdout
        return json.loads(next(line for line in printed.splitlines() if line.startswith("{")))["speed"]

    return Work("eight at once", lambda llm: Workload(parallel=8).rate(llm, 32, 32), theirs)


def reply_rate(llm, text, **options):
    usage = llm.chat([{"role": "user", "content": text}], max_tokens=256, **options).usage
    return (usage.completion_tokens - 1) / usage.completion_seconds


def copying(kind):
    """Against plain generation from an empty context, which flatters the peer."""
    return Work(kind, lambda llm: reply_rate(llm, COPYING[kind]), _llama_bench(0, 64))
