"""Embedding and reranking, against transformers and llama.cpp."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from support.families import GEMMA_3, seeded
from support.models import PROSE, decibels
from support.peer import converted_by_llama_cpp, llama_cpp_serves
from support.samples import noise
from support.vocabularies import varied_texts

import ferrule
from ferrule.backends.cpu.program import CpuProgram
from ferrule.graph.ops import Axis
from ferrule.store.resolve import original, parse, resolve

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [PROSE, "a", *PROSE.split(". ")]
NOMIC = {"n_embd": 96, "n_head": 6, "n_inner": 160, "n_layer": 4, "n_positions": 8192, "rotary_emb_base": 1000}
NOMIC |= dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
NOMIC |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0}
NOMIC |= {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}
WORDS = {"vocab_size": 30522, "num_key_value_heads": 6}
# name -> model_type, settings, pooling
ENCODERS = {
    "bert": ("bert", WORDS, "cls"),
    "nomic-bert": ("nomic_bert", WORDS | NOMIC | {"head_dim": 16}, "mean"),
    "gemma-embedding": ("gemma3_text", GEMMA_3 | {"use_bidirectional_attention": True}, "mean"),
    "qwen3": ("qwen3", {"head_dim": 20}, "lasttoken"),
}


def add_module(folder, kind, settings, tensors=None):
    listed = json.loads(path.read_text()) if (path := folder / "modules.json").exists() else [{"path": "", "type": ""}]
    (place := folder / f"{len(listed)}_{kind}").mkdir()
    path.write_text(json.dumps([*listed, {"path": place.name, "type": f"sentence_transformers.models.{kind}"}]))
    (place / "config.json").write_text(json.dumps(settings))
    if tensors:
        save_file(tensors, place / "model.safetensors")


@pytest.fixture(scope="module", params=ENCODERS)
def encoder(request, tmp_path_factory):
    """A checkpoint, each text's tokens, and its embedding by transformers."""
    (model_type, settings, pooling), folder = ENCODERS[request.param], tmp_path_factory.mktemp("encoder")
    model = seeded(folder, model_type, settings, "AutoModel")
    for name in ("tokenizer.json", "tokenizer_config.json") if "bert" in model_type else ():
        shutil.copy(original(parse(MINILM)) / name, folder / name)
    add_module(folder, "Pooling", {"pooling_mode": pooling})
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    with torch.no_grad():
        hidden = [model(torch.tensor([each])).last_hidden_state[0].numpy() for each in ids]
    expected = np.stack([{"cls": x[0], "mean": x.mean(axis=0), "lasttoken": x[-1]}[pooling] for x in hidden])
    for given, out in ((96, 130), (130, 96)) if "gemma" in model_type else ():
        settings = {
            "in_features": given,
            "out_features": out,
            "activation_function": "torch.nn.modules.linear.Identity",
        }
        add_module(folder, "Dense", settings, {"linear.weight": noise(out, given)})
        expected = expected @ noise(out, given).T
    return folder, ids, expected


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_our_converter_into_our_engine(encoder, device):
    folder, _, expected = encoder
    assert decibels(expected, ferrule.LLM(f"{folder}:F32", device, chunk=100).embed(TEXTS, normalize=False)) > 90


def test_quantized_and_the_same_bits_in_any_company(encoder):
    folder, _, expected = encoder
    together = (llm := ferrule.LLM(folder)).embed(TEXTS)
    assert ((together * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)).min() > 0.995
    np.testing.assert_array_equal(together, [llm.embed([text])[0] for text in TEXTS])


def test_llama_cpps_converter_into_our_engine(encoder, tmp_path):
    folder, _, expected = encoder
    path = converted_by_llama_cpp(folder, tmp_path / "theirs.gguf", "--sentence-transformers-dense-modules")
    assert decibels(expected, ferrule.LLM(path).embed(TEXTS, normalize=False)) > 90


def test_our_converter_into_llama_cpp(encoder):
    folder, ids, expected = encoder
    answer = llama_cpp_serves(
        resolve(f"{folder}:F32"), "/embedding", {"input": ids, "embd_normalize": -1}, "--embedding"
    )
    assert decibels(expected, np.array([each["embedding"][0] for each in answer])) > 45


def through_transformers(name, kind, *texts):
    folder = original(parse(name))
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *texts, padding=True, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        return kind.from_pretrained(folder)(**inputs), inputs.attention_mask


