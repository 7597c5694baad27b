"""What a family needs in order to say how its Hugging Face checkpoint becomes a GGUF file."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType

Config = Mapping[str, Any]  # config.json


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read a slice at a time, so that converting takes little memory."""

    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]  # start and stop on the first axis -> those entries, in any float type

    @staticmethod
    def of(array: NDArray[Any]) -> LazyTensor:
        return LazyTensor(array.shape, lambda start, stop: array[start:stop])

    def take(self, order: NDArray[np.int64]) -> LazyTensor:
        """The entries of the first axis in another order. Neighbours should stay near each other."""

        def read(start: int, stop: int) -> NDArray[Any]:
            wanted = order[start:stop]
            return self.read(int(wanted.min()), int(wanted.max()) + 1)[wanted - wanted.min()]

        return LazyTensor((len(order), *self.shape[1:]), read)


@dataclass(frozen=True, eq=False)
class Planned:
    """A checkpoint's tensor as a weight in F32, so that a model can be built on it before anything is converted."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]
    type: TensorType = TENSOR_TYPES["F32"]

    def raw(self) -> NDArray[np.uint8]:
        return self.read(0, self.shape[0]).astype(np.float32).view(np.uint8)

    def release(self) -> None:
        """Nothing is held."""


def require(config: Config, key: str, *supported: object) -> None:
    """Refuse a setting that would change the results and that the GGUF file cannot express."""
    if config.get(key) not in (None, *supported):
        raise Error(f"The checkpoint sets {key} to {config[key]!r}, and Ferrule supports only {supported[0]!r} there.")


def setting(config: Config, key: str, kind: type[int | float], default: float | None = None) -> Any:
    """A positive number from config.json."""
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < 2**32:
        raise Error(f"config.json must give {key} as a positive {kind.__name__}, not {value!r}.")
    return kind(value)


def setting_list(config: Config, key: str, default: list[int] | None = None) -> list[int]:
    """A list of positive integers from config.json."""
    values = config.get(key) or default
    if not isinstance(values, list):
        raise Error(f"config.json must give {key} as a list of positive integers, not {values!r}.")
    return [setting({key: value}, key, int) for value in values]


def renamed(tensors: Mapping[str, LazyTensor], names: Mapping[str, str | None]) -> dict[str, LazyTensor]:
    """Give each tensor its GGUF name, or drop it where that is None.

    In `names`, {} stands for a layer's number, and the ending .weight or .bias is left out.
    """
    result = {}
    for name, tensor in tensors.items():
        stem, ending = re.match(r"(?s)(.*?)(\.weight|\.bias|)$", name).groups()  # type: ignore[union-attr]
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "{}", stem)
        if pattern not in names:
            raise Error(f"The checkpoint has a tensor {name!r} that its architecture does not explain.")
        if target := names[pattern]:
            result[target.format(*re.findall(r"(?<=\.)\d+(?=\.)", stem)) + ending] = tensor
    return result
