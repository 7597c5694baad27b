"""Whole commands, from process start to exit, on a small input and a larger one. Needs Linux or macOS."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from peer import FERRULE, arguments, print_header, print_row, run

import ferrule

SMALL, CODEC = "HuggingFaceTB/SmolLM2-135M-Instruct", "kyutai/mimi"
PROMPT = "Write a story about a lighthouse keeper who counts the steps every single evening."
HERE = Path(__file__).resolve().parent

parser = arguments(__doc__)
parser.add_argument("model", type=Path, help="the larger model, as an F16 file")
parser.add_argument("--quick", action="store_true", help="leave out llama-quantize, which takes the longest")
args = parser.parse_args()


def measure(*command, repeats=1, until=None):
    """The median time and the peak memory, as text. A server is stopped once it has printed `until`."""
    times, peak = [], 0
    for _ in range(repeats):
        # In a process of its own, since a child inherits its parent's peak.
        subprocess.check_call([sys.executable, "-c", "import ceiling; ceiling.warm_memory()"], cwd=HERE)
        start = time.perf_counter()
        quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
        child = subprocess.Popen(list(map(str, command)), **quiet, stderr=subprocess.PIPE, errors="replace")
        ready = next((time.perf_counter() for line in child.stderr if until and until in line), None)
        if ready:
            child.terminate()
        _, status, usage = os.wait4(child.pid, 0)
        times.append((ready or time.perf_counter()) - start)
        peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        assert status == 0, command
    return f"{statistics.median(times):.2f} s, {peak / 1e6:,.0f} MB"


def row(name, command, inputs=("small", "large"), program=FERRULE, **options):
    """In `command`, {} stands for each input in turn."""
    commands = ([PROMPT if word == "PROMPT" else word.format(each) for word in command.split()] for each in inputs)
    print_row(name, *(measure(*program, *each, **options) for each in commands), *[""] * (2 - len(inputs)))


def models(peer):
    first_reply = f"run {SMALL} PROMPT --max-tokens 12"
    row("`run`, 12 tokens: download, convert and compile", first_reply, ["small"])
    shutil.rmtree("kernels")
    row("`run`, 12 tokens: compile", first_reply, ["small"])
    row("`run`, 12 tokens: warm", first_reply, ["small"], repeats=5)
    run(*FERRULE, "convert", SMALL, "small-F16.gguf", "--type", "F16")
    row("`convert`, F16 to Q4_K_M", "convert {0}-F16.gguf {0}.gguf --type Q4_K_M")
    if not args.quick:
        row("`llama-quantize`, the same", "{}-F16.gguf scrap.gguf Q4_K_M", program=[peer / "llama-quantize"])
    row("`run`, first token", "run {}.gguf PROMPT --raw --max-tokens 1", repeats=5)
    for flag in ("--repack", "--no-repack"):
        options = f"-m {{}}.gguf -p PROMPT -n 1 -no-cnv -c 512 --no-warmup {flag}"
        row(f"`llama-completion {flag}`, the same", options, program=[peer / "llama-completion"], repeats=5)
    row("`serve`, until it listens", "serve {}.gguf --port 0", until="Serving on")
    Path("text.txt").write_text(f"{PROMPT} " * 40)
    row("`compare`, one window", "compare {}.gguf --text text.txt --windows 1")
    row("`bench`, one run", "bench {}.gguf --repeats 1")
    row("`inspect`", "inspect {}.gguf")
    row("`plan`", "plan {}.gguf")
    row("`edit`", "edit {}.gguf scrap.gguf --set general.name=Mine")
    row("`split`", "split {0}.gguf {0} --max-tensors 200")
    row("`merge`", "merge {} scrap.gguf", [min(Path().glob(f"{size}-00001-of-*")) for size in ("small", "large")])
    for command in ("--help", "devices", "list", f"pull {SMALL}", f"rm {SMALL}"):
        row(f"`{command.split()[0]}`", command, ["small"])


def codecs():
    for name, seconds in (("small", 6), ("large", 60)):
        soundfile.write(f"{name}.wav", np.random.default_rng(0).uniform(-0.3, 0.3, 24000 * seconds), 24000)
    run(*FERRULE, "encode", CODEC, "small.wav", "small.npz")  # downloads and compiles
    run(*FERRULE, "decode", CODEC, "small.npz", "scrap.wav")
    row("`encode`", f"encode {CODEC} {{0}}.wav {{0}}.npz")
    row("`decode`", f"decode {CODEC} {{}}.npz scrap.wav")


# As pip does. Under PYTHONDONTWRITEBYTECODE a checkout would be compiled again by every command.
compileall.compile_dir(Path(ferrule.__file__).parent, quiet=1)
peer, large = args.peer.resolve(), args.model.resolve()
with tempfile.TemporaryDirectory() as home:
    os.environ["FERRULE_HOME"] = home
    os.chdir(home)
    Path("large-F16.gguf").symlink_to(large)
    print_header("Command", "Small", "Large")
    models(peer)
    codecs()
