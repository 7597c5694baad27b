"""Quantizing with the model running beside the quantizer. docs/calibrating.md tells how the parts fit together."""
