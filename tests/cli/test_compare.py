import json
import re

import numpy as np
import pytest
from support.command_line import invoke
from support.models import PROSE, SMOL, mean_kl
from support.peer import run_llama_cpp

import ferrule
from ferrule.api import comparison
from ferrule.store.resolve import resolve

TEXT = f"{PROSE} The ledger is now in a museum."
MODELS = [f"{SMOL}:F16", f"{SMOL}:Q4_0"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT + "\n", newline="\n")
    return tmp_path / "text.txt"


def scores(*arguments):
    return json.loads(invoke("compare", *arguments, "--context", 64, "--json").stdout)


def test_figures_follow_from_the_logits(text, tmp_path):
    report = scores(*MODELS, "--text", text, "--plot", tmp_path / "plot.PNG")
    base, other = (ferrule.LLM(name) for name in MODELS)
    windows = np.reshape(base.tokenize(TEXT)[:128], (2, 64))
    p, q = (np.concatenate([llm.logits(ids)[32:63] for ids in windows]) for llm in (base, other))
    probabilities = np.exp(q.astype(np.float64)) / np.exp(q.astype(np.float64)).sum(axis=1, keepdims=True)
    assert (report["tokens"], report["models"][0]["kl"], report["models"][0]["same_top_token"]) == (62, 0, 1)
    row = report["models"][1]
    assert row["perplexity"] == pytest.approx(
        np.exp(-np.log(probabilities[range(62), windows[:, 33:].ravel()]).mean()), 1e-5
    )
    assert row["kl"] == pytest.approx(mean_kl(p, q), 1e-4)
    assert row["same_top_token"] == (p.argmax(axis=1) == q.argmax(axis=1)).mean()
    assert (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_model_alone_shows_no_divergence(small_model, text):
    alone, pair = (invoke("compare", *[small_model] * n, "--text", text, "--context", 64).stdout for n in (1, 2))
    assert "Perplexity" in alone and "KL" not in alone and "KL" in pair


def test_perplexity_agrees_with_llama_cpp(text):
    printed = run_llama_cpp("llama-perplexity", "-m", resolve(MODELS[0]), "-f", text, "-c", 64, "--no-repack")
    theirs = map(float, re.search(r"PPL = (\S+) \+/- (\S+)", printed.stdout + printed.stderr).groups())
    row = scores(MODELS[0], "--text", text)["models"][0]
    assert [row["perplexity"], row["perplexity_error"]] == pytest.approx(list(theirs), 5e-3)


def test_little_memory_and_windows_line_ends_change_nothing(small_model, text, monkeypatch):
    arguments = [small_model] * 3 + ["--text", text, "--windows", 2]
    expected = scores(*arguments)
    text.write_text(TEXT + "\n", newline="\r\n", encoding="utf-8-sig")
    monkeypatch.setattr(comparison, "free_memory", lambda: 1)
    assert scores(*arguments) == expected


def test_mistakes_are_named(small_model, text, tmp_path):
    for arguments, message in (
        ([small_model, SMOL], "different vocabularies"),
        ([small_model, "--context", 1000], "one window takes 1000"),
        ([small_model, "--plot", tmp_path / "a.png"], "besides the base"),
        ([small_model, small_model, "--plot", tmp_path / "a.gguf"], "ends in .png"),
    ):
        with pytest.raises(ferrule.Error, match=message):
            invoke("compare", *arguments, "--text", text)
    text.write_text(TEXT, encoding="utf-16")
    with pytest.raises(ferrule.Error, match="not UTF-8"):
        invoke("compare", small_model, "--text", text)
