"""Codecs split between devices."""

import pytest
from support.codecs import voice
from support.command_line import invoke
from support.devices import Card, fast_card, offer
from support.graphs import assert_close, normal

import ferrule
from ferrule.graph import ops


@pytest.mark.parametrize("name", ["mimi", "dac_24k", "snac", "encodec_48k", "wavtokenizer", "xcodec2", "moss"])
def test_some_layers_on_a_card(seeded, name, monkeypatch):
    whole, card, order = seeded(name).codec, fast_card(), {}
    card.refusal = lambda x: "no" if x.weight and order.setdefault(x.weight, len(order)) % 17 == 5 else None
    offer(monkeypatch, card)
    audio = voice(0.7, whole.sample_rate, whole.channels)[:-3]
    latents = whole.encode_latents(audio, whole.sample_rate) if whole.has_scales else normal(8, whole.latent_width)
    with ferrule.Codec(whole.path, "card") as split:
        if whole._loaded.model.encoder:
            assert_close(*(each.encode_latents(audio, whole.sample_rate) for each in (split, whole)), 1e-4)
        assert_close(*(each.decode_latents(latents)[None] for each in (split, whole)), 1e-4)
    assert any(op.name.startswith("part") for graph in card.graphs for op, _ in graph.inputs)


def test_a_card_that_gets_nothing(seeded, monkeypatch):
    path = seeded("encodec").codec.path
    offer(monkeypatch, Card(refused=[ops.Lstm]), Card(refused=[ops.Product]))
    assert "card:0 refuses Lstm" in invoke("plan", path, "--device", "card:0").stdout
    with pytest.raises(ferrule.Error, match="Nothing of this model can go to card:1"):
        ferrule.Codec(path, "card:1")
