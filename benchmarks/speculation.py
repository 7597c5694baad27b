"""What guessing ahead gains or costs, against the same model without it. The replies must be equal."""

import argparse
import statistics
from pathlib import Path

import files
from peer import print_header, print_row

import ferrule

STORY = "Write a story about a lighthouse keeper.", {"temperature": 1, "seed": 1}
EXPLANATION = "Explain why the sky is blue.", {}
CODE = "Write a Python class for a binary search tree, with insert, find and delete.", {}
LONG = f"{statistics.__doc__[:2000]}\n\n{CODE[0]}", {}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("work", type=Path, help="a folder for the model files")
parser.add_argument("--rounds", type=int, default=7)
args = parser.parse_args()

small, useless = files.smol(args.work, "135M", "Q8_0"), files.all_in(args.work, "Q4_0", layers=2)
print_header("Guesses", "Reply", "Speed, over that without")
for guesses, draft, replies in (
    ("Lookup", None, {"A story at temperature 1": STORY}),
    (
        "135M Q8_0",
        small,
        {
            "A story at temperature 1": STORY,
            "An explanation": EXPLANATION,
            "Code": CODE,
            "Code, after a long prompt": LONG,
        },
    ),
    ("A model that is never right", useless, {"An explanation": EXPLANATION}),
):
    with ferrule.LLM(files.smol(args.work, "1.7B", "Q4_K_M"), draft=draft) as llm:
        for rows in range(2, 10):  # compile the kernels for each size of guess
            llm.logits([rows] * rows)
        for reply, (text, options) in replies.items():
            ratios = []
            for turn in range(args.rounds):  # the draft model has seen none of these
                messages = [{"role": "user", "content": f"Task {turn + 1}. {text}"}]
                plain, guessed = (llm.chat(messages, speculate=on, **options) for on in (False, True))
                assert plain.tokens == guessed.tokens
                ratios.append(plain.usage.completion_seconds / guessed.usage.completion_seconds)
            print_row(guesses, reply, f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
