"""Making a precompiled package for Qualcomm's NPU, and choosing the devices for one."""

import logging
import re
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import numpy as np

from ferrule import gguf
from ferrule.api.loading import CHUNK, open_model
from ferrule.backends.protocol import Backend
from ferrule.backends.qnn import chips, listing
from ferrule.backends.qnn.package import Package
from ferrule.backends.qnn.shapes import LONGEST_CONTEXT
from ferrule.backends.qnn.target import Target
from ferrule.backends.qnn.tensor_types import Array
from ferrule.base.errors import Error, whole_number
from ferrule.base.progress import progress_bar
from ferrule.gguf.writer import check_destination
from ferrule.runtime.devices import open_devices, require_use
from ferrule.runtime.placement.parts import Demand, place
from ferrule.store.resolve import Named, resolve

_USUAL_CONTEXT = 4096  # each step attends to all of it, used or not
_log = logging.getLogger(__name__)


def export(model: Named, output: Path, soc: str, context: int | None = None) -> Package:
    chip = chips.chip_named(soc)
    if reason := chip.fault or listing.missing_packages():
        raise Error(reason)
    if not chips.emulated() and chip != listing.own_chip():
        raise Error(f"Only an x86 machine, or {chip.name} itself, can compile for {chip}.")
    from ferrule.backends.qnn.backend import AbsentNpu
    from ferrule.backends.qnn.provider import context_binary

    check_destination(output)
    with gguf.open(path := resolve(model)) as file, open_model(path, None, None) as opened:
        check_destination(output, file.paths)
        longest = min(opened.settings.context, LONGEST_CONTEXT)
        context = min(longest, _USUAL_CONTEXT) if context is None else whole_number("context", context, 1, longest)
        binaries: dict[str, Array] = {}
        package = Package(chip, context, _provider_version(), binaries)
        npu = AbsentNpu(Target("htp", chip), package)
        placement = place(opened.graph, [npu, *open_devices("cpu", 1)], Demand(CHUNK, context))
        require_use(npu.name, [placement])
        if why := placement.passed_by.get(npu.name):
            _log.warning("Part of this model will run on the CPU. %s", why)
        programs = [npu.compile(part.graph) for part in placement.parts if part.backend is npu]
        graphs = {graph.digest(): graph for program in programs for graph in program.graphs()}
        with tempfile.TemporaryFile(dir=output.parent) as spool:  # together they may be larger than memory
            with progress_bar(f"Compiling for {chip.name}", len(graphs), "items") as advance:
                for digest, graph in graphs.items():
                    start, size = spool.seek(0, 2), spool.write(context_binary(graph))
                    spool.flush()
                    binaries[digest] = np.memmap(spool, np.uint8, "r", start, size)
                    advance(1)
            package.write(output, file)
    return package


def devices_for_package(path: Path, device: str, backends: Sequence[Backend]) -> Sequence[Backend]:
    """The NPU gets the package's binaries. `auto` takes it for a package, unless it is the emulator."""
    if str(device).strip().lower() == "auto":
        if chips.emulated() or not chips.is_snapdragon(chips.processor()):
            _log.warning("This machine has no Snapdragon, so the package runs as a plain model. See --device qnn.")
            return backends
        backends = [open_devices("qnn:htp", None)[0], *backends]
    return [_with_package(path) if each.name == "qnn:htp" else each for each in backends]


def _with_package(path: Path) -> Backend:
    from ferrule.backends.qnn.backend import QnnBackend

    with gguf.open(path) as file:
        package = Package.read(file)
    own = listing.own_chip() or (package.chip if chips.emulated() else None)
    if not own:
        raise Error(
            f"{path} was compiled for {package.chip}, and this machine's chip is not known. "
            f"If it is that one, set {listing.CHIP_VARIABLE}={package.chip.name}."
        )
    if own != package.chip:
        raise Error(
            f"{path} was compiled for {package.chip}, and this is {own}. "
            f"Make another with `ferrule export --soc {own.name}`, or use --device cpu."
        )
    if _numbers(package.provider) > _numbers(_provider_version()):
        raise Error(f"{path} needs onnxruntime-qnn {package.provider} or later. Upgrade it with pip.")
    return QnnBackend(Target("htp", own), package)


def _provider_version() -> str:
    return metadata.version("onnxruntime-qnn")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:3]]
