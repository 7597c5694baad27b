"""`ferrule serve`."""

from typing import Annotated

import typer

from ferrule.base.errors import Error, whole_number
from ferrule.cli.arguments import Parallel, repeated
from ferrule.cli.cluster import Ray, Workers, check_ray
from ferrule.cli.loading import Loading, with_loading

_Names = list[str] | None


@with_loading
def serve(
    models: Annotated[
        _Names, typer.Argument(metavar="MODEL...", help="Loaded now. Stored models are served too, on demand.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 11434,
    api_key: Annotated[str | None, typer.Option(envvar="FERRULE_API_KEY", help="Clients must send it.")] = None,
    parallel: Parallel = 64,
    max_queue: Annotated[int, typer.Option(min=1, help="The most requests that run or wait.")] = 512,
    max_loaded: Annotated[
        int | None, typer.Option(min=1, help="The most models in memory. By default, as many as fit.")
    ] = None,
    keep_alive: Annotated[
        str | None, typer.Option(help="How long an idle model stays, such as 30m. By default 5m, but a MODEL stays.")
    ] = None,
    alias: Annotated[_Names, repeated("NAME", "Another name for the first MODEL.")] = None,
    allow_host: Annotated[_Names, repeated("NAME", "A name that clients may reach it by.")] = None,
    allow_origin: Annotated[
        _Names, repeated("ORIGIN", "Let pages of this origin call it, such as http://localhost:3000.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log each request.")] = False,
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A smaller model that guesses ahead for the first MODEL.")
    ] = None,
    ray: Ray = None,
    workers: Workers = None,
    *,
    loading: Loading,
) -> None:
    """Serve the OpenAI, Ollama and Anthropic APIs, and a chat page.

    Adapters apply to the first MODEL's weights, under whatever name they are asked for.
    """
    from ferrule.api.loading import CACHE_TYPES, chosen
    from ferrule.models.assembly import LONGEST_CONTEXT
    from ferrule.server import process
    from ferrule.server.settings import Settings, duration

    check_ray(ray, workers)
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
        device=loading.device,
        threads=loading.threads,
        context=None if loading.context is None else whole_number("--context", loading.context, 1, LONGEST_CONTEXT),
        cache_type=chosen("cache type", loading.cache_type, CACHE_TYPES),
        draft=draft,
        adapters=loading.adapters(),
        verbose=verbose,
    )
    if ray is None:
        process.serve(settings)
    else:
        from ferrule.cluster.replicas import serve_replicas

        serve_replicas(ray, settings, workers)
