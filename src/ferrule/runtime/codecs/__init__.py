"""Signals that flow through a codec, in pieces of any size and many at once."""
