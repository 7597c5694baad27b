"""Who may call the server, and how many at once. Both guards cover WebSockets too."""

import fnmatch
import hmac
import ipaddress
import re
import socket
from collections.abc import Collection, Sequence

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.server.errors import Refusal, error_response
from ferrule.server.metrics import Metrics
from ferrule.server.settings import Settings

# Nobody else can make these names point here.
_OWN_HOSTS = "localhost", "*.localhost", "0.0.0.0", "host.docker.internal", "host.containers.internal"
# Desktop programs that are built on a browser. No web page can have such an origin.
_OWN_ORIGINS = "app://*", "tauri://*", "vscode-file://*", "vscode-webview://*"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


class SiteGuard:
    """Keeps web pages out: one that calls the server directly has an Origin, and one that rebinds its name a Host."""

    def __init__(self, app: ASGIApp, settings: Settings, *, loopback: bool) -> None:
        self._app, self._loopback = app, loopback
        self._hosts = *_OWN_HOSTS, socket.gethostname(), settings.host, *map(_host_name, settings.allowed_hosts)
        self._origins = *_OWN_ORIGINS, *(origin.strip().rstrip("/") for origin in settings.allowed_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, answer = HTTPConnection(scope), self._app
        host, origin = connection.headers.get("host", "localhost"), connection.headers.get("origin")
        if not self._is_own(name := _host_name(host)):
            message = f"The host {name:.100} is not allowed. To allow it, start the server with --allow-host."
            answer = await error_response(connection, Refusal(403, message))
        elif origin is not None and not _matches(origin, self._origins) and origin.partition("://")[2] != host:
            message = f"The origin {origin:.100} is not allowed. To allow it, start the server with --allow-origin."
            answer = await error_response(connection, Refusal(403, message))
        await answer(scope, receive, send)

    def _is_own(self, name: str) -> bool:
        try:
            return _matches(name, self._hosts) or is_loopback(name) or not self._loopback
        except ValueError:  # a name, and not an address
            return False


class Admission:
    """Asks for the key, bounds the requests under way, and counts them."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics, public: Collection[str]) -> None:
        self._app, self._settings, self._metrics, self._public = app, settings, metrics, public
        self._under_way = 0
        metrics.under_way.set_function(lambda: self._under_way)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if "status" in message:
                self._metrics.requests.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            await send(message)

        connection, is_work = HTTPConnection(scope), scope.get("method") not in ("GET", "HEAD")
        if refusal := self._refusal(connection, is_work):
            return await (await error_response(connection, refusal))(scope, receive, counting)
        self._under_way += is_work
        try:
            return await self._app(scope, receive, counting)
        finally:
            self._under_way -= is_work

    def _refusal(self, connection: HTTPConnection, is_work: bool) -> Refusal | None:
        key, headers = self._settings.api_key, connection.headers
        if key and (is_work or connection.scope["path"] not in self._public):
            offered = re.sub(r"(?i)^bearer +", "", headers.get("authorization", "")), headers.get("x-api-key", "")
            if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                return Refusal(401, message, code="invalid_api_key")
        if is_work and self._under_way >= self._settings.max_queue:
            message = f"{self._under_way} requests are under way, which is the limit (--max-queue). Try again shortly."
            return Refusal(429, message, code="rate_limit_exceeded")
        return None


def _host_name(host: str) -> str:
    """Without its port, and without the brackets of an IPv6 address."""
    found = re.fullmatch(r"\[(.*)\](?::\d*)?|([^:]*):\d*", host.strip())
    return (found[1] or found[2] or "") if found else host.strip()


def _matches(text: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(text.lower(), pattern.lower().replace("[", "[[]")) for pattern in patterns)
