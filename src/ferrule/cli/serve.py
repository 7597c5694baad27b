"""`ferrule serve`."""

from typing import Annotated

import typer

from ferrule.base.errors import Error, whole_number
from ferrule.cli.arguments import CacheType, Context, Device, Threads

_Names = list[str] | None


def serve(
    models: Annotated[
        _Names, typer.Argument(metavar="[MODEL]...", help="Loaded now. Stored models are served too, on demand.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 11434,
    api_key: Annotated[str | None, typer.Option(envvar="FERRULE_API_KEY", help="Clients must send it.")] = None,
    parallel: Annotated[int, typer.Option(min=1, max=64, help="The most replies that a model makes at once.")] = 64,
    max_queue: Annotated[int, typer.Option(min=1, help="The most requests that run or wait.")] = 512,
    max_loaded: Annotated[
        int | None, typer.Option(min=1, help="The most models in memory. By default, as many as fit.")
    ] = None,
    keep_alive: Annotated[
        str | None, typer.Option(help="How long an idle model stays, such as 30m. By default 5m, but a MODEL stays.")
    ] = None,
    alias: Annotated[_Names, typer.Option(help="Another name for the first MODEL. Can be repeated.")] = None,
    allow_host: Annotated[_Names, typer.Option(help="A name that clients may reach it by. Can be repeated.")] = None,
    allow_origin: Annotated[
        _Names, typer.Option(help="Let pages of this origin call it, such as http://localhost:3000. Can be repeated.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log each request.")] = False,
    device: Device = "auto",
    threads: Threads = None,
    context: Context = None,
    cache_type: CacheType = None,
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A smaller model that guesses ahead for the first MODEL.")
    ] = None,
) -> None:
    """Serve the OpenAI, Ollama and Anthropic APIs, and a chat page."""
    from ferrule.api.loading import CACHE_TYPES, chosen
    from ferrule.models.assembly import LONGEST_CONTEXT
    from ferrule.server import process
    from ferrule.server.settings import Settings, duration

    if api_key is not None and not api_key.strip():
        raise Error("The API key is empty. Give one, or leave --api-key out.")
    for origin in allow_origin or ():
        if "://" not in origin and origin not in ("*", "null"):
            raise Error(f"An origin begins with its scheme, such as http://{origin}.")
    settings = Settings(
        models=models or (),
        aliases=alias or (),
        host=host,
        port=port,
        api_key=api_key and api_key.strip(),
        allowed_hosts=allow_host or (),
        allowed_origins=allow_origin or (),
        parallel=parallel,
        max_queue=max_queue,
        max_loaded=max_loaded,
        keep_alive=None if keep_alive is None else duration(keep_alive),
        device=device,
        threads=threads,
        context=None if context is None else whole_number("--context", context, 1, LONGEST_CONTEXT),
        cache_type=chosen("cache type", cache_type, CACHE_TYPES),
        draft=draft,
        verbose=verbose,
    )
    process.serve(settings)
