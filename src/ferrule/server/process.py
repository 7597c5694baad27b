"""Listening, starting and draining."""

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
import time
from typing import Any

import uvicorn

from ferrule.base.errors import Error
from ferrule.runtime.devices import open_devices
from ferrule.server.app import build_app
from ferrule.server.guards import is_loopback
from ferrule.server.service import Service
from ferrule.server.settings import DRAIN_SECONDS, MOST_BODY_BYTES, Settings

_log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """It has its port, and the files of its models, once it is made."""

    def __init__(self, settings: Settings) -> None:
        open_devices(settings.device, settings.threads)  # a slip is told now, and not to the first client
        self._listener = _listen(settings)
        host, self.port = self._listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.service = Service(settings)
        config = uvicorn.Config(
            build_app(self.service, loopback=is_loopback(host)),
            lifespan="off",
            http="h11",  # the same parser and limits, whether or not Ray has brought httptools
            log_config=None,
            access_log=settings.verbose,
            server_header=False,
            proxy_headers=False,
            ws_max_size=MOST_BODY_BYTES,
            ws_per_message_deflate=False,
            timeout_keep_alive=120,  # longer than clients keep a connection, or one could close as it is reused
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for model in self.service.named[: self.service.settings.max_loaded]:
            if self.should_exit:
                return
            await self.service.load(model)
        await super().startup([self._listener])
        _log.info("Serving on %s", self.url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Stopping once the requests under way have ended. Ctrl-C stops at once.")
        draining, deadline = asyncio.create_task(super().shutdown()), time.monotonic() + DRAIN_SECONDS
        while not (draining.done() or self.force_exit or time.monotonic() > deadline):
            await asyncio.wait([draining], timeout=0.1)
        for connection in list(self.server_state.connections):  # their requests end as if the clients had left
            connection.transport.abort()
        await asyncio.wait([draining, *self.server_state.tasks], timeout=5)


def serve(settings: Settings) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    server = Server(settings)
    gc.freeze()  # a collection holds up every reply, and need not look through the libraries
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again after draining, which is no failure
    asyncio.run(server.serve())


def listening_address(settings: Settings) -> tuple[socket.AddressFamily, Any]:
    host, port = settings.host.strip("[]"), settings.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise Error(
            f"--host {settings.host} is not an address. Write it like 127.0.0.1, and give --port apart."
        ) from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not settings.api_key and not is_loopback(str(address[0])):
        raise Error(f"Other machines can reach {host}, so a key is required. Give --api-key, or set FERRULE_API_KEY.")
    return family, address


def _listen(settings: Settings) -> socket.socket:
    (family, address), host, port = listening_address(settings), settings.host, settings.port
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Error(
                f"Port {port} on {host} is taken, perhaps by Ollama or another `ferrule serve`. "
                "Stop that program, or choose another port with --port."
            ) from None
        raise Error(f"Cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token waits for the one before it
    return listener
