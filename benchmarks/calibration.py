"""Calibrated files against llama-quantize with an importance matrix of the same text, as llama-perplexity scores them.

The work folder keeps every result, so a second run does only what is missing. Delete a .json file to measure it again.
"""

import json
import os
import re
import resource
import time
from pathlib import Path

from peer import FERRULE, arguments, print_header, print_row, run

MODES = {"calibrate": "--calibrate", "size": "--size", "own": "--calibrate, on the model's own text"}

parser = arguments(__doc__)
parser.add_argument("model", type=Path, help="an F16 or BF16 file")
parser.add_argument("work", type=Path, help="a folder for this model")
parser.add_argument("--calibration", type=Path, required=True, help="the text that both programs calibrate on")
parser.add_argument("--texts", type=Path, nargs="+", required=True, help="unrelated ones, to score on")
parser.add_argument("--types", nargs="+", default=["Q4_0"])
parser.add_argument("--modes", nargs="*", choices=MODES, default=["calibrate", "size"])
parser.add_argument("--base", type=Path, help="the file that divergence is measured from, if it is not the model")
parser.add_argument("--windows", type=int, default=8, help="of each text")
parser.add_argument("--threads", type=int, default=os.cpu_count())
parser.add_argument("--plot", type=Path, help="draw all the results in the work folder")
args = parser.parse_args()
args.work.mkdir(parents=True, exist_ok=True)
imatrix, output = args.work / "imatrix.gguf", args.work / f"quantized-{os.getpid()}.gguf"
ENGINE = "-t", args.threads, "-fa", 1


def divergence(text):
    logits = args.work / f"{text.stem}.logits"
    scoring = args.peer / "llama-perplexity", "-f", text, "--chunks", args.windows, "--kl-divergence-base", logits
    if not logits.exists():
        run(*scoring, *ENGINE, "-m", args.base or args.model)
    printed = run(*scoring, *ENGINE, "--kl-divergence", "-m", output)
    return list(map(float, re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", printed.stdout + printed.stderr).groups()))


def measured(mode, name, *command):
    if not (record := args.work / f"{mode}-{name}.json").exists():
        start, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run(*command)
        seconds = time.monotonic() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        found = {"bytes": output.stat().st_size, "seconds": seconds, "kl": [divergence(text) for text in args.texts]}
        record.write_text(json.dumps(found))
        output.unlink()
    return json.loads(record.read_text())


def mean(result):
    return sum(kl for kl, _ in result["kl"]) / len(result["kl"])


def draw():
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 4.5), dpi=130, layout="constrained")).subplots()
    labels = {
        "peer": "llama-quantize --imatrix",
        **{mode: f"ferrule convert --{mode}" for mode in ("calibrate", "size")},
    }
    for (mode, label), colour in zip(labels.items(), ("tab:gray", "tab:blue", "tab:orange"), strict=True):
        results = {
            path.stem.partition("-")[2]: json.loads(path.read_text()) for path in args.work.glob(f"{mode}-*.json")
        }
        points = sorted((each["bytes"] / 1e6, mean(each), name) for name, each in results.items())
        axes.plot([point[0] for point in points], [point[1] for point in points], "o-", color=colour, label=label)
        for size, kl, name in points if mode == "peer" else ():
            axes.annotate(name, (size, kl), (6, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="File size (MB)", ylabel="Mean KL divergence (lower is better)", yscale="log", xmargin=0.12)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(args.plot)


if not imatrix.exists():
    run(args.peer / "llama-imatrix", "-m", args.model, "-f", args.calibration, "-o", imatrix, "--no-ppl", *ENGINE)
print_header("Type", "Ferrule's option", "Bytes", "Seconds; of CPU", *(text.stem for text in args.texts), "Mean")
for name in args.types:
    theirs = measured("peer", name, args.peer / "llama-quantize", "--imatrix", imatrix, args.model, output, name)
    print_row(
        name, "", theirs["bytes"], "", *(f"{kl:.4f} ± {error:.4f}" for kl, error in theirs["kl"]), f"{mean(theirs):.4f}"
    )
    for mode in args.modes:
        options = ["--size", theirs["bytes"]] if mode == "size" else ["--type", name, "--calibrate"]
        options += ["--text", args.calibration] * (mode != "own")
        ours = measured(mode, name, *FERRULE, "convert", args.model, output, "--threads", args.threads, *options)
        ratios = (f"{a / b:.2f}×" for (a, _), (b, _) in zip(ours["kl"], theirs["kl"], strict=True))
        seconds = "; ".join(f"{each:.0f}" for each in ours["seconds"])
        print_row("", MODES[mode], ours["bytes"], seconds, *ratios, f"{mean(ours) / mean(theirs):.2f}×")
if args.plot:
    draw()
