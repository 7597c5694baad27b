import pytest
from support import cuda
from support.backends import DEVICES

from ferrule.backends.cpu.backend import CpuBackend
from ferrule.jit.targets import TARGETS, available_targets

# One that only adds BF16 products to another is left to the test of those.
CPU_TARGETS = [name for name in TARGETS if name != "avx512-bf16"]


def on_target(name):
    if TARGETS[name] not in available_targets():
        pytest.skip(f"this processor lacks {name}")
    return CpuBackend(threads=2, target=TARGETS[name])


@pytest.fixture(params=CPU_TARGETS)
def cpu(request):
    """For what only the CPU promises, such as the same bits in any batch."""
    return on_target(request.param)


@pytest.fixture(params=[*CPU_TARGETS, *DEVICES])
def backend(request):
    if request.param == "cuda":
        cuda.skip_if_slow(request.node.name)
    return DEVICES[request.param].open() if request.param in DEVICES else on_target(request.param)
