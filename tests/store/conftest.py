import os

import pytest
from huggingface_hub import constants, hf_api
from support.mock_hub import MockHub
from support.ollama import Ollama
from support.samples import checkpoint_folder, llama_shapes, sample_file

import ferrule.gguf


@pytest.fixture(autouse=True)
def ollama_store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub(tmp_path / "served")
    checkpoint_folder(hub.root / "owner/tiny", shards=2)
    (hub.root / "owner/tiny/pytorch_model.bin").touch()
    (files := hub.root / "owner/tiny-GGUF").mkdir()
    (files / "Q8_0").mkdir()
    llama_shapes(files / "tiny-f16.gguf")
    with ferrule.gguf.open(sample_file(files / "tiny-Q4_K_M.gguf")) as file:
        ferrule.gguf.write_shards(files / "Q8_0/tiny-Q8_0", file.typed_metadata, file.tensors, max_tensors=2)

    settings = {"FERRULE_HOME": tmp_path / "home", "HF_HOME": tmp_path / "shared", "HF_ENDPOINT": hub.address}
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    for name, value in (settings | {"NO_PROXY": "127.0.0.1", "HF_XET_CACHE": tmp_path / "xet"}).items():
        monkeypatch.setenv(name, str(value))
    # The library reads its settings when it is imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.address)
    yield hub
    hub.stop()


@pytest.fixture(scope="session")
def running_ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.fixture
def ollama(running_ollama, ollama_store, monkeypatch):
    """The real program, whose store Ferrule then reads."""
    monkeypatch.setenv("OLLAMA_MODELS", str(running_ollama.store))
    return running_ollama
