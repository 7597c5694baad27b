"""The server as Ray Serve replicas, behind one proxy on the head node."""

import contextlib
import io
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, cast

import ray
from ray import serve
from starlette.types import ASGIApp

from ferrule.base.errors import Error
from ferrule.cluster.crew import Crew, joined, on_this_node, portable
from ferrule.server.app import build_app
from ferrule.server.guards import is_loopback
from ferrule.server.process import listening_address
from ferrule.server.response_store import ResponseStore
from ferrule.server.service import Service
from ferrule.server.settings import DRAIN_SECONDS, MOST_STORED_BYTES, Settings

_log = logging.getLogger(__name__)
_NAME = "ferrule"
# Ray's proxy would fill the replica on its own node before it used another.
_SPREAD = {"runtime_env": {"env_vars": {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}}}


class _SharedResponses:
    """A conversation's next turn may reach any replica, so all use one store."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        async def call(*arguments: Any) -> Any:
            try:
                return await getattr(self._handle, method).remote(*arguments)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None

        return call


class _Replica:
    async def __init__(self, settings: Settings, crew: Crew, loopback: bool, responses: Any) -> None:  # type: ignore[misc]
        try:
            service = Service(crew.settled(settings))
            for model in service.named[: settings.max_loaded]:
                await service.load(model)
        except Error as error:
            raise Error(on_this_node(error)) from None
        service.responses = cast(ResponseStore, _SharedResponses(responses))
        self._app = build_app(service, loopback=loopback)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Any, receive: Any, send: Any) -> None:
            if scope["type"] != "lifespan":  # the guards know only of requests
                await self._app(scope, receive, send)

        return app


def serve_replicas(address: str, settings: Settings, workers: int | None) -> None:
    """Until it is interrupted."""
    host = listening_address(settings)[1][0]
    if not settings.models or not settings.port:
        raise Error("With --ray, name each MODEL to serve, and a --port other than 0.")
    with joined(address, settings, workers) as crew:
        _serve(settings, crew, host)


def _serve(settings: Settings, crew: Crew, host: str) -> None:
    if serve.status().proxies:  # its address would stand, and with it who can reach the server
        raise Error("Ray Serve is already running on this cluster. Stop it first, with ray.serve.shutdown().")
    hosts = *settings.allowed_hosts, socket.gethostname()
    # The proxy keeps the one queue, and a replica gets no more than it can run.
    own = replace(portable(settings), replicated=True, allowed_hosts=hosts, max_queue=2 * settings.parallel)
    responses = serve.deployment(ResponseStore, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=64)
    replicas = serve.deployment(
        serve.ingress()(_Replica),
        name="Replica",
        num_replicas=crew.workers,
        ray_actor_options=crew.resources,
        max_ongoing_requests=settings.parallel,
        max_queued_requests=settings.max_queue,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=2,
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        serve.start(
            "HeadOnly",
            {"host": host, "port": settings.port, "keep_alive_timeout_s": 120},
            logging_config={"enable_access_log": settings.verbose},
            controller_options=_SPREAD,
        )
        serve.run(replicas.bind(own, crew, is_loopback(host), responses.bind(MOST_STORED_BYTES)), name=_NAME)
        _log.warning("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, settings.port)
        _until_stopped()
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise Error(f"Ray Serve could not start the server. {_cause(error)}") from None
    finally:
        with contextlib.redirect_stdout(io.StringIO()):  # Ray tells of its controller's end as of a failure
            serve.shutdown()


def _until_stopped() -> None:
    with contextlib.suppress(KeyboardInterrupt, SystemExit):
        while True:
            time.sleep(3600)
    _log.warning("Stopping once the requests under way have ended. Ctrl-C stops at once.")
    with contextlib.suppress(TimeoutError):
        serve.delete(_NAME)  # while the proxy still carries their replies


def _cause(error: Exception) -> str:
    """The last line of a replica's traceback, or else of Ray's own."""
    parts = (part for each in serve.status().applications.values() for part in each.deployments.values())
    text = next((part.message for part in parts if "Traceback" in part.message), str(error))
    return text.strip().splitlines()[-1].removeprefix(f"{Error.__module__}.Error: ")
