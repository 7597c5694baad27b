"""A reply as a row of blocks, each opened, extended and closed, which is how Anthropic and Responses stream it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ferrule.runtime.replies import Piece

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """A call's arguments, as JSON."""
        return "".join(self.fragments)


class Blocks(list[Block]):
    def feed(self, piece: Piece) -> Iterator[tuple[Literal["open", "extend", "close"], Block]]:
        """After "extend", what is new is the block's last fragment. A reply has at least one block."""
        parts: list[tuple[Kind, str, str | None, str | None]] = [("reasoning", piece.reasoning, None, None)]
        parts += [("text", piece.text, None, None), *(("call", d.arguments, d.id, d.name) for d in piece.tool_calls)]
        for kind, text, call_id, name in parts:
            if name is not None or (text and not (self and self[-1].kind == kind)):
                if self:
                    yield "close", self[-1]
                self.append(Block(len(self), kind, call_id or "", name or ""))
                yield "open", self[-1]
            if text:
                self[-1].fragments.append(text)
                yield "extend", self[-1]
        if piece.finish_reason:
            if not self:
                self.append(Block(0, "text"))
                yield "open", self[-1]
            yield "close", self[-1]
