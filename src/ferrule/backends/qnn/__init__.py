"""Qualcomm's QNN: graphs lowered to ONNX in fixed shapes, and run by its ONNX Runtime provider."""

from ferrule.backends.protocol import Device


def devices(automatic: bool) -> list[Device]:
    """`auto` chooses none: the emulator is slow, and no other has been tested."""
    if automatic:
        return []
    from ferrule.backends.qnn.listing import listed

    return listed()
