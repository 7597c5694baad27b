"""Kernels, in the language of `language.py`. Each takes the number of its item first, and then its `End`."""
