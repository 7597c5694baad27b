"""What guessing ahead gains or costs, against the same model without it. The replies must be equal."""

import argparse
import statistics
from pathlib import Path

import files
from peer import print_header, print_row

import ferrule

TASKS = {
    "A story, at temperature 1": ("Write a story about a lighthouse keeper.", {"temperature": 1, "seed": 1}),
    "An explanation": ("Explain why the sky is blue.", {}),
    "Code": ("Write a Python class for a binary search tree, with insert, find and delete.", {}),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("work", type=Path, help="a folder for the model files")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

large = files.smol(args.work, "1.7B", "Q4_K_M")
drafts = {"Lookup": None, "135M drafts": files.smol(args.work, "135M", "Q8_0")}
drafts["A draft model that is never right"] = files.all_in(args.work, "Q4_0", layers=2)
models = {name: ferrule.LLM(large, draft=draft) for name, draft in drafts.items()}
print_header("Reply", *models)
for task, (text, options) in TASKS.items():
    messages, cells = [{"role": "user", "content": text}], []
    for llm in models.values():
        ratios = []
        for _ in range(args.rounds):
            plain, guessed = (llm.chat(messages, max_tokens=128, speculate=on, **options) for on in (False, True))
            assert plain.tokens == guessed.tokens
            ratios.append(plain.usage.completion_seconds / guessed.usage.completion_seconds)
        cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print_row(task, *cells)
