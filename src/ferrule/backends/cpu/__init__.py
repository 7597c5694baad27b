"""Kernels for the processor at hand, written in the `jit` language."""
