"""What a program holds on the card, as float32."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.backends.cuda.kernels.ends import GROUP
from ferrule.backends.cuda.lowering.listing import Listing, Sizes
from ferrule.backends.cuda.lowering.products import decode_rows
from ferrule.backends.cuda.program import CudaProgram, Plan
from ferrule.backends.cuda.steps import Buffer
from ferrule.graph import ops
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import PAGE_TOKENS, KeyValueCache, Weight


def read_weight(program: CudaProgram, weight: Weight) -> NDArray[np.float32]:
    """Decoded on the card, by the code that products use."""
    resident, machine = program.resident, program.resident.machine
    if len(weight.shape) == 1:
        node = next(node for node in program.graph.nodes if node.weight is weight)
        return machine.fetch([resident.memory[resident.arrays[node]].view(torch.float32)[: weight.shape[0]]])[0]
    matrix, listing, experts = resident.matrix(weight), Listing(resident, Sizes(0, 0, 0, 0)), weight.shape[:-2]
    decode_rows(listing, matrix, y := Buffer("fp32", math.prod(experts) * matrix.expert_rows * matrix.depth), None)
    memory = machine.allocate((plan := Plan(listing, [y])).size)
    (replay := machine.record(plan.launches(memory.data_ptr())))()
    (rows,) = machine.fetch([plan.part(memory, y).view(torch.float32)])
    del replay  # only now that it has ended
    return rows.reshape(*experts, -1, matrix.depth)[..., : matrix.outputs, :]


def _state(program: CudaProgram, owner: object, number: int) -> NDArray[np.uint8]:
    store, place = program.resident.places[owner]
    return program.resident.machine.fetch([program.resident.piece(store, number)[place]])[0]


def read_page(program: CudaProgram, cache: KeyValueCache, page: int) -> NDArray[np.float32]:
    """[token, head, key then value]. Tokens that were never written hold anything."""

    def entries(part: str, width: int) -> NDArray[np.float32]:
        stored, count = _state(program, (cache, part), page), cache.heads * PAGE_TOKENS
        if not cache.type.quantized:
            return stored.view(cache.type.dtype).astype(np.float32).reshape(count, width)
        scales = stored[count * width :].view(np.float32).reshape(count, -1).repeat(GROUP, axis=1)
        return stored[: count * width].view(np.int8).reshape(count, width) * scales[:, :width]

    both = np.hstack([entries("keys", cache.key_width), entries("values", cache.value_width)])
    return both.reshape(cache.heads, PAGE_TOKENS, -1).swapaxes(0, 1)


def read_slot(program: CudaProgram, node: Tensor, slot: int) -> NDArray[np.float32]:
    """Of a node of `program.graph`: a history [step, channel], an LSTM's output and cell, or [head, key, value]."""
    values = _state(program, node, slot).view(np.float32)
    if isinstance(node.op, ops.DeltaRule):
        return values.reshape(*node.shape, -1).swapaxes(1, 2)
    return values.reshape(-1, node.shape[1] if isinstance(node.op, ops.Lstm) else node.inputs[0].shape[1])
