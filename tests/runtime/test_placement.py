"""Models split between real back ends, against the same models in one piece."""

import functools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command_line import invoke
from support.devices import Card, SharingCard, fast_card, offer
from support.families import GENERATIVE, generative
from support.graphs import matrix, normal, one_run
from support.models import PROSE, SMOL, decibels, mean_kl, random_ids, watch_steps
from support.samples import foreign_file, noise

import ferrule
from ferrule.api import loading
from ferrule.backends.cpu.backend import CpuBackend
from ferrule.backends.cpu.matmul import panel_file, panels
from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.graph import build, ops
from ferrule.graph.nodes import Graph, in_order
from ferrule.runtime import draft_model
from ferrule.runtime.placement import planner
from ferrule.runtime.placement.split import cut

IDS = random_ids(200)
SMALL = {"context": 256, "chunk": 96}
BRIEFLY = {"max_tokens": 4, "ignore_eos": True}
REFUSABLE = [ops.ExpertMatMul, ops.TopK, ops.DeltaRule, ops.Filter, ops.Gather, ops.Attention, ops.Select, ops.Slice]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return lambda name: f"{generative(name, tmp_path_factory.getbasetemp())[0]}:F32"


def planned(model, *options):
    return json.loads(invoke("plan", model, "--json", *options).stdout)


def need(model, monkeypatch, make=Card):
    """What a card takes if it gets everything."""
    offer(monkeypatch, make())
    card = planned(model, "--device", "card", "--context", 256)["devices"][0]
    return card["weight_bytes"] + card["working_bytes"] + card["cache_bytes"]


def homes(plan):
    return {(*each["layers"], each["part"]): each["device"] for each in plan["layers"]}


def behaviour(llm):
    """Logits; then a reply, and two more that start from inside the first one's pages or from a snapshot."""
    first = random_ids(100, seed=1)
    rounds = [first], [first[:90] + IDS[:20], [*first, 7, 8]]
    return llm.logits(IDS), [each.tokens for some in rounds for each in llm.generate_many(some, **BRIEFLY)]


@functools.cache
def in_one_piece(model):
    return behaviour(ferrule.LLM(model, "cpu", context=256))


def assert_same(split, whole):
    (actual, replies), (expected, wanted) = behaviour(split), whole
    assert mean_kl(expected, actual) < 1e-4 and replies == wanted
    assert np.linalg.norm(actual - expected) < 3e-5 * np.linalg.norm(expected)


def test_real_weights_on_three_devices(monkeypatch):
    model = f"{SMOL}:F16"
    first, second = offer(monkeypatch, Card(150_000_000), fast_card(100_000_000))
    split, whole = ferrule.LLM(model, "card", context=512), ferrule.LLM(model, "cpu")
    assert split.device == "cpu,card:0,card:1" and len(first.graphs) == len(second.graphs) == 1
    assert "blk.0.attn_q.weight" in first.names and "blk.12.attn_q.weight" in second.names
    ids = whole.tokenize(PROSE)
    assert mean_kl(whole.logits(ids), split.logits(ids)) < 1e-4
    reply = split.generate(ids[:90], 8)
    assert reply.usage.cached_tokens == 89 and reply.tokens == whole.generate(ids[:90], 8).tokens


@pytest.mark.parametrize("name", GENERATIVE)
def test_every_family_in_too_little_memory(family, name, monkeypatch):
    model = family(name)
    (card,) = offer(monkeypatch, Card(need(model, monkeypatch) - 1))
    split = ferrule.LLM(model, "card", context=256)
    assert set(split.device.split(",")) == {"cpu", "card:0"} and card.graphs
    assert_same(split, in_one_piece(model))


@settings(max_examples=30)
@given(
    st.sampled_from(["qwen35moe", "gemma4 with shared caches", "gemma4 with experts", "gpt-oss", "lfm2", "qwen2"]),
    st.lists(st.tuples(st.integers(0, 50), st.sets(st.sampled_from(REFUSABLE), max_size=2)), min_size=1, max_size=3),
)
def test_any_budgets_and_refusals(family, name, limits):
    """The cards themselves check that they get nothing that they refuse or cannot hold."""
    with pytest.MonkeyPatch.context() as patch:
        cards = [Card(room * 100_000, refused) for room, refused in limits]
        offer(patch, *cards, automatic=True)
        split = ferrule.LLM(family(name), **SMALL)
        assert set(split.device.split(",")) - {"cpu"} == {card.name for card in cards if card.graphs}
        assert_same(split, in_one_piece(family(name)))


