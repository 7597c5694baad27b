"""A map's expression inside a kernel: its own, or the end of the one that computes an input."""

from dataclasses import dataclass

from ferrule import jit
from ferrule.graph.expression import Expression
from ferrule.graph.fusion import Origin
from ferrule.jit import Index, Pointer, Value, f32


@dataclass(frozen=True)
class Elementwise:
    expression: Expression
    sources: tuple[Origin, ...]

    def row_inputs(self, addresses: Pointer) -> list[Pointer]:
        read = [source for source in self.sources if source != "computed"]
        return [Pointer.at(addresses[index], f32) for index, source in enumerate(read) if source == "rows"]

    def apply(
        self, addresses: Pointer, row: Value, width: Index, column: Index, count: Index, computed: Value | None = None
    ) -> Value:
        """One vector of the result. `addresses` has those of the inputs that are read."""
        inputs, read = [], 0
        for source in self.sources:
            if source == "computed":
                inputs.append(computed)
                continue
            start, lanes = Pointer.at(addresses[read], f32), jit.target().lanes
            if source == "scalars":
                inputs.append(start[row].broadcast(lanes))
            else:
                inputs.append((start + (row * width if source == "rows" else 0) + column).load(lanes, count))
            read += 1
        return self.expression.evaluate(
            inputs, {"exp": jit.exp, "log": jit.log, "sin": jit.sin, "maximum": jit.maximum}
        )


def finish(
    then: Elementwise | None,
    operands: Pointer,
    y: Pointer,
    row: Value,
    width: Index,
    column: Index,
    count: Index,
    value: Value,
) -> None:
    """Store one vector of a kernel's result, through the map that follows it if there is one."""
    (y + row * width + column).store(then.apply(operands, row, width, column, count, value) if then else value, count)
