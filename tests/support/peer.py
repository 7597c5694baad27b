"""llama.cpp's programs, for tests that check against them."""

import ctypes
import os
import subprocess
from pathlib import Path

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