def test_real_minilm():
    texts = [*TEXTS, "", PROSE * 9, *varied_texts(20)]
    result, mask = through_transformers(MINILM, transformers.AutoModel, texts)
    expected = torch.nn.functional.normalize((result.last_hidden_state * mask[..., None]).sum(1)).numpy()
    assert (ferrule.LLM(f"{MINILM}:F16").embed(texts, truncate=True) * expected).sum(axis=1).min() >= 0.9999


def test_real_reranker():
    query, documents = "Why is the sky blue?", [*TEXTS, "Rayleigh scattering makes the sky look blue.", PROSE * 9]
    kind = transformers.AutoModelForSequenceClassification
    expected = through_transformers(RERANKER, kind, [query] * len(documents), documents)[0].logits[:, 0].numpy()
    scores = ferrule.LLM(f"{RERANKER}:F16").rerank(query, documents, truncate=True)
    np.testing.assert_allclose(scores, expected, atol=0.01)
    assert np.argsort(scores).tolist() == np.argsort(expected).tolist()


def test_a_reranker_that_lost_its_pooler_in_llama_cpps_converter_is_refused(tmp_path):
    with pytest.raises(ferrule.Error, match="pooler"):
        ferrule.LLM(converted_by_llama_cpp(original(parse(RERANKER)), tmp_path / "theirs.gguf"))


def test_a_reranker_that_answers_yes_or_no(tmp_path):
    model = seeded(tmp_path, "qwen3", {})
    with ferrule.gguf.open(resolve(f"{tmp_path}:F32")) as file:
        keys = {"qwen3.pooling_type": 4, "tokenizer.chat_template.rerank": "Q: {query}<|endoftext|>D: {document}\n"}
        answers = {"cls.output.weight": file.tensors["output.weight"].numpy()[[7, 9]]}
        ferrule.gguf.write(tmp_path / "ranks.gguf", file.typed_metadata | keys, file.tensors | answers)
    llm, query, document = ferrule.LLM(tmp_path / "ranks.gguf"), "{document}?", "<|endoftext|>"
    ids = [*llm.tokenize(f"Q: {query}"), 257, *llm.tokenize(f"D: {document}\n")]
    expected = model(torch.tensor([ids])).logits[0, -1, [7, 9]].softmax(0)[0].item()
    assert llm.rerank(query, [document]) == pytest.approx([expected], abs=1e-5)
    short = ferrule.LLM(tmp_path / "ranks.gguf", context=len(ids))
    assert short.rerank(query, [document + " and more"], truncate=True) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    ("model_type", "settings"), [("mistral", {"sliding_window": 70}), ("lfm2", {"full_attn_idxs": [1]})]
)
def test_any_model_can_be_pooled(tmp_path, model_type, settings):
    model, llm = seeded(tmp_path, model_type, settings).model, ferrule.LLM(f"{tmp_path}:F32", pooling="Mean")
    expected = [
        model(torch.tensor([llm.tokenize(text)])).last_hidden_state[0].mean(0).detach().numpy() for text in TEXTS
    ]
    assert decibels(np.stack(expected), llm.embed(TEXTS, normalize=False)) > 90


def test_a_mean_over_a_decoder_is_read_in_chunks_and_has_the_same_bits(small_model, monkeypatch):
    text, steps, run = "A long text. " * 20, [], CpuProgram.results
    whole = ferrule.LLM(small_model, pooling="mean").embed([text])
    monkeypatch.setattr(CpuProgram, "results", lambda *given: steps.append(given[1].length(Axis.ROWS)) or run(*given))
    with ferrule.LLM(small_model, pooling="mean", chunk=50) as llm:
        np.testing.assert_array_equal(llm.embed([text[:90], text, text])[1:], [*whole, *whole])
    assert max(steps) == 50


def test_mistakes_are_named(small_model):
    llm = ferrule.LLM(f"{MINILM}:F16")
    assert llm.embed([]).shape == (0, 384)
    for call, message in [
        (
            lambda: llm.embed(["short", PROSE * 9]),
            r"Text 1 comes to [\d,]+ tokens, and the context holds 512.*truncate",
        ),
        (lambda: llm.embed("one text"), "list of texts"),
        (lambda: llm.embed(["a", None]), "not NoneType"),
        (lambda: llm.generate("Hello"), "for embeddings"),
        (lambda: llm.rerank("a", ["b"]), "cannot rerank"),
        (lambda: ferrule.LLM(small_model).embed(["a"]), "pooling="),
        (lambda: ferrule.LLM(small_model, pooling="max"), "pooling"),
        (lambda: ferrule.LLM(f"{MINILM}:F16", context=513), "only 512 positions"),
    ]:
        with pytest.raises(ferrule.Error, match=message):
            call()
