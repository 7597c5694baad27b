import pytest
from support.models import seeded_llama

from ferrule.store.resolve import resolve


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, ferrule_home):
    """A seeded Llama in Q8_0, small enough for the emulator."""
    folder = tmp_path_factory.mktemp("tiny")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    seeded_llama(folder, **sizes, max_position_embeddings=20000)
    return resolve(f"{folder}:Q8_0")


@pytest.fixture
def compilations(monkeypatch):
    """Grows with each graph that is turned into ONNX, which every compilation begins with."""
    from ferrule.backends.qnn.onnx_graph import OnnxGraph

    seen, serialized = [], OnnxGraph.serialized
    monkeypatch.setattr(OnnxGraph, "serialized", lambda graph: seen.append(graph) or serialized(graph))
    return seen


@pytest.fixture(autouse=True)
def no_chip_is_named(monkeypatch):
    monkeypatch.delenv("FERRULE_QNN_SOC", raising=False)
