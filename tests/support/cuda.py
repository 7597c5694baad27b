"""The CUDA back end in tests: on a card if there is one, and otherwise in the interpreter, with guards."""

import os
import re
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import pytest

from ferrule.graph import ops
from ferrule.runtime.devices import devices_of

FULL = bool(os.environ.get("FERRULE_TEST_CUDA_FULL"))
# Of the shared op tests. Others of the same kind always run.
_SLOW = r"test_attention\[cuda-\((9|7|50),|directions\[cuda-(1|300|None)-|rows_only\[cuda-(None|300)|cuda-MXFP4-700"


@cache
def device_name():
    usable = [each.name for each in devices_of("cuda") if not each.unavailable]
    if not usable:
        pytest.skip("triton is not installed")
    if usable[0] == "cuda:interpreter":
        from support.cuda_guards import guard_interpreter

        guard_interpreter()
    return usable[0]


def open_cuda():
    return next(each for each in devices_of("cuda") if each.name == device_name()).open(None)


def skip_if_slow(test):
    if not FULL and device_name() == "cuda:interpreter" and re.search(_SLOW, test):
        pytest.skip("it is slow in the interpreter, and FERRULE_TEST_CUDA_FULL is not set")


def tolerance(graph):
    used = [node.op for node in graph.nodes]
    if any(isinstance(op, ops.Attention) and op.cache.type.name != "F32" for op in used):
        return 2e-3  # queries and shares are rounded to F16
    # The interpreter multiplies floats exactly, and tensor cores nearly.
    on_tensor_cores = any(isinstance(op, ops.Product | ops.Attention) for op in used)
    return 2e-5 if on_tensor_cores and device_name() != "cuda:interpreter" else 0


def kernels_of(graph, chip, *sizes):
    """Those that a card would be given for these `Sizes`, each with its launches. Nothing runs."""
    import torch

    from ferrule.backends.cuda.backend import CudaBackend
    from ferrule.backends.cuda.lowering.nodes import Lowering
    from ferrule.backends.cuda.program import Plan

    machine = SimpleNamespace(name="", chip=chip, allocate=lambda size: torch.empty(size, dtype=torch.uint8))
    program, kernels = CudaBackend(machine, shares_memory=True).compile(graph), defaultdict(list)
    for each in sizes:
        lowered = Lowering(program.graph, program.resident, each)
        for launch in Plan(lowered, lowered.results).launches(0):
            kernels[launch.kernel].append(launch)
    return kernels
