"""Each file type from Ferrule and from llama-quantize: size, and KL divergence from F16 as llama-perplexity scores it.

The work folder keeps the importance matrix, the base's logits and llama-quantize's results for the next run.
"""

import json
import re
from pathlib import Path

from peer import FERRULE, arguments, print_header, print_row, run

import ferrule

PLAIN = """Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS Q3_K_L Q3_K_M Q3_K_S Q2_K
Q2_0 TQ2_0 TQ1_0 Q1_0"""
WITH_IMPORTANCE = "Q2_K_S IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS IQ3_S IQ3_M"

parser = arguments(__doc__)
parser.add_argument("model", type=Path, help="an F16 file")
parser.add_argument("work", type=Path)
parser.add_argument("--text", type=Path, required=True, help="to score on")
parser.add_argument("--calibration", type=Path, help="other text: with it, both programs get an importance matrix")
parser.add_argument("--types", help="by default, those that need importance data if there is any, else the others")
parser.add_argument("--layers", type=int, help="keep only the first layers, since llama-quantize is slow at IQ types")
parser.add_argument("--windows", type=int, default=4)
parser.add_argument("--peer-only", action="store_true", help="only prepare the work folder")
args = parser.parse_args()
args.work.mkdir(parents=True, exist_ok=True)
model, logits, imatrix = args.model, args.work / "base.logits", args.work / "imatrix.gguf"

if args.layers:
    model = args.work / "cut.gguf"
    with ferrule.gguf.open(args.model) as file:
        kept = {n: t for n, t in file.tensors.items() if not n.startswith("blk.") or int(n.split(".")[1]) < args.layers}
        ferrule.gguf.write(model, file.typed_metadata | {"llama.block_count": args.layers}, kept)
if args.calibration and not imatrix.exists():
    run(args.peer / "llama-imatrix", "-m", model, "-f", args.calibration, "-o", imatrix, "--chunks", 8, "--no-ppl")
scoring = [args.peer / "llama-perplexity", "-f", args.text, "--chunks", args.windows, "--kl-divergence-base", logits]
if not logits.exists():
    run(*scoring, "-m", model)


def measure(*command):
    run(*command)
    printed = run(*scoring, "--kl-divergence", "-m", output)
    size = output.stat().st_size
    output.unlink()
    return size, *map(float, re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", printed.stdout + printed.stderr).groups())


output, importance = args.work / "quantized.gguf", ["--imatrix", imatrix] if args.calibration else []
print_header("Type", "Bytes against llama-quantize", "KL, Ferrule", "KL, llama-quantize", "Ratio")
for name in (args.types or (WITH_IMPORTANCE if args.calibration else PLAIN)).split():
    if not (record := args.work / f"{name}.json").exists():
        record.write_text(json.dumps(measure(args.peer / "llama-quantize", *importance, model, output, name)))
    if not args.peer_only:
        their_size, theirs, their_error = json.loads(record.read_text())
        size, ours, error = measure(*FERRULE, "convert", model, output, "--type", name, *importance)
        print_row(
            name,
            f"{size - their_size:+}",
            f"{ours:.4g} ± {error:.2g}",
            f"{theirs:.4g} ± {their_error:.2g}",
            f"{ours / theirs:.2f}",
        )
