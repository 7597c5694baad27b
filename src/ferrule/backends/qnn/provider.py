"""ONNX Runtime sessions that lie wholly on QNN, and the context binaries that spare compiling them again."""

import ctypes
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.backends.qnn.chips import emulated
from ferrule.backends.qnn.onnx_graph import PEAKS, OnnxGraph
from ferrule.backends.qnn.target import Target
from ferrule.backends.qnn.tensor_types import Array, beyond_range, type_of
from ferrule.base.errors import Error
from ferrule.base.files import cached

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to Microsoft. It is read on import.

import onnxruntime as ort
import onnxruntime_qnn as qnn

VERSION: str = qnn.__version__
_PROVIDER = qnn.get_ep_name()
_FATAL_ONLY = 4
_REMEDY = "Use --device cpu, or a shorter --context if memory is short."
_log = logging.getLogger(__name__)
_opening = threading.Lock()


class Session:
    def __init__(self, graph: OnnxGraph, binary: bytes | None = None) -> None:
        """Without a `binary`, the HTP's comes from the cache."""
        self._target, self._watches = graph.target, graph.watches
        if binary is None and graph.target.kind == "htp":
            chip = graph.target.chip.name if graph.target.chip else "native"
            binary = cached("qnn", f"{chip}-{VERSION}-{graph.digest()}", lambda: context_binary(graph))
        self._session = _opened(graph, binary or graph.serialized())
        self._outputs = [(each.name, each.shape, type_of(each.type).dtype) for each in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Both inputs and outputs are bound where they lie."""
        binding = self._session.io_binding()
        outputs = {name: np.empty(shape, dtype) for name, shape, dtype in self._outputs}
        for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                assert array.flags.c_contiguous
                bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:  # ONNX Runtime's errors have no other base
            raise Error(f"{self._target.name} failed to run a graph ({_cause(error)}). {_REMEDY}") from error
        for watch, peak in zip(self._watches, outputs.pop(PEAKS, ()), strict=True):
            if not peak < watch.limit:
                raise beyond_range(*watch)
        return outputs


def context_binary(graph: OnnxGraph) -> bytes:
    """An ONNX model whose one node holds the compiled graph."""
    _log.info("Compiling a graph for %s.", graph.target.chip or graph.target.name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "context.onnx")
        saving = {"ep.context_enable": "1", "ep.context_embed_mode": "1", "ep.context_file_path": str(path)}
        _opened(graph, graph.serialized(), saving)
        return path.read_bytes()


def _opened(graph: OnnxGraph, model: bytes, settings: Mapping[str, str] = {}) -> Any:
    target = graph.target
    # QNN's CPU library rejects this setting, so there the record of the assignment is the only proof.
    strict = {} if target.kind == "cpu" else {"session.disable_cpu_ep_fallback": "1"}
    try:
        try:
            session = _session(target, model, {**settings, **strict})
        except Exception as error:
            if "fallback" not in str(error):
                raise
            _require_wholly_on_qnn(graph, _session(target, model, {}))  # only a session says which nodes were left
            raise
    except Error:
        raise
    except Exception as error:
        raise Error(f"{target.name} could not prepare a graph ({_cause(error)}). {_REMEDY}") from error
    _require_wholly_on_qnn(graph, session)
    return session


def _require_wholly_on_qnn(graph: OnnxGraph, session: Any) -> None:
    parts = session.get_provider_graph_assignment_info()
    if left := [node for part in parts if part.ep_name != _PROVIDER for node in part.get_nodes()]:
        if all(part.ep_name != _PROVIDER for part in parts) and len(left) > 1:
            raise Error(
                f"{graph.target.name} took no part of a graph, so its library or its driver did not start. "
                "Check that this machine has that device and a current driver, or use --device cpu."
            )
        what = next((graph.labels[node.name] for node in left if node.name in graph.labels), left[0].op_type)
        raise Error(f"{graph.target.name} cannot run {what}. Use --device cpu.")


def _session(target: Target, model: bytes, settings: Mapping[str, str]) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    for key, value in {"session.record_ep_graph_assignment_info": "1", **settings}.items():
        options.add_session_config_entry(key, value)
    own = {"backend_path": target.library or (qnn.get_qnn_htp_path if target.half else qnn.get_qnn_gpu_path)()}
    if target.chip:
        own |= {"soc_model": str(target.chip.soc_model), "htp_arch": str(target.chip.architecture)}
    with _opening:
        if not (devices := _devices()):
            raise Error("ONNX Runtime finds no QNN device. Install the machine's NPU driver, or use --device cpu.")
        wanted = {"htp": "NPU", "gpu": "GPU", "cpu": "CPU"}[target.kind]  # the emulator is listed as a CPU
        options.add_provider_for_devices([max(devices, key=lambda each: each.device.type.name == wanted)], own)
        return ort.InferenceSession(model, options, enable_fallback=False)


@cache
def _devices() -> list[Any]:
    ort.set_default_logger_severity(_FATAL_ONLY)
    if emulated() and sys.platform == "linux":
        _load_emulator()
    ort.register_execution_provider_library(_PROVIDER, qnn.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDER]


def _load_emulator() -> None:
    """As it loads, it prints a line to standard output, where the reply goes."""
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        ctypes.CDLL(qnn.get_qnn_htp_path())
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _cause(error: Exception) -> str:
    return " ".join(str(error).rpartition(" : ")[2].split())[:300].rstrip(".")
