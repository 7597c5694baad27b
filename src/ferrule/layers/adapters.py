"""What adapters add to a model. They become part of its graph, so each runs wherever its layer does."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.graph.ops import Weight

EMBEDDING = "token_embd"


@dataclass(frozen=True)
class LowRank:
    """A matrix [out, in] gains `scale` * up @ down. For the embedding, `down` is a table [in, rank] to look up."""

    path: Path
    down: Weight
    up: Weight
    scale: float


@dataclass(frozen=True)
class Adapters:
    low_ranks: dict[str, list[LowRank]] = field(default_factory=lambda: defaultdict(list))  # by the layer's name
    directions: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # by the layer whose output they move
    _used: set[str] = field(default_factory=set)

    @property
    def files(self) -> list[Path]:
        """Those that the low-rank factors come from."""
        paths = dict.fromkeys(change.path for changes in self.low_ranks.values() for change in changes)
        return [file for path in paths for file in (sorted(path.glob("adapter_*")) if path.is_dir() else [path])]

    def changes_to(self, name: str, shape: tuple[int, ...]) -> list[LowRank]:
        self._used.add(name)
        *experts, out, given = shape
        for change in self.low_ranks.get(name, []):
            rank = change.up.shape[-1]
            down = (given, rank) if name == EMBEDDING else (*experts, rank, given)
            if (change.down.shape, change.up.shape) != (down, (*experts, out, rank)) or not rank:
                raise Error(
                    f"{change.path} is an adapter for another model: its factors for {name} have the shapes "
                    f"{change.up.shape} and {change.down.shape}, and this model's matrix has {shape}."
                )
        return self.low_ranks.get(name, [])

    def ignore(self, starts: tuple[str, ...]) -> None:
        self._used.update(name for name in self.low_ranks if name.startswith(starts))

    def check_all_used(self) -> None:
        for name, changes in self.low_ranks.items():
            if name not in self._used:
                raise Error(f"{changes[0].path} is an adapter for another model: this one multiplies by no {name}.")
