"""The options that move a command to a Ray cluster."""

from importlib.util import find_spec
from typing import Annotated

import typer

from ferrule.base.errors import Error

Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on the Ray cluster at HOST:PORT, or at auto.")]
Workers = Annotated[int | None, typer.Option(min=1, help="With --ray, the engines. By default, as many as fit.")]


def check_ray(address: str | None, workers: int | None) -> None:
    if address is None and workers is not None:
        raise Error("--workers counts the engines on a cluster, so it needs --ray. On one machine, use --threads.")
    if address is not None and not all(map(find_spec, ("ray", "pyarrow", "aiohttp"))):
        raise Error('--ray needs Ray, on every node. In Ferrule\'s folder, run: pip install ".[ray]"')
