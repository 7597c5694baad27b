import pytest

from ferrule.backends.cpu.backend import CpuBackend
from ferrule.jit.targets import TARGETS, available_targets


# One that only adds BF16 products to another is left to the test of those.
@pytest.fixture(params=[target for name, target in TARGETS.items() if name != "avx512-bf16"], ids=str)
def backend(request):
    if request.param not in available_targets():
        pytest.skip(f"this processor lacks {request.param}")
    return CpuBackend(threads=2, target=request.param)
