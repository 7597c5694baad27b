"""Whole commands, from process start to exit: seconds and peak memory. Needs Linux or macOS."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peer import FERRULE, arguments, print_header, print_row

parser = arguments(__doc__)
parser.add_argument("model", type=Path, help="an F16 file, to quantize and then to start")
args = parser.parse_args()


def measure(name, *command, repeats=1):
    times, peak = [], 0
    for _ in range(repeats):
        # In a process of its own, since a child inherits its parent's peak.
        subprocess.check_call(
            [sys.executable, "-c", "import ceiling; ceiling.warm_memory()"], cwd=Path(__file__).parent
        )
        start = time.perf_counter()
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), **quiet).pid, 0)
        times.append(time.perf_counter() - start)
        peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        assert status == 0, command
    print_row(name, f"{statistics.median(times):.2f} s", f"{peak / 1e6:,.0f} MB")


with tempfile.TemporaryDirectory() as home:
    os.environ["FERRULE_HOME"], file = home, Path(home) / "quantized.gguf"
    answer = (
        *FERRULE,
        "run",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "What is the capital of France?",
        "--max-tokens",
        12,
    )
    print_header("Command", "Time", "Peak memory")
    measure("`run`, 135M, 12 tokens: download, convert and compile", *answer)
    shutil.rmtree(Path(home) / "kernels")
    measure("`run`, 135M, 12 tokens: compile", *answer)
    measure("`run`, 135M, 12 tokens: warm", *answer, repeats=7)
    measure("`convert` to Q4_K_M", *FERRULE, "convert", args.model, file, "--type", "Q4_K_M")
    measure("`llama-quantize` to Q4_K_M", args.peer / "llama-quantize", args.model, file, "Q4_K_M")
    prompt = "Write a story about a lighthouse keeper who counts the steps every single evening."
    measure("`run`, Q4_K_M, first token", *FERRULE, "run", file, prompt, "--raw", "--max-tokens", 1, repeats=5)
    for flag in ("--repack", "--no-repack"):
        options = "-m", file, "-p", prompt, "-n", 1, "-no-cnv", "-c", 512, "--no-warmup", flag
        measure(f"`llama-completion {flag}`, first token", args.peer / "llama-completion", *options, repeats=5)
