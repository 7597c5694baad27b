"""What a chat's reply may hold, which its reader and its grammar have to agree on."""

from dataclasses import dataclass, field
from typing import Literal

from ferrule.text.dialects import EXPLAINED, Dialect, Reasoning
from ferrule.text.tools import Toolbox

# Where the prompt has left off: before the reply; at the start, within or after its reasoning; or within its answer.
Place = Literal["start", "reasoning", "within reasoning", "reasoned", "answer"]


@dataclass(frozen=True)
class Form:
    reasoning: Reasoning | None = None
    place: Place = "start"
    thinks: bool = False  # whether a grammar has to leave room for reasoning
    dialect: Dialect = EXPLAINED
    toolbox: Toolbox = field(default_factory=Toolbox)
    structured: bool = False  # the answer keeps to a schema, a regular expression or a grammar

    @property
    def thinking(self) -> bool:
        return self.place in ("reasoning", "within reasoning")

    @property
    def enforced(self) -> bool:
        """Whether a grammar guides the reply."""
        strict = any(tool.strict for tool in self.toolbox.tools.values())
        return self.structured or strict or bool(self.toolbox.required)
