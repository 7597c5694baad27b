"""What a codec's model file provides, and what it builds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from ferrule.graph.nodes import Graph
from ferrule.graph.ops import Weight
from ferrule.layers.chain import SIGNAL, Chunks, Link, OnHost
from ferrule.layers.codebooks import Codebook, Quantizer
from ferrule.layers.settings import Settings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config
from ferrule.models.codec_import import Renames

WHOLE_CLIP_SECONDS = 300  # the most that a decoder takes if it sees all of a clip at once


@dataclass(frozen=True)
class CodecModel:
    sample_rate: int
    hop: int  # samples a frame
    latent_width: int
    encoder: list[Link]  # audio -> latents; empty in a codec that only decodes
    quantizers: list[Quantizer]  # each takes the whole latents, and their results add up
    decoder: list[Link]  # latents -> audio
    channels: int = 1
    padded_to: int = 1  # audio is filled up with silence to a multiple of so many samples

    @property
    def _codebooks(self) -> list[Codebook]:
        return [book for quantizer in self.quantizers for book in quantizer.codebooks]

    @property
    def codebook_count(self) -> int:
        return len(self._codebooks)

    @property
    def codebook_size(self) -> int:
        return self._codebooks[0].entries.shape[0] if self.quantizers else 0

    @property
    def coarsest_stride(self) -> int:
        return math.lcm(*(book.stride for book in self._codebooks))

    @property
    def has_two_spaces(self) -> bool:
        """Whether the decoder takes other latents than the encoder gives, as the quantizers' projections decide."""
        return any(quantizer.space and quantizer.space.enter for quantizer in self.quantizers)

    @property
    def chunks(self) -> Chunks | None:
        return self.decoder[0] if isinstance(self.decoder[0], Chunks) else None

    @property
    def sees_whole_clip(self) -> bool:
        return isinstance(last := self.decoder[-1], OnHost) and last.whole

    @property
    def decoded_hop(self) -> Fraction:
        """Samples a frame, as the decoder's graphs have it."""
        graphs = [
            link if isinstance(link, Graph) else link.graph for link in self.decoder if not isinstance(link, OnHost)
        ]
        sizes = [(graph.result.size, next(x.size for op, x in graph.inputs if op.name == SIGNAL)) for graph in graphs]
        return math.prod(Fraction(*pair) for pair in sizes) * Fraction(
            self.latent_width - bool(self.chunks), self.channels
        )

    def frames(self, samples: int) -> list[int]:
        """Of each chunk of a clip. Most codecs make the clip one chunk."""
        return self.chunks.frames(samples) if self.chunks else [-(-(samples + -samples % self.padded_to) // self.hop)]


@dataclass(frozen=True)
class CodecFamily:
    architecture: str  # `general.architecture` in GGUF
    model_types: tuple[str, ...]  # `model_type` in config.json
    import_metadata: Callable[[Config], dict[str, Any]]  # under codec.cpp's keys, where it has any
    renames: Renames  # from a checkpoint's names, and from codec.cpp's
    forward: Callable[[Settings, Weights], CodecModel]
    precise: tuple[str, ...] = ()  # globs of the matrices that are never quantized
    mend: Callable[[Mapping[str, Weight]], dict[str, Weight]] = field(default=dict)  # before the renames
    recognizes: Callable[[Config], bool] = lambda _: False  # for a config.json that has no `model_type`
