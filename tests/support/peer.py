"""llama.cpp's programs, for tests that check against them."""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest


def llama_cpp() -> Path:
    """The folder of llama.cpp's programs. Skips the test where there is none."""
    folder = os.environ.get("FERRULE_TEST_LLAMA_CPP")
    if not folder:
        pytest.skip("set FERRULE_TEST_LLAMA_CPP to the folder of llama.cpp's programs")
    return Path(folder)


def run_llama_cpp(program, *arguments) -> subprocess.CompletedProcess:
    """Run one of the programs, which must succeed."""
    command = [llama_cpp() / program, *map(str, arguments)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def ggml():
    """llama.cpp's library of encoders and decoders."""
    library = ctypes.CDLL(str(next(llama_cpp().glob("*ggml-base.*"))))
    library.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    return library


# llama.cpp's converter knows tokenizers only by their checksums, so it is told what these made-up ones are.
_CONVERT = """
import runpy, sys
source, script = sys.argv[1:3]
sys.path[:0] = [source, f"{source}/gguf-py"]
import conversion.base, conversion.gemma, conversion.phi
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for family in (conversion.gemma.Gemma4Model, conversion.phi.Phi3MiniModel):
    family.set_vocab = family._set_vocab_gpt2
sys.argv[:3] = [script]
runpy.run_path(f"{source}/{script}", run_name="__main__")
"""


def converted_by_llama_cpp(folder, output, *options, script="convert_hf_to_gguf.py"):
    if not (source := os.environ.get("FERRULE_TEST_LLAMA_CPP_SOURCE")):
        pytest.skip("set FERRULE_TEST_LLAMA_CPP_SOURCE to a checkout of llama.cpp")
    command = [
        sys.executable,
        "-c",
        _CONVERT,
        source,
        script,
        folder,
        "--outfile",
        output,
        "--outtype",
        "f32",
        *options,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return output


def llama_cpp_predictions(model, text, folder, *options, length=256):
    """The first `length` tokens of a text, and llama.cpp's log-probabilities after each of the second half but one."""
    (folder / "text").write_text(text)
    settings = "-c", length, "-b", length, "--chunks", 1, "-fa", 0, "-ctk", "f32", "-ctv", "f32", *options
    run_llama_cpp(
        "llama-perplexity", "-m", model, "-f", folder / "text", "--kl-divergence-base", folder / "out", *settings
    )
    words = np.fromfile(folder / "out", np.int32)
    vocabulary, tokens = words[3], words[5 : 5 + length]
    rows = words[5 + length :].reshape(length // 2 - 1, -1)  # a step, the least, then 16 bits for each token
    step, least = rows[:, :2].view(np.float32).T[:, :, None]
    return tokens.tolist(), rows[:, 2:].view(np.uint16)[:, :vocabulary] * step + least


def llama_cpp_serves(model, path, request, *options):
    """llama-server's answer to one request."""
    if not (program := llama_cpp() / "llama-server").exists():
        pytest.skip("llama-server is not among llama.cpp's programs")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", model, "--port", str(port), "-fa", "0", "-ub", "1024", *options]
    asked = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(request).encode())
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with contextlib.suppress(OSError):  # until it has loaded the model
                    return json.load(urllib.request.urlopen(asked))
                assert server.poll() is None
                time.sleep(0.1)
        finally:
            server.kill()
    pytest.fail("llama-server gave no answer")
