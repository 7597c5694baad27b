"""The options that say how a language model is loaded, written once for all the commands that load one."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ferrule.base.errors import Error
from ferrule.cli.arguments import CacheType, Context, Device, Threads, repeated

if TYPE_CHECKING:
    from ferrule.api.llm import LLM
    from ferrule.convert.adapters import Adapter


@dataclass(frozen=True)
class Loading:
    device: Device = "auto"
    threads: Threads = None
    context: Context = None
    cache_type: CacheType = None
    lora: Annotated[list[str] | None, repeated("PATH[=SCALE]", "A LoRA, as GGUF or PEFT.")] = None
    control_vector: Annotated[list[str] | None, repeated("PATH[=SCALE]", "A control vector.")] = None
    control_layers: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="The layers that control vectors apply to.")
    ] = None

    def adapters(self) -> "list[Adapter]":
        from ferrule.convert.adapters import ControlVector, LoRA

        layers = self._layers()
        vectors = (ControlVector(*_scaled(each), layers) for each in self.control_vector or ())
        return [*(LoRA(*_scaled(each)) for each in self.lora or ()), *vectors]

    def open(self, model: str, draft: str | None = None) -> "LLM":
        from ferrule.api.llm import LLM

        place = self.device, self.threads, self.context
        return LLM(model, *place, adapters=self.adapters(), draft=draft, cache_type=self.cache_type)

    def _layers(self) -> range | None:
        if self.control_layers is None:
            return None
        ends = re.fullmatch(r"(?a) *(\d{1,9})(?: *- *(\d{1,9}))? *", self.control_layers)
        if not self.control_vector or not ends:
            raise Error("--control-layers takes a range such as 10-20, and needs --control-vector.")
        return range(int(ends[1]), int(ends[2] or ends[1]) + 1)


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """The fields of `Loading` become options, and reach the command together as its keyword `loading`."""
    own, shared = (inspect.signature(each).parameters for each in (command, Loading))

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        loading = Loading(**{name: given.pop(name) for name in shared})
        command(**given, loading=loading)

    parameters = [each for name, each in (own | shared).items() if name != "loading"]
    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return gathering


def _scaled(text: str) -> tuple[str, float]:
    path, equals, scale = text.rpartition("=")
    if not equals or Path(text).exists():
        return text, 1.0
    try:
        return path, float(scale)
    except ValueError:
        raise Error(f"There is no adapter at {text}, and {scale!r} is not a scale, as in style.gguf=0.5.") from None
