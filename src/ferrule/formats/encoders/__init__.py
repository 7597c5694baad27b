"""One encoder for all block formats, driven by their descriptions.

Each vector lane holds a block of its own, so the searches read as if they worked on single numbers.
"""
