"""The decoder of NeuCodec, which is XCodec2's with more samples for each frame."""

from typing import Any

from ferrule.models.checkpoint import Config, setting
from ferrule.models.codec import CodecFamily
from ferrule.models.codecs import xcodec2


def import_metadata(config: Config) -> dict[str, Any]:
    return xcodec2.metadata(
        config, "neucodec", *(setting(config, f"{end}_sampling_rate", int) for end in ("input", "output"))
    )


FAMILY = CodecFamily("neucodec", ("neucodec",), import_metadata, xcodec2.RENAMES, xcodec2.forward)
