"""Makes Triton's interpreter fail where a card would: outside its memory, or where items depend on their order."""

import weakref

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder

from ferrule.backends.cuda.interpreter import Interpreter


def guard_interpreter():
    sizes, allocate = {}, Interpreter.allocate
    load, store, set_item = builder.create_masked_load, builder.create_masked_store, builder.set_grid_idx
    stored, recent = {}, [(0, 0)]

    def tracked(self, size):
        memory = allocate(self, size)
        sizes[memory.data_ptr()] = size
        weakref.finalize(memory, sizes.pop, memory.data_ptr(), None)
        return memory

    def inside(pointers, mask):
        addresses, size = (
            pointers.data[mask.data.astype(bool)],
            max(pointers.get_element_ty().primitive_bitwidth // 8, 1),
        )
        rest = addresses
        assert not (addresses % size).any(), "a misaligned address"
        while len(rest):
            low, (start, length) = int(rest.min()), recent[0]
            if not (start <= low < start + length and start in sizes):
                found = [each for each in list(sizes.items()) if each[0] <= low < sum(each)]
                assert found, "an address outside the card's memory"
                recent[0] = start, length = found[0]
            rest = rest[rest >= start + length]
        return addresses

    def checked_load(pointers, mask, *others, **options):
        inside(pointers, mask)
        return load(pointers, mask, *others, **options)

    def checked_store(pointers, value, mask, *others, **options):
        addresses = inside(pointers, mask)
        stored.setdefault(builder.grid_idx[0], []).append(addresses)
        return store(pointers, value, mask, *others, **options)

    def backwards(x, y, z):
        """In the opposite order to the natural one. A launch begins by checking the last."""
        if x == 0:
            every = np.concatenate(
                [np.zeros(0, np.uint64), *(np.unique(np.concatenate(each)) for each in stored.values())]
            )
            stored.clear()
            assert len(np.unique(every)) == len(every), "two items wrote to one address"
        set_item(builder.grid_dim[0] - 1 - x, y, z)

    Interpreter.allocate = tracked
    builder.create_masked_load, builder.create_masked_store, builder.set_grid_idx = (
        checked_load,
        checked_store,
        backwards,
    )
