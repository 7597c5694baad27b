import pytest

from ferrule.backends.cpu.backend import CpuBackend
from ferrule.jit.targets import TARGETS, available_targets


@pytest.fixture(params=TARGETS.values(), ids=str)
def backend(request):
    if request.param not in available_targets():
        pytest.skip(f"this processor lacks {request.param}")
    return CpuBackend(threads=2, target=request.param)
