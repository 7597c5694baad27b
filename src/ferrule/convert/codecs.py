"""A codec as the source of a conversion. The model is built, and its tensors are taken in the form that it uses."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ferrule import gguf
from ferrule.layers.derived import decoded
from ferrule.layers.weights import ModelFile
from ferrule.models.codec import CodecFamily
from ferrule.models.lazy import LazyTensor
from ferrule.models.registry import CODEC_LAYOUT, CODEC_LAYOUT_VERSION, codec_model, family_for_file


class CodecTensors(NamedTuple):
    metadata: dict[str, Any]  # to add
    tensors: dict[str, LazyTensor]
    stored: dict[str, gguf.Tensor]
    matrices: dict[str, bool]  # whether each may be quantized


def codec_tensors(file: ModelFile) -> CodecTensors:
    _, weights = codec_model(file)
    precise = family_for_file(file, CodecFamily).precise

    bound = {**weights.file.tensors, **weights.matrices}

    @lru_cache(1)  # a codec's tensors are small enough to read whole
    def values(name: str) -> NDArray[Any]:
        numbers = decoded(bound[name])
        bound[name].release()
        return numbers

    def reader(name: str) -> Callable[[int, int], NDArray[Any]]:
        return lambda start, stop: values(name)[start:stop]

    return CodecTensors(
        {CODEC_LAYOUT: CODEC_LAYOUT_VERSION},
        {name: LazyTensor(weight.shape, reader(name)) for name, weight in bound.items()},
        {name: tensor for name, tensor in weights.file.tensors.items() if isinstance(tensor, gguf.Tensor)},
        {name: not any(fnmatchcase(name, glob) for glob in precise) for name in weights.matrices},
    )