def test_what_fits_is_one_program_with_one_embedding(family, monkeypatch):
    model = family("qwen2")
    first, second = offer(monkeypatch, Card(need(model, monkeypatch)), Card())
    weights, room = planned(model, "--device", "card", "--context", 256)["devices"][0]["weight_bytes"], first.room
    assert ferrule.LLM(model, "card:0,card:1,cpu", context=256).device == "card:0"
    assert len(first.graphs) == 1 and not second.graphs and room - first.room == weights


def test_experts_leave_the_card_before_attention_does(family, monkeypatch):
    model = family("qwen3moe")
    offer(monkeypatch, SharingCard(need(model, monkeypatch) - 100_000))
    placed = homes(planned(model, "--device", "card", "--context", 256))
    assert all(placed[f"blk.{layer}", "attention"] == "card:0" for layer in range(4))
    assert (placed["blk.0", "experts"], placed["blk.3", "experts"]) == ("card:0", "cpu")


def test_cards_that_hold_everything_split_by_layer(family, monkeypatch):
    model = family("qwen3moe")
    first, second = offer(monkeypatch, Card(need(model, monkeypatch) - 500_000), Card())
    ferrule.LLM(model, "card", context=256)
    assert len(first.graphs) == len(second.graphs) == 1
    assert {"blk.0.ffn_up_exps.weight", "blk.0.attn_q.weight"} <= first.names
    assert {"blk.3.ffn_up_exps.weight", "blk.3.attn_q.weight"} <= second.names


def test_cards_share_the_layers_so_that_the_cache_can_grow(monkeypatch):
    model = f"{SMOL}:F16"
    monkeypatch.setattr(loading, "_USEFUL_TOKENS", 512)
    offer(monkeypatch, fast_card(220_000_000), fast_card(220_000_000), fast_card())
    plan = planned(model, "--device", "card")
    assert plan["cache_tokens"] == 4096 and set(homes(plan).values()) <= {"card:0", "card:1", "cpu"}
    assert planned(model, "--device", "card", "--context", 8192)["devices"][2]["weight_bytes"]


def test_refused_ops_stay_on_the_cpu_and_snapshots_span_the_split(family, monkeypatch):
    model = family("qwen35moe")
    (card,) = offer(monkeypatch, Card(refused=[ops.ExpertMatMul, ops.DeltaRule, ops.Gather]))
    table = invoke("plan", model, "--device", "card").stdout
    assert "blk.0-2 recurrence" in table and "card:0 refuses DeltaRule: this card lacks it" in table
    split = ferrule.LLM(model, "card", **SMALL)
    assert any(isinstance(node.op, ops.Attention) for node in card.nodes)
    assert_same(split, in_one_piece(model))
    assert split.generate([*random_ids(100, seed=1), 9], 1).usage.cached_tokens > 64


def test_layers_that_share_a_cache_stay_together(family, monkeypatch):
    model = family("gemma4 with shared caches")
    assert ("blk.0", "blk.1", "blk.2", "blk.3", None) in homes(planned(model))
    assert "blk.0-3 (sharing a cache)" in invoke("plan", model).stdout


def test_the_tightest_device_bounds_the_cache(family, monkeypatch):
    model = family("qwen3")
    tight, _ = offer(monkeypatch, Card(need(model, monkeypatch) - 500_000), Card())
    working = planned(model, "--device", "card", "--context", 256)["devices"][0]["working_bytes"]
    split, whole = ferrule.LLM(model, "card", context=256), ferrule.LLM(model)
    tight.take(working)
    prompts = [random_ids(150, seed) for seed in range(6)]
    replies, wanted = (llm.generate_many(prompts, **BRIEFLY) for llm in (split, whole))
    assert [each.tokens for each in replies] == [each.tokens for each in wanted]
    assert tight.room < tight.graphs[0].piece_bytes[ops.Store.PAGES]


