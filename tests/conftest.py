import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("ferrule", derandomize=True, deadline=None, database=None)
settings.load_profile("ferrule")
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def ferrule_home(tmp_path_factory):
    """Tests leave the user's own models alone. FERRULE_TEST_HOME keeps theirs from one run to the next."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_HOME", os.environ.get("FERRULE_TEST_HOME") or str(shared / "home"))
        patch.setenv("OLLAMA_MODELS", str(shared / "no ollama"))
        yield


@pytest.fixture(scope="session")
def small_model(tmp_path_factory, ferrule_home):
    """The path of a seeded two-layer Llama in Q4_K_M, whose tokens are bytes."""
    from support.models import seeded_llama

    from ferrule.store.resolve import resolve

    folder = tmp_path_factory.mktemp("small")
    seeded_llama(folder, hidden_size=256, intermediate_size=288, num_attention_heads=8, tie_word_embeddings=False)
    return resolve(f"{folder}:Q4_K_M")
