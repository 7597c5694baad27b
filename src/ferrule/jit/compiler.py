"""From a Python function to native code: trace, optimize, cache on disk, load."""

from __future__ import annotations

import hashlib
import inspect
import threading
import typing
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from ferrule.base.files import cached
from ferrule.jit.memory import Pointer, Rest
from ferrule.jit.targets import Target
from ferrule.jit.tracing import tracing
from ferrule.jit.values import Value, i64

_lock = threading.RLock()  # LLVM's context is shared


class Kernel:
    """A function that does one item of a job.

    Its first parameter is the item's number. The other positional ones are 64-bit integers or pointers, as annotated,
    and come from the launch. Keyword-only ones are fixed when it is compiled; their `repr` must tell them apart.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._addresses: dict[Hashable, int] = {}

    def address(self, target: Target, **constants: Hashable) -> int:
        """Where the code for these constants starts. It stays loaded for as long as the process lives."""
        key = target, *constants.items()
        if key not in self._addresses:
            with _lock:
                if key not in self._addresses:
                    self._addresses[key] = self._load(target, constants)
        return self._addresses[key]

    def _load(self, target: Target, constants: dict[str, Hashable]) -> int:
        variant = repr((self._body.__qualname__, target, sorted(constants.items())))
        assert " at 0x" not in variant, f"a constant has no lasting name: {variant}"
        digest = hashlib.sha256(toolchain() + Path(inspect.getfile(self._body)).read_bytes() + variant.encode())
        name = f"{self._body.__name__}_{digest.hexdigest()[:32]}"
        code = cached("kernels", name, lambda: _machine(target).emit_object(self.optimized(name, target, constants)))
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        return int(_engine().get_function_address(name))

    def optimized(self, name: str, target: Target, constants: dict[str, Hashable]) -> Any:
        hints = typing.get_type_hints(self._body, include_extras=True)
        parameters = inspect.signature(self._body).parameters.values()
        positional = [hints[each.name] for each in parameters if each.kind != each.KEYWORD_ONLY]
        with tracing(name, target) as trace:
            words, item = Pointer(trace.function.args[0], i64), Value(trace.function.args[1], i64)
            self._body(item, *(_argument(words + i, hint) for i, hint in enumerate(positional[1:])), **constants)
        machine = _machine(target)
        trace.module.triple, trace.module.data_layout = machine.triple, str(machine.target_data)
        module = llvm.parse_assembly(str(trace.module))
        module.verify()
        # Kernels arrive vectorized and unrolled; they need tidying, not the passes that would rearrange them.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_new_gvn_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, options))
        return module

    def assembly(self, target: Target, **constants: Hashable) -> str:
        """For reading, when tuning a kernel."""
        with _lock:
            return str(_machine(target).emit_assembly(self.optimized(self._body.__name__, target, constants)))


def _argument(word: Pointer, hint: Any) -> Value | Pointer:
    if hint == Rest:
        return word
    return word[0] if hint is Value else Pointer.at(word[0], hint.__metadata__[0])


def kernel(body: Callable[..., None]) -> Kernel:
    return Kernel(body)


@cache
def toolchain() -> bytes:
    """A digest of everything, besides a kernel's own file and constants, that shapes its code."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info} {llvm.get_process_triple()}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def _new_machine(target: Target) -> Any:
    llvm.initialize_native_target()
    # Kernels are written in a good order. The scheduler lengthens values' lives until they spill, and takes its time.
    llvm.set_option("", "-enable-misched=false")
    llvm.initialize_native_asmprinter()
    features = ",".join(f"+{name}" for name in (*target.features, *target.tuning))
    family = llvm.Target.from_triple(llvm.get_process_triple())
    return family.create_target_machine(cpu=target.processor, features=features, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(Target()))
