"""Tensor types and file types: how weights are stored, decoded and encoded."""
