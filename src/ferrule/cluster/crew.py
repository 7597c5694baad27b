"""Joining a cluster, and dividing it among engines."""

import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from ferrule.base.errors import Error
from ferrule.base.machine import thread_count, usable_cores
from ferrule.server.settings import Settings
from ferrule.store.resolve import parse


class Crew(NamedTuple):
    """So many workers, each with one engine."""

    workers: int
    cpus: int
    gpus: int

    @property
    def resources(self) -> dict[str, int]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def settled(self, settings: Settings) -> Settings:
        """On a worker's own node. Ray counts each hyperthread as a CPU."""
        return replace(settings, threads=settings.threads or min(self.cpus, usable_cores()))


def crew_for(nodes: Sequence[Mapping[str, float]], settings: Settings, workers: int | None) -> Crew:
    """By default a worker takes as many CPUs as the smallest node has, or with CUDA one GPU and one CPU."""
    gpus = int("cuda" in settings.device.lower())
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    usual = 1 if gpus else min((cpus for cpus, _ in sizes if cpus), default=1)
    cpus = usual if settings.threads is None else thread_count(settings.threads)
    room = sum(min(own // cpus, cards) if gpus else own // cpus for own, cards in sizes)
    if room < (workers or 1):
        each = f"{cpus} CPU{'s' * (cpus > 1)}{' and a GPU' * gpus}"
        raise Error(f"The cluster has room for {room} workers with {each} each. Lower --threads or --workers.")
    return Crew(workers or room, cpus, gpus)


@contextlib.contextmanager
def joined(address: str, settings: Settings, workers: int | None) -> Iterator[Crew]:
    if address != "auto":
        _check_listening(address)
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # it warns of Ray Data's own ways at each start
    stopping = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise Error(f"Cannot join the Ray cluster at {address}: {error}") from None
    signal.signal(signal.SIGTERM, stopping)  # Ray's handler prints a stack, as if for a crash
    try:
        with contextlib.redirect_stdout(sys.stderr):  # where Ray tells of lost workers
            yield crew_for([node["Resources"] for node in ray.nodes() if node["Alive"]], settings, workers)
    finally:
        ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray itself would try for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >> 16:
        raise Error(f"--ray takes the head node's HOST:PORT, such as 10.0.0.1:6379, or auto. It cannot use {address}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise Error(f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`.") from None


def portable(settings: Settings) -> Settings:
    """Workers have other working folders."""

    def name(model: str) -> str:
        found = parse(model)
        return str(Path(model).expanduser().absolute()) if isinstance(found.place, Path) and not found.stored else model

    def anchored(adapter: Any) -> Any:
        return replace(adapter, path=Path(adapter.path).expanduser().absolute())

    models, adapters = list(map(name, settings.models)), list(map(anchored, settings.adapters))
    return replace(settings, models=models, adapters=adapters, draft=settings.draft and name(settings.draft))


def on_this_node(error: Exception) -> str:
    return f"On the node {socket.gethostname()}: {error}"
