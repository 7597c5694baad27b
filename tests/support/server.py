"""A real server on a loopback port of its own, in a thread, so that a test can also look inside."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import threading
import time

import anthropic
import httpx
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families
from support.command_line import PROGRAM

from ferrule.server.process import Server
from ferrule.server.settings import Settings

HELLO = [{"role": "user", "content": "Hello"}]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Running:
    def __init__(self, server):
        self.server, self.url = server, server.url
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", **self._strict)

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, **self._strict)

    @functools.cached_property
    def ollama(self):
        return ollama.Client(self.url, headers={"Authorization": f"Bearer {self._strict['api_key']}"})

    @property
    def _strict(self):
        """The clients check each answer against their own types."""
        key = self.server.service.settings.api_key or "none"
        return {"api_key": key, "max_retries": 0, "_strict_response_validation": True}

    def post(self, path, status=200, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def refusal(self, path, status=400, **body):
        error = self.post(path, status, **body)["error"]
        return error if path.startswith("/api/") else error["message"]

    def begin(self, path, **body):
        """A socket on which the request has been sent."""
        content, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.server.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == f"ferrule_{name}" and labels.items() <= s.labels.items())

    def loaded(self):
        return sorted(model["name"] for model in self.http.get("/api/ps").json()["models"])


@contextlib.contextmanager
def running(*models, **settings):
    server = Server(Settings(list(map(str, models)), port=0, threads=1, **settings))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    until(lambda: server.started or not thread.is_alive())
    assert server.started
    try:
        yield Running(server)
    finally:
        server.should_exit = server.force_exit = True
        thread.join()


@contextlib.contextmanager
def spawned(*arguments, **environment):
    """`ferrule serve` as a process of its own, and its address."""
    command = [*PROGRAM, "serve", "--port=0", "--threads=1", *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line.split()[-1] for line in process.stderr if line.startswith("Serving on"))
        finally:
            process.kill()
