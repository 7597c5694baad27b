"""Small graphs for testing back ends."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.backends import allowed
from support.blocks import random_rows

from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.formats.tensor_types import TensorType, tensor_type
from ferrule.graph.batch import Batch, Run
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import PAGE_TOKENS


@dataclass(eq=False)
class StoredWeight:
    type: TensorType
    shape: tuple
    stored: np.ndarray
    name: str = "weight"

    def raw(self):
        return self.stored

    def release(self):
        pass


def matrix(kind, rows, columns, seed=0):
    kind = tensor_type(kind)
    return StoredWeight(kind, (rows, columns), random_rows(kind, rows, columns, seed))


def vector(width, seed=0):
    return StoredWeight(tensor_type("F32"), (width,), normal(width, seed=seed).view(np.uint8))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def one_run(rows, position=0, outputs=None):
    pages = range(-(-(position + rows) // PAGE_TOKENS))
    return Batch([Run(position, rows, pages, rows if outputs is None else outputs)])


def assert_close(actual, expected, tolerance=2e-6):
    """Each row's error, against the size of that row."""
    assert actual.shape == expected.shape and actual.dtype == np.float32
    actual, expected = (each.reshape(len(each), -1).astype(np.float64) for each in (actual, expected))
    assert (np.linalg.norm(actual - expected, axis=1) <= tolerance * np.linalg.norm(expected, axis=1)).all()


def compiled(backend, graph):
    """Skips what a device refuses. The CPU has to run everything."""
    if backend.name != "cpu" and (reason := next(filter(None, map(backend.refusal, graph.nodes)), None)):
        pytest.skip(reason)
    return backend.compile(graph)


def check_against_reference(backend, result, batch, tolerance=2e-6, **inputs):
    graph = Graph(result)
    actual, expected = (compiled(each, graph).run(batch, inputs) for each in (backend, ReferenceBackend()))
    assert_close(actual, expected, allowed(backend, graph, tolerance))
