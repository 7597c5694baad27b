"""`ferrule compare`."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.base.errors import Error
from ferrule.base.files import atomic_write
from ferrule.cli.arguments import Device, Json, Threads
from ferrule.cli.display import print_table, read_text, size_text

_PICTURES = (".png", ".svg", ".pdf")


def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The model to measure against, usually in F16.")],
    text: Annotated[Path, typer.Option(metavar="FILE", help="UTF-8 text to score the models on.")],
    others: Annotated[list[str] | None, typer.Argument(metavar="OTHER...", help="Other forms of that model.")] = None,
    context: Annotated[int, typer.Option(min=8, help="Tokens in a window, whose second half is scored.")] = 512,
    windows: Annotated[int | None, typer.Option(min=1, help="Score no more windows than this.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="OUT.png", help="Draw size against KL divergence.")] = None,
    device: Device = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity, and KL divergence from a base model."""
    from ferrule.api import comparison
    from ferrule.api.llm import LLM
    from ferrule.store.resolve import resolve
    from ferrule.text.tokenizer import MAX_CHARACTERS

    names = [base, *(others or [])]
    if plot:
        _check_plot(plot, len(names))
    with text.open("rb") as source:
        content = read_text(source, str(text), MAX_CHARACTERS).removesuffix("\n")
    paths = [resolve(name) for name in names]
    scores = comparison.compare(paths, content, context, windows, lambda path: LLM(path, device, threads, context))
    rows = []
    for name, score in zip(names, scores, strict=True):
        row = {"model": name, "bytes": score.size}
        row["perplexity"], row["perplexity_error"] = score.perplexity
        row["kl"], row["kl_error"] = comparison.Estimate.of(score.divergences)
        row["same_top_token"], row["same_top_token_error"] = comparison.Estimate.of(score.agreements)
        rows.append(row)
    if as_json:
        print(json.dumps({"tokens": len(scores[0].surprises), "context": context, "models": rows}, indent=2))
    else:
        table = [("Model", "Size", "Perplexity", "KL divergence", "Same top token"), *map(_cells, rows)]
        print_table(row if others else row[:3] for row in table)  # alone, a model has nothing to differ from
        print(f"{len(scores[0].surprises):,} tokens were scored. After each +- stands the standard error.")
    if plot:
        _draw(rows, plot)


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        row["model"],
        size_text(row["bytes"]),
        f"{row['perplexity']:.3f} +- {row['perplexity_error']:.3f}",
        f"{row['kl']:.6f} +- {row['kl_error']:.6f}",
        f"{row['same_top_token']:.1%} +- {row['same_top_token_error']:.1%}",
    )


def _check_plot(path: Path, models: int) -> None:
    """Before the long work, not after it."""
    if models < 2:
        raise Error("--plot needs at least one model besides the base.")
    if path.suffix.lower() not in _PICTURES or not path.parent.is_dir():
        raise Error(f"--plot needs a name that ends in {', '.join(_PICTURES)}, in a folder that exists, not {path}.")
    if not importlib.util.find_spec("matplotlib"):
        raise Error('--plot needs matplotlib. In Ferrule\'s folder, run: pip install ".[plot]"')


def _draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    for row in rows[1:]:
        place = row["bytes"] / 1e6, row["kl"]
        axes.errorbar(*place, yerr=row["kl_error"], fmt="o", color="tab:blue", capsize=3)
        label = Path(row["model"]).name.removesuffix(".gguf")
        axes.annotate(label, place, (6, 4), textcoords="offset points", fontsize=8, parse_math=False)
    axes.set_xlabel("File size (MB)")
    axes.set_ylabel(f"KL divergence from {Path(rows[0]['model']).name}", parse_math=False)
    axes.set_yscale("log" if all(row["kl"] > 0 for row in rows[1:]) else "linear")
    axes.margins(0.25, 0.15)
    axes.grid(alpha=0.3, which="both")
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
