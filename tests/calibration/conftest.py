import pytest
from support.command_line import invoke
from support.families import generative

import ferrule


@pytest.fixture
def family(tmp_path_factory):
    """The F32 file of a family's seeded model."""

    def make(name):
        folder, _ = generative(name, tmp_path_factory.getbasetemp())
        if not (path := folder.with_suffix(".gguf")).exists():
            invoke("convert", folder, path, "--type", "F32")
        return path

    return make


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """About 20,000 bytes of prose."""
    from pydoc_data.topics import topics

    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(topics["specialnames"][:20000], "utf-8")
    return path


@pytest.fixture(scope="session")
def divergence():
    """Of a file from its base, on other text."""
    from pydoc_data.topics import topics

    from support.models import mean_kl

    def measure(base, path):
        with ferrule.LLM(base, threads=1) as full, ferrule.LLM(path, threads=1) as quantized:
            ids = full.tokenize(topics["compound"][:5000])[:1536]
            parts = ids[:512], ids[512:1024], ids[1024:]
            return sum(mean_kl(full.logits(part), quantized.logits(part)) for part in parts) / 3

    return measure
