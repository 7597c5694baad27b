"""How fast the threads can read memory, which bounds generation."""

import statistics
import time

from ferrule import jit
from ferrule.base.memory import allocate
from ferrule.jit import Ints, Value

_SIZE, _ITEM, _STREAMS = 1 << 30, 1 << 22, 4


@jit.kernel
def _read(item: Value, data: Ints) -> None:
    lanes, start, stream = jit.target().lanes, data + item * (_ITEM // 4), _ITEM // 4 // _STREAMS
    total = jit.Variable(jit.i32(0, lanes))
    with jit.loop(stream, step=lanes) as index:
        for number in range(_STREAMS):
            total.value += (start + index + number * stream).load(lanes)
    start.store(total.value)


def bytes_a_second(threads):
    (data := allocate(_SIZE, huge_pages=True))[:] = 1
    kernel, times = _read.address(jit.default_target()), []
    for _ in range(21):
        start = time.perf_counter()
        jit.shared_pool(threads).launch(kernel, [data.ctypes.data], _SIZE // _ITEM)
        times.append(time.perf_counter() - start)
    return _SIZE / statistics.median(times)


def bytes_a_token(file):
    """Of weights. A table that is only looked up counts for nothing, and experts for the share that is chosen."""
    prefix = file.metadata["general.architecture"]
    chosen = file.metadata.get(f"{prefix}.expert_used_count", 1) / file.metadata.get(f"{prefix}.expert_count", 1)
    looked_up = {"per_layer_token_embd.weight", *(["token_embd.weight"] if "output.weight" in file.tensors else [])}
    return sum(
        t.nbytes * (chosen if "_exps" in name else 1) for name, t in file.tensors.items() if name not in looked_up
    )
