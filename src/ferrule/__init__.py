"""Ferrule converts and runs GGUF models."""

from ferrule.base.errors import Error

__all__ = ["Error"]
