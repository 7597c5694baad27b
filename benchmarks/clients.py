"""Starting a server, and a client light enough not to take the cores from it."""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
import time


@contextlib.contextmanager
def serving(*command):
    """The process, and the loopback port that it was given."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        process.log = log
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} ended with status {process.returncode}:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield process, port
        finally:
            process.terminate()


def _is_healthy(port):
    with contextlib.suppress(OSError), sent(port, "/health") as connection:
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def sent(port, path, body=None):
    """A connection on which the request has gone out."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"})
        yield connection


def events(response):
    """The objects in a stream of events or of lines, or the one of a whole answer."""
    for line in response:
        if (line := line.removeprefix(b"data: ")).startswith(b"{"):
            yield json.loads(line)
