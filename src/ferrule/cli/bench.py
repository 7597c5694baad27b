"""`ferrule bench`."""

import json
from typing import Annotated

import typer

from ferrule.cli.arguments import Json, Model
from ferrule.cli.display import print_table
from ferrule.cli.loading import Loading, with_loading


@with_loading
def bench(
    model: Model,
    prompt: Annotated[int, typer.Option(min=0, help="Tokens in the timed prompt; 0 skips it.")] = 512,
    generate: Annotated[int, typer.Option(min=0, help="Tokens to generate; 0 skips it.")] = 64,
    depth: Annotated[int, typer.Option(min=0, help="Tokens already in the cache.")] = 0,
    parallel: Annotated[int, typer.Option(min=1, max=1024, help="Requests at once.")] = 1,
    temperature: Annotated[float, typer.Option(help="Of the sampling, which is timed too.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, after one to warm up.")] = 3,
    as_json: Json = False,
    *,
    loading: Loading,
) -> None:
    """Measure how many tokens a second a model reads and writes."""
    import statistics

    from ferrule.api.bench import Workload
    from ferrule.base.machine import thread_count

    work, results = Workload(depth, parallel, temperature), {}
    with loading.open(model) as llm:
        for name, measure, tokens in (
            ("prompt", work.prompt_rate, prompt),
            ("generate", work.generation_rate, generate),
        ):
            if tokens:
                _, *rates = (measure(llm, tokens) for _ in range(1 + repeats))
                results[name] = tokens, statistics.median(rates), rates
    setting = {"device": llm.device, "threads": thread_count(loading.threads), "depth": depth, "parallel": parallel}
    if as_json:
        keys = "tokens", "tokens_per_second", "runs"
        measured = {name: dict(zip(keys, result, strict=True)) for name, result in results.items()}
        print(json.dumps({"model": str(llm.path), **setting, **measured}, indent=2))
        return
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    print_table(
        (name, f"{tokens} tokens", f"{median:.1f} tokens/s", f"({min(rates):.1f} to {max(rates):.1f})")
        for name, (tokens, median, rates) in results.items()
    )
