"""The real `ollama`, which FERRULE_TEST_OLLAMA names, serving a scratch store on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request

import pytest


class Ollama:
    def __init__(self, folder):
        if not (program := os.environ.get("FERRULE_TEST_OLLAMA")):
            pytest.skip("FERRULE_TEST_OLLAMA does not name the ollama program")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.program, self.folder, self.store = program, folder, folder / "models"
        self.environment = {"HOME": str(folder), "OLLAMA_MODELS": str(self.store), "OLLAMA_HOST": self.address}
        self.environment |= {"OLLAMA_NO_CLOUD": "1", "PATH": os.environ["PATH"]}

    def __enter__(self):
        with (self.folder / "log").open("w") as log:
            self.server = subprocess.Popen([self.program, "serve"], env=self.environment, stdout=log, stderr=log)
        for _ in range(300):
            with contextlib.suppress(OSError):
                self.call("version")
                return self
            time.sleep(0.1)
        self.__exit__()
        raise AssertionError((self.folder / "log").read_text())

    def __exit__(self, *exception):
        self.server.terminate()
        self.server.wait()

    def run(self, *arguments):
        done = subprocess.run([self.program, *map(str, arguments)], env=self.environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-500:]
        return done.stdout.decode()

    def create(self, name, modelfile):
        (self.folder / "Modelfile").write_text(modelfile)
        self.run("create", name, "--file", self.folder / "Modelfile")

    def call(self, endpoint, **body):
        data = json.dumps(body | {"stream": False}).encode() if body else None
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{self.address}/api/{endpoint}", data, timeout=90) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def prompt(self, model, messages, **fields):
        """The text that Ollama would give the model."""
        reply = self.call("chat", model=model, messages=messages, _debug_render_only=True, **fields)
        return reply["_debug_info"]["rendered_template"]
