"""Chips, and QNN's devices where they are absent. None of this needs QNN."""

import pytest

import ferrule
from ferrule.backends.qnn import chips, listing
from ferrule.runtime.devices import open_devices


@pytest.mark.parametrize("name", ["SM8650", "sm8650", " Snapdragon 8 Gen 3", "8gen3"])
def test_a_chip_is_named_in_any_of_its_ways(name):
    assert chips.chip_named(name)[:3] == ("SM8650", 57, 75)


@pytest.mark.parametrize(
    ("description", "name"),
    [
        ("qcom,sm8550-hdk qcom,sm8550 ", "SM8550"),
        ("lenovo,thinkpad-t14s qcom,x1e78100 qcom,x1e80100 ", "SC8380XP"),
        ("Snapdragon(R) X Elite - X1E78100 - Qualcomm(R) Oryon(TM) CPU", "SC8380XP"),
        ("Snapdragon(R) X2 Elite - X2E88100 - Qualcomm(R) Oryon(TM) CPU", None),
    ],
)
def test_a_chip_is_found_in_the_systems_description(description, name):
    assert chips.is_snapdragon(description) and chips.chip_in(description) == chips.CHIPS.get(name)


@pytest.mark.parametrize("device", ["qnn", "qnn:htp", "qnn:gpu"])
def test_without_the_extra_the_message_says_how_to_add_it(device, monkeypatch):
    monkeypatch.setattr(listing, "find_spec", lambda name: None)
    with pytest.raises(ferrule.Error, match=r"pip install .*\[qnn\]"):
        open_devices(device, 1)


@pytest.mark.parametrize(
    ("device", "chip", "message"),
    [
        ("qnn", "", "no Snapdragon"),
        ("qnn:gpu", "", "no Snapdragon"),
        ("qnn:cpu", "", "FERRULE_QNN_CPU_LIBRARY"),
        ("qnn", "SM8350", "V69 or later"),
        ("qnn", "SM865", "FERRULE_QNN_SOC: Unknown chip"),
    ],
)
def test_an_unusable_device_gives_its_reason(device, chip, message, monkeypatch):
    monkeypatch.setattr(listing, "find_spec", lambda name: True)
    monkeypatch.setattr(chips, "emulated", lambda: False)
    monkeypatch.setattr(chips, "processor", lambda: "raspberrypi,5-model-b brcm,bcm2712")
    monkeypatch.setenv("FERRULE_QNN_SOC", chip)
    monkeypatch.delenv("FERRULE_QNN_CPU_LIBRARY", raising=False)
    with pytest.raises(ferrule.Error, match=message):
        open_devices(device, 1)
