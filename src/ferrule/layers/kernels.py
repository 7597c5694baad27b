"""Convolution kernels as the matrices that multiply their windows.

A file holds a kernel as that matrix, which can be quantized, or in PyTorch's three dimensions, perhaps reversed.
"""

from collections.abc import Callable

from ferrule.graph.ops import Weight
from ferrule.layers.derived import F32, Array, Derived, decoded
from ferrule.layers.weights import Weights


def as_matrix(
    weights: Weights, name: str, shape: tuple[int, int], torch_shape: tuple[int, ...], arrange: Callable[[Array], Array]
) -> Weight:
    """`arrange` takes a tensor in `torch_shape` to the matrix's order."""
    stored = weights.find(name)
    if stored.shape == shape:
        return weights.matrix(name, stored)
    if stored.shape not in (torch_shape, torch_shape[::-1]):
        raise weights.misfit(name, f"the metadata calls for {shape}")

    def compute() -> Array:
        values = decoded(stored) if stored.type.quantized else stored.raw().view(stored.type.dtype)
        return arrange(values if stored.shape == torch_shape else values.T)

    return weights.matrix(
        name, Derived(stored.name, shape, compute, F32 if stored.type.quantized else stored.type, stored)
    )


def kernel_matrix(weights: Weights, layer: str, out: int, given: int, taps: int = 1) -> Weight:
    """[out, tap, given]."""
    return as_matrix(weights, f"{layer}.weight", (out, taps * given), (out, given, taps), lambda k: k.swapaxes(1, 2))


def transposed_kernel_matrix(weights: Weights, layer: str, out: int, given: int, stride: int) -> Weight:
    """[phase, out, tap, given]: from the step before and this one, a stride of new steps."""

    def arrange(kernel: Array) -> Array:
        return kernel.reshape(given, out, 2, stride)[:, :, ::-1].transpose(3, 1, 2, 0)

    return as_matrix(weights, f"{layer}.weight", (stride * out, 2 * given), (given, out, 2 * stride), arrange)
