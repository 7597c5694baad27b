"""A model as ops over tensors, independent of what runs it."""
