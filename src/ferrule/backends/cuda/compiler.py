"""From a traced kernel to a cubin. It needs no card, and Triton keeps the result on disk."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import triton
import triton.language
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from ferrule.backends.cuda.steps import Kernel
from ferrule.base.files import home
from ferrule.base.machine import usable_cores

# The next kernel may start while this one runs, and waits here before it touches memory.
_OVERLAP = "    tl.extra.cuda.gdc_wait()\n    tl.extra.cuda.gdc_launch_dependents()\n"
_lock = threading.Lock()  # Triton's settings are the process's
_compiled: dict[tuple[Kernel, Chip, int], Any] = {}
Result = TypeVar("Result")


class Chip(NamedTuple):
    architecture: int  # 80 for sm_80
    processors: int
    shared_bytes: int  # the most for one item
    overlaps: bool = False  # whether to use programmatic dependent launch, which came with sm_90


A100, H100 = Chip(80, 108, 163 << 10), Chip(90, 132, 227 << 10, overlaps=True)


def function_of(kernel: Kernel, ptx: Callable[..., Any], opening: str = "") -> Callable[..., None]:
    parameters = ", ".join(f"p{index}" for index in range(len(kernel.types)))
    text = f"def {kernel.name}({parameters}):\n{opening}{kernel.body}\n"
    name = f"<ferrule kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # where Triton looks for source
    scope: dict[str, Any] = {"__name__": __name__, "tl": triton.language, "ptx": ptx}
    exec(compile(text, name, "exec"), scope)
    return scope[kernel.name]


def _compile(kernel: Kernel, chip: Chip) -> Any:
    function = function_of(kernel, triton.language.inline_asm_elementwise, _OVERLAP * chip.overlaps)
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(kernel.types) if kind[0] == "*"}
    source = ASTSource(JITFunction(function), {f"p{i}": kind for i, kind in enumerate(kernel.types)}, attrs=aligned)
    options = {"num_warps": kernel.threads.warps, "enable_fp_fusion": True, "launch_pdl": chip.overlaps}
    for stages in range(kernel.threads.stages, 0, -1):
        binary = triton.compile(source, GPUTarget("cuda", chip.architecture, 32), options | {"num_stages": stages})
        if binary.metadata.shared <= chip.shared_bytes:
            break
    return binary


def with_cache(work: Callable[[], Result]) -> Result:
    """Triton keeps its files in Ferrule's folder. One that is damaged or cannot be written is done without."""
    with _lock, triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(home() / "triton")
        with contextlib.suppress(OSError, ValueError, KeyError):
            return work()
        with tempfile.TemporaryDirectory() as folder:
            triton.knobs.cache.dir = folder
            return work()


def compile_kernels(kernels: Iterable[Kernel], chip: Chip, card: int = 0) -> dict[Kernel, Any]:
    """Triton's `CompiledKernel` for each. One belongs to the card that first loads it, so each card has its own."""
    wanted = {each: (each, chip, card) for each in kernels}

    def compile_missing() -> None:
        with ThreadPoolExecutor(usable_cores()) as pool:
            jobs = {key: pool.submit(_compile, each, chip) for each, key in wanted.items() if key not in _compiled}
            _compiled.update({key: job.result() for key, job in jobs.items()})

    with_cache(compile_missing)
    return {each: _compiled[key] for each, key in wanted.items()}
