"""Draw the ratios that `speed.py` left in its working folder."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("work", type=Path)
parser.add_argument("picture", type=Path)
args = parser.parse_args()

results = json.loads((args.work / "main.json").read_text())
ratios = {name: statistics.median(each["ours"]) / statistics.median(each["theirs"]) for name, each in results.items()}
figure = Figure(figsize=(7.5, 0.8 + 0.26 * len(ratios)), layout="constrained")
axes = figure.subplots()
colours = ["#2a6f97" if "prompt" in name else "#c9792b" if "generation" in name else "#5b8c5a" for name in ratios]
axes.bar_label(axes.barh(list(ratios), ratios.values(), color=colours), fmt="%.1f×", padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.set(xlabel="Ferrule's speed over llama.cpp's", ylim=(len(ratios) - 0.4, -0.6))
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(args.picture, dpi=100)
