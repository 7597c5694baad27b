"""An ONNX graph under construction. Weights are read only if it has to be compiled."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.qnn.target import Target
from ferrule.backends.qnn.tensor_types import Array, checksum, narrowed, onnx_type

HALF_LIMIT = 65504.0
PEAKS = "peaks"  # the output that has the greatest magnitude of each watched value
_OPSET = 23  # the first with a fused RMSNormalization. One made of primitives overflows F16.


class _Node(NamedTuple):
    name: str
    op: str
    inputs: tuple[str, ...]
    attributes: dict[str, Any]


class Watch(NamedTuple):
    what: str
    limit: float


class OnnxGraph:
    """A value is its name."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.label = ""  # what the next nodes are part of, for messages
        self.labels: dict[str, str] = {}
        self.watches: list[Watch] = []
        self._peaks: list[str] = []
        self._nodes: list[_Node] = []
        self._inputs: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._outputs: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._constants: dict[str, tuple[str, Callable[[], Array]]] = {}  # by what tells them apart

    def input(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
        self._inputs[name := f"in{len(self._inputs)}"] = onnx_type(dtype), shape
        return name

    def output(self, x: str, shape: tuple[int, ...], name: str | None = None) -> str:
        name = name or f"out{len(self._outputs)}"
        self._nodes.append(_Node(name, "Identity", (x,), {}))
        self._outputs[name] = onnx_type(self.target.real), shape
        return name

    def weight(self, identity: str, make: Callable[[], Array]) -> str:
        return self._constants.setdefault(identity, (f"constant{len(self._constants)}", make))[0]

    def reals(self, values: Array | float) -> str:
        return self._constant(narrowed(np.asarray(values), self.target.real, f"a constant in {self.label}"))

    def integers(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def _constant(self, values: Array) -> str:
        return self.weight(f"{values.dtype} {values.shape} {checksum(values)}", lambda: values)

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(_Node(name := f"node{len(self._nodes)}", op, inputs, attributes))
        self.labels[name] = f"{op} in {self.label}"
        return name

    def reshape(self, x: str, *shape: int) -> str:
        return self.add("Reshape", x, self.integers(*shape))

    def part(self, x: str, start: int, width: int) -> str:
        return self.add("Slice", x, *map(self.integers, (start, start + width, -1)))

    def watched(self, x: str, what: str = "a result", limit: float = HALF_LIMIT) -> str:
        """The HTP has no infinity. What overflows is cut off, and the next op makes a likely number of it."""
        if self.target.half:
            self._peaks.append(self.reshape(self.add("ReduceMax", self.add("Abs", x)), 1))
            self.watches.append(Watch(f"{what} of {self.label}", limit))
        return x

    def finish(self) -> None:
        if self._peaks:
            self.output(self.add("Concat", *self._peaks, axis=0), (len(self._peaks),), PEAKS)

    def digest(self) -> str:
        """Of all that it computes. It is the same on any machine."""
        described = (self._nodes, self._inputs, self._outputs, list(self._constants), _OPSET)
        return hashlib.sha256(repr(described).encode()).hexdigest()[:48]

    def serialized(self) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        inputs, outputs = (
            [
                helper.make_tensor_value_info(name, getattr(TensorProto, kind.upper()), shape)
                for name, (kind, shape) in ends.items()
            ]
            for ends in (self._inputs, self._outputs)
        )
        nodes = [helper.make_node(n.op, n.inputs, [n.name], n.name, **n.attributes) for n in self._nodes]
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "ferrule", inputs, outputs)
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        for name, make in self._constants.values():
            model.graph.initializer.append(numpy_helper.from_array(make(), name))
        return model.SerializeToString()
