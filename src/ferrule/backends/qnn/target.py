"""One of QNN's libraries, and what it computes in."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ferrule.backends.qnn.chips import Chip

Kind = Literal["htp", "gpu", "cpu"]


@dataclass(frozen=True)
class Target:
    kind: Kind
    chip: Chip | None = None  # if None, QNN asks the device
    library: str | None = None  # if None, the wheel's own

    @property
    def name(self) -> str:
        return f"qnn:{self.kind}"

    @property
    def half(self) -> bool:
        """The HTP computes F32 as F16, so its graphs say F16 outright."""
        return self.kind == "htp"

    @property
    def real(self) -> np.dtype[np.floating]:
        """Of every float in a graph. So no graph converts a type, which QNN's GPU could not."""
        return np.dtype(np.float16 if self.half else np.float32)

    @property
    def block_types(self) -> tuple[str, ...]:
        """Those that stay quantized."""
        return {"htp": ("Q4_0", "Q8_0"), "gpu": ("Q4_0",), "cpu": ()}[self.kind]
