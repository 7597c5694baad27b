"""Running llama.cpp's programs, and printing tables."""

import argparse
import subprocess
import sys
from pathlib import Path

FERRULE = [sys.executable, "-m", "ferrule"]


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("peer", type=Path, help="the folder of llama.cpp's programs, built for this processor")
    return parser


def run(*command):
    """What the command prints, on both streams. It must succeed."""
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done


def print_header(*names):
    print_row(*names)
    print("|" + "---|" * len(names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