def test_adapters_go_with_their_layers(family, tmp_path, monkeypatch):
    keys = {"general.architecture": "qwen3", "general.type": "adapter", "adapter.type": "lora"}
    factors = {"a": noise(4, 96), "b": noise(160, 4)}
    tensors = {f"blk.{n}.ffn_up.weight.lora_{side}": each / 9 for n in range(4) for side, each in factors.items()}
    directions = {f"direction.{n}": noise(96) for n in (1, 2, 3)}
    adapters = [
        foreign_file(tmp_path / "lora.gguf", keys, tensors),
        ferrule.ControlVector(foreign_file(tmp_path / "v.gguf", {"general.architecture": "controlvector"}, directions)),
    ]
    model = family("qwen3")
    (card,) = offer(monkeypatch, Card(need(model, monkeypatch) - 500_000))
    split, whole = (ferrule.LLM(model, device, context=256, adapters=adapters) for device in ("card", "cpu"))
    held = [{f"blk.{n}.ffn_up.weight{end}" in card.names for end in ("", ".lora_a", ".lora_b")} for n in range(4)]
    assert held[0] == {True} and held[3] == {False} and all(len(each) == 1 for each in held)
    assert decibels(ferrule.LLM(model).logits(IDS), whole.logits(IDS)) < 20
    assert_same(split, behaviour(whole))


def test_an_embedding_model(monkeypatch):
    model, texts = "sentence-transformers/all-MiniLM-L6-v2:F32", PROSE.split(". ")
    (card,) = offer(monkeypatch, Card(30_000_000))
    assert decibels(ferrule.LLM(model).embed(texts), ferrule.LLM(model, "card").embed(texts)) > 90
    assert "blk.0.attn_q.weight" in card.names and "blk.5.attn_q.weight" not in card.names


def test_a_draft_model(family, monkeypatch):
    monkeypatch.setattr(draft_model, "_MOST_LOSS", 0)
    monkeypatch.setattr(draft_model, "_LEAST_CONFIDENCE", 0)
    model = family("qwen35")
    offer(monkeypatch, fast_card(refused=[ops.Attention]))
    llm = ferrule.LLM(model, "card", draft=model.replace(":F32", ":Q4_0"))
    steps, expected = watch_steps(llm, monkeypatch), ferrule.LLM(model).generate(IDS[:90], 60, ignore_eos=True)
    assert llm.generate(IDS[:90], 60, ignore_eos=True).tokens == expected.tokens and len(steps) < 58


def test_the_cpus_parts_share_one_file_of_panels(family, tmp_path, monkeypatch):
    model = family("qwen2")  # whose embedding is tied
    whole = in_one_piece(model)
    monkeypatch.setattr(panels, "free_memory", lambda: 0)
    monkeypatch.setattr(CpuBackend, "free_memory", lambda self: 0)
    monkeypatch.setattr(panel_file, "home", lambda: tmp_path)
    offer(monkeypatch, Card(refused=[ops.Attention, ops.Gather]))
    assert planned(model, "--device", "card")["devices"][1]["overfull"]
    files = []
    for _ in range(2):
        split = ferrule.LLM(model, "card", **SMALL)
        files.append([path.stat().st_ino for path in (tmp_path / "panels").glob("?" * 32)])
    assert len(files[0]) == 1 and files[0] == files[1]
    monkeypatch.undo()
    assert_same(split, whole)


def test_the_cpu_holds_a_tied_embedding_once(family, monkeypatch):
    model = family("qwen2")
    offer(monkeypatch, Card())
    monkeypatch.setattr(Card, "refusal", lambda _, x: "no" if x.weight and "token_embd" in x.weight.name else None)
    first, _, last = ferrule.LLM(model, "card", context=256)._engine._scheduler._program._programs
    assert first._panels is last._panels and first._arena is last._arena
    assert not any(array.nbytes >= 258 * 96 * 4 for array in first._arrays.values())


