"""How fast the threads can read memory, which bounds generation, and multiply, which bounds prompts."""

import re
import statistics
import time

import numpy as np

from ferrule import jit
from ferrule.base.memory import allocate
from ferrule.jit import Ints, Value

_SIZE, _ITEM, _STREAMS = 1 << 30, 1 << 22, 4
_TURNS, _CHAINS = 1 << 18, 12


@jit.kernel
def _read(item: Value, data: Ints) -> None:
    lanes, start, stream = jit.target().lanes, data + item * (_ITEM // 4), _ITEM // 4 // _STREAMS
    total = jit.Variable(jit.i32(0, lanes))
    with jit.loop(stream, step=lanes) as index:
        for number in range(_STREAMS):
            total.value += (start + index + number * stream).load(lanes)
    start.store(total.value)


@jit.kernel
def _multiply(item: Value, data: Ints) -> None:
    target = jit.target()
    factor, *sums = (jit.Variable((data + start).load(target.lanes)) for start in range(1 + _CHAINS))
    with jit.loop(_TURNS):
        for total in sums:
            total.value = target.add_byte_products(total.value, factor.value, factor.value, unsigned=True)
    for total in sums:
        data.store(total.value)
        jit.keep_order()


def _seconds(kernel, data, items, threads):
    address, times = kernel.address(jit.default_target()), []
    for _ in range(7):
        start = time.perf_counter()
        jit.shared_pool(threads).launch(address, [data.ctypes.data], items)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def bytes_a_second(threads):
    (data := allocate(_SIZE, huge_pages=True))[::4096] = 1
    return _SIZE / _seconds(_read, data, _SIZE // _ITEM, threads)


def warm_memory():
    """Use some memory and free it. A virtual machine gets what has lain unused from its host, ten times as slowly.

    llama.cpp touches its whole cache before its timing starts, and Ferrule touches each page when it is needed.
    """
    allocate(2 * _SIZE, huge_pages=True)[::4096] = 1


def byte_products_a_second(threads):
    """For a target with a byte dot product."""
    items, data = 16 * threads, np.random.default_rng().integers(1 << 31, size=64, dtype=np.int32)
    return items * _TURNS * _CHAINS * 4 * jit.default_target().lanes / _seconds(_multiply, data, items, threads)


def _multiplied(file):
    """Each tensor with the share of it that a token uses. A table that is only looked up is left out."""
    prefix = file.metadata["general.architecture"]
    chosen = file.metadata.get(f"{prefix}.expert_used_count", 1) / file.metadata.get(f"{prefix}.expert_count", 1)
    looked_up = {"per_layer_token_embd.weight", *(["token_embd.weight"] if "output.weight" in file.tensors else [])}
    return [(each, chosen if "_exps" in name else 1) for name, each in file.tensors.items() if name not in looked_up]


def bytes_a_token(file):
    return sum(tensor.nbytes * share for tensor, share in _multiplied(file))


def products_a_prompt_token(file):
    """Of the last layer, only the keys and values are needed."""
    last = file.metadata[f"{file.metadata['general.architecture']}.block_count"] - 1
    needed = rf"blk\.(?!{last}\.)|blk\.{last}\.attn_[kv]\."
    return sum(tensor.size * share for tensor, share in _multiplied(file) if re.match(needed, tensor.name))
