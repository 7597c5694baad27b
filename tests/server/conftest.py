import threading

import numpy as np
import pytest
from support.command_line import invoke
from support.dialects import family
from support.ollama_store import add_model
from support.server import running

import ferrule
from ferrule.runtime.generation import Generation
from ferrule.runtime.scheduler import Scheduler
from ferrule.runtime.whole_texts import WholeTexts
from ferrule.server import answers

CONTEXT = 2048


@pytest.fixture(scope="package")
def files(small_model, tmp_path_factory):
    """The small model as `small`, and `thinker` with Qwen3's template. Ollama's store has `pirate` and `wide`."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "small.gguf").write_bytes(small_model.read_bytes())
    invoke("convert", small_model, folder / "wide.gguf", "--type", "F16", "--requantize")
    add_model(folder / "ollama", "wide:latest", folder / "wide.gguf")
    (folder / "template").write_text(family("qwen3").source, encoding="utf-8")
    invoke("edit", small_model, folder / "thinker.gguf", "--set-file", f"tokenizer.chat_template={folder}/template")
    add_model(
        folder / "ollama", "pirate:latest", small_model, system="Arr.", params={"temperature": 0, "num_predict": 7}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(folder / "ollama"))
        yield folder


@pytest.fixture(scope="package")
def server(files):
    with running(files / "small.gguf", files / "thinker.gguf", context=CONTEXT) as started:
        yield started


@pytest.fixture(scope="package")
def llm(files):
    with ferrule.LLM(files / "small.gguf", threads=1, context=CONTEXT) as loaded:
        yield loaded


@pytest.fixture
def script(llm, monkeypatch):
    """Makes every model want to write a text, and then to stop. Returns a list that fills with the prompts."""
    consume, prompts = Generation.consume, []

    def write(text):
        ids = llm.tokenize(f"{text}<|endoftext|>", controls=True)

        def scripted(task, logits, draft):
            if not hasattr(task, "opening"):
                task.opening = len(task.tokens)
                prompts.append(llm.detokenize(task.tokens))
            wanted = np.take(ids, len(task.tokens) - task.opening + np.arange(len(logits)), mode="clip")
            consume(task, np.float32(np.arange(logits.shape[1]) == wanted[:, None]) * 1000, draft)

        monkeypatch.setattr(Generation, "consume", scripted)
        monkeypatch.setattr(answers, "STREAM_PACE", 0)
        return prompts

    return write


class Gate:
    """Holds every engine before each of its steps."""

    def __init__(self):
        self.permits, self.arrivals, self.is_open = threading.Semaphore(0), 0, False

    def open(self):
        self.is_open = True
        self.permits.release(100)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()
    for kind in (Scheduler, WholeTexts):

        def held(scheduler, step=kind.step):
            gate.arrivals += 1
            if not gate.is_open:
                gate.permits.acquire()
            step(scheduler)

        monkeypatch.setattr(kind, "step", held)
    yield gate
    gate.open()