@pytest.mark.parametrize("make", [CpuBackend, ReferenceBackend])
@pytest.mark.parametrize("outputs", [0, 3])
def test_a_graph_can_be_cut_anywhere(make, outputs):
    x = build.floats("x", 32)
    chosen = build.top_k(build.matmul(x, matrix("F32", 5, 32), round_activations=False), 2)
    result = build.select_outputs(build.add(x, build.mix(build.gather(matrix("F32", 5, 32, 1), chosen), chosen)))
    graph, batch, inputs = Graph(result), one_run(7, outputs=outputs), {"x": normal(7, 32)}
    expected, nodes = make().compile(graph).run(batch, inputs), [x for x in in_order([result]) if x.inputs]
    for place in range(1, len(nodes)):
        first, second = cut(graph, [nodes[:place], nodes[place:]])
        passed = {f"part0_result{n}": y for n, y in enumerate(make().compile(first).results(batch, inputs))}
        np.testing.assert_allclose(make().compile(second).run(batch, inputs | passed), expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("cards", "device", "message"),
    [
        (["It has no driver."], "card", r"card cannot be used\. It has no driver"),
        ([Card(), "It is too old."], " Card:1 , cpu", r"card:1 cannot be used\. It is too old"),
        ([Card()], "card:2", "Unknown device 'card:2'.*card:0"),
        ([Card()], "cpu,", "Unknown device ''"),
        (
            [Card(1000)],
            "card,cpu",
            r"Nothing of this model can go to card\. For blk\.0 .*, card:0 is [\d,]+ bytes short",
        ),
        ([Card(refused=[ops.MatMul])], "card", "Nothing of this model .* card:0 refuses MatMul"),
        ([Card(1000), Card()], "card:0,card:1", "Nothing of this model can go to card:0"),
    ],
)
def test_a_named_device_is_never_passed_over_in_silence(small_model, monkeypatch, cards, device, message):
    offer(monkeypatch, *cards)
    for attempt in (lambda: ferrule.LLM(small_model, device), lambda: planned(small_model, "--device", device)):
        with pytest.raises(ferrule.Error, match=message):
            attempt()


def test_auto_and_a_kind_take_what_works(small_model, monkeypatch, caplog):
    offer(monkeypatch, "It is too old.", Card(1000), Card())
    assert ferrule.LLM(small_model).device == "cpu" and not caplog.text
    assert "card:2" in ferrule.LLM(small_model, "card").device and "card:1 is" in caplog.text
    offer(monkeypatch, "It is too old.", Card(), automatic=True)
    assert ferrule.LLM(small_model).device == "card:1"


def test_a_layer_that_no_device_holds(small_model, monkeypatch):
    monkeypatch.setattr(CpuBackend, "refusal", Card(refused=[ops.Rope]).refusal)
    offer(monkeypatch, Card(1000))
    message = r"hold blk\.0 attention, whose weights take [\d,]+ bytes.*card:0 is [\d,]+ bytes short; cpu refuses Rope"
    with pytest.raises(ferrule.Error, match=message):
        ferrule.LLM(small_model, "card")


def test_the_cpu_alone_plans_nothing_and_a_plan_loads_nothing(small_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(planner, "Plan")
        assert ferrule.LLM(small_model, "cpu").device == "cpu"
    monkeypatch.delattr(CpuBackend, "compile_together")
    assert "blk.0-1  cpu" in invoke("plan", small_model).stdout


def test_a_plan_places_the_draft_model_first_as_loading_does(family, monkeypatch):
    model = family("qwen3")
    offer(monkeypatch, Card(need(model, monkeypatch) * 3 // 2))
    options = "--device", "card", "--context", 256
    assert set(homes(planned(model, *options)).values()) == {"card:0"}
    layers = planned(model, *options, "--draft", model)["layers"]
    used = {graph: {each["device"] for each in layers if each["graph"] == graph} for graph in ("draft", "model")}
    assert used["draft"] == {"card:0"} and "cpu" in used["model"]
    assert "draft: input to output  card:0" in invoke("plan", model, *options, "--draft", model).stdout
    assert set(ferrule.LLM(model, "card", context=256, draft=model).device.split(",")) == used["model"]
    with pytest.raises(ferrule.Error, match="vocabularies differ"):
        invoke("plan", SMOL, "--draft", model)


def test_the_list_of_devices(monkeypatch):
    offer(monkeypatch, Card(), "It has no driver.")
    listed = {
        each["name"]: (each["automatic"], each["unavailable"])
        for each in json.loads(invoke("devices", "--json").stdout)
    }
    assert listed == {
        "card:0": (False, None),
        "card:1": (False, "It has no driver."),
        "cpu": (True, None),
        "reference": (False, None),
    }
    assert "card:1: It has no driver." in invoke("devices").stdout
