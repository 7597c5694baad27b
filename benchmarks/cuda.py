"""Check the CUDA back end on a card, and time Llama-3-8B's shape in Q4_K_M, beside llama.cpp's CUDA build if given.

It needs the extras `cuda` and `test`, and 5 GB in the temporary folder.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from peer import print_header, print_row, run
from tokenizers import pre_tokenizers

import ferrule
from ferrule.api.bench import Workload
from ferrule.base.machine import usable_cores

ROOT = Path(__file__).resolve().parents[1]


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    cache_heads: int
    vocabulary: int
    prompt: int
    generate: int
    streams: int


LLAMA_3_8B, TINY = Shape(32, 4096, 14336, 32, 8, 128256, 4096, 128, 32), Shape(1, 256, 256, 2, 1, 288, 5, 1, 2)


def write_model(path, shape):
    """Its blocks are drawn from a few thousand real ones, which takes seconds."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    pools = {
        kind: ferrule.quantize(rng.standard_normal((4096, 256), np.float32) / 50, kind) for kind in ("Q4_K", "Q6_K")
    }
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.cache_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000.0)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    writer.add_token_list(letters + [f"t{index}" for index in range(shape.vocabulary - len(letters))])
    writer.add_token_merges(["a b"])

    def matrix(name, rows, columns, kind="Q4_K"):
        blocks = pools[kind][rng.integers(4096, size=rows * columns // 256)]
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType[kind])

    width, narrow, edge = shape.width, shape.width // shape.heads * shape.cache_heads, shape.layers // 8
    matrix("token_embd", shape.vocabulary, width)
    matrix("output", shape.vocabulary, width, "Q6_K")
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(shape.layers):
        finer = "Q6_K" if not edge <= layer < shape.layers - edge or (layer - edge) % 3 == 2 else "Q4_K"
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name, *sizes in (
            ("attn_q", width, width),
            ("attn_k", narrow, width),
            ("attn_v", narrow, width, finer),
            ("attn_output", width, width),
            ("ffn_gate", shape.hidden, width),
            ("ffn_up", shape.hidden, width),
            ("ffn_down", width, shape.hidden, finer),
        ):
            matrix(f"blk.{layer}.{name}", *sizes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def passes_tests(tiny):
    """The ops, every format, every family and every codec."""
    chosen = ["-k", "cuda and test_norm"] if tiny else ["-k", "cuda and not compiling", f"-n{min(usable_cores(), 12)}"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/backends", "tests/cuda", *chosen]
    return not subprocess.call(command, cwd=ROOT, env=os.environ | {"FERRULE_TEST_CUDA_FULL": "1"})


def correlations_with_the_cpu(llm, path):
    """Seeded models are too small to fill a card, so the timed shape is checked too, on each method of multiplying."""
    ids = np.random.default_rng(0).integers(llm.vocabulary_size, size=300).tolist()
    with ferrule.LLM(path, "cpu") as cpu:
        for count in (1, 30, 300) if llm.vocabulary_size > 1000 else (1,):
            ours, theirs = (each.logits(ids[-count:])[-1] for each in (llm, cpu))
            yield count, float(np.corrcoef(ours, theirs)[0, 1])


def workloads(shape):
    return {
        "Generation": lambda llm: Workload().generation_rate(llm, shape.generate),
        f"{shape.prompt:,}-token prompt": lambda llm: Workload().prompt_rate(llm, shape.prompt),
        f"{shape.streams} streams": lambda llm: Workload(parallel=shape.streams).generation_rate(llm, shape.generate),
    }


def peer_rates(folder, path, shape):
    """In the order of `workloads`, each at its best size of batch."""
    common = "-m", path, "-ngl", 99, "-fa", 1

    def bench(*options):
        rows = json.loads(run(folder / "llama-bench", *common, *options, "-r", 3, "-o", "json").stdout)
        return max(row["avg_ts"] for row in rows)

    sizes = "-c", 8192, "-npp", 1, "-ntg", shape.generate, "-npl", f"{shape.streams},{shape.streams}"
    done = run(folder / "llama-batched-bench", *common, *sizes, "--output-format", "jsonl")
    lines = [line[line.index("{") :] for line in (done.stdout + done.stderr).splitlines() if '"speed_tg"' in line]
    return (
        bench("-p", 0, "-n", shape.generate),
        bench("-p", shape.prompt, "-n", 0, "-b", 4096, "-ub", "512,2048,4096"),
        max(json.loads(line)["speed_tg"] for line in lines),
    )


def print_kernels(name, work, llm):
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        work(llm)
    print(f"\n{name}\n{recorded.key_averages().table(sort_by='self_device_time_total', row_limit=12)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="the folder of llama.cpp's programs, built with -DGGML_CUDA=ON")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="a dry run of this script, for --device cuda:interpreter")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--kernels", action="store_true", help="also print where the card's time goes")
    args = parser.parse_args()
    shape, right, columns = TINY if args.tiny else LLAMA_3_8B, args.no_tests or passes_tests(args.tiny), []
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder) / "model.gguf", shape)
        for overlap in "0" if args.tiny else "01":
            os.environ["FERRULE_CUDA_OVERLAP"], start = overlap, time.perf_counter()
            with ferrule.LLM(path, args.device, chunk=shape.prompt) as llm:
                print(f"Overlap {overlap}: loaded in {time.perf_counter() - start:.1f} s")
                for count, correlation in correlations_with_the_cpu(llm, path):
                    print(f"  after {count} tokens, its logits and the CPU's correlate by {correlation:.5f}")
                    right &= correlation > 0.99
                rounds = [[work(llm) for _ in range(1 if args.tiny else 6)][-5:] for work in workloads(shape).values()]
                columns.append(list(map(statistics.median, rounds)))  # the first round compiles and records
                for name, work in workloads(shape).items() if args.kernels and overlap == "0" else ():
                    print_kernels(name, work, llm)
        theirs = peer_rates(args.peer, path, shape) if args.peer else [None] * 3
    print_header("Tokens a second", "Ferrule", "Without overlap", "llama.cpp", "Ratio", "Goal on an H100")
    goals = "350, and ahead", "25,000, and 1.5×", "2×"
    for name, apart, ours, peer, goal in zip(workloads(shape), columns[0], columns[-1], theirs, goals, strict=True):
        print_row(
            name, f"{ours:,.1f}", f"{apart:,.1f}", *((f"{peer:,.1f}", f"{ours / peer:.2f}") if peer else "--"), goal
        )
    sys.exit(None if right else "A check failed: see above.")


if __name__ == "__main__":
    del sys.path[0]  # or torch would take this file for NVIDIA's package `cuda`
    main()
