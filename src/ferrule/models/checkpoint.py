"""What a family needs in order to say how its Hugging Face checkpoint becomes a GGUF file."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error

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


def setting(config: Config, key: str, kind: type[int | float], default: float | None = None) -> Any:
    """A positive number from config.json."""
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < 2**32:
        raise Error(f"config.json must give {key} as a positive {kind.__name__}, not {value!r}.")
    return kind(value)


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
