"""Triton kernels for NVIDIA's cards, from Ampere on."""

from functools import partial
from importlib.util import find_spec

from ferrule.backends.protocol import Backend, Device


def devices(automatic: bool) -> list[Device]:
    if automatic:  # until this back end has run on a card
        return []
    cards = Device("cuda", "NVIDIA's cards", 0, partial(_open, 0))
    if not (find_spec("torch") and find_spec("triton")):
        return [
            cards._replace(unavailable='It needs torch and triton, on Linux. In a clone, run: pip install ".[cuda]"')
        ]
    import torch

    slow = Device("cuda:interpreter", "Triton's interpreter, for tests", 0, partial(_open, None), usual=False)
    if not torch.version.cuda:
        reason = f"This torch ({torch.__version__}) was built without CUDA. Install a build that has it."
        return [cards._replace(unavailable=reason), slow]
    if not torch.cuda.is_available():
        reason = f"No card was found, or its driver is too old for CUDA {torch.version.cuda}. See what nvidia-smi says."
        return [cards._replace(unavailable=reason), slow]
    found = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        old = None if card.major >= 8 else f"It has compute capability {card.major}.{card.minor}, and 8.0 is the least."
        found.append(Device(f"cuda:{index}", card.name, card.total_memory, partial(_open, index), old))
    return [*found, slow]


def _open(index: int | None, threads: int | None) -> Backend:
    from ferrule.backends.cuda.backend import CudaBackend
    from ferrule.backends.cuda.interpreter import Interpreter
    from ferrule.backends.cuda.machine import Card

    return CudaBackend(Interpreter() if index is None else Card(index), shares_memory=index is None)
