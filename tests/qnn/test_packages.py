"""`ferrule export`, and running what it writes."""

import numpy as np
import pytest
from support.command_line import invoke, spawn
from support.qnn import needs_emulator

import ferrule
from ferrule.backends.qnn import chips

pytestmark = needs_emulator
IDS = list(range(81))  # steps of 64, 16 and 1 row follow from the chunk size


@pytest.fixture(scope="module")
def package(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("package") / "tïny npu.gguf"
    invoke("export", tiny, path, "--soc", "x-elite", "--context", 100)
    return path


def rewritten(package, path, keys=None, change=lambda tensors: {}):
    with ferrule.gguf.open(package) as file:
        ferrule.gguf.write(path, file.typed_metadata | (keys or {}), file.tensors | change(file.tensors))
    return path


def test_a_package_runs_every_shape_without_compiling(package, tiny, compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path))
    llm = ferrule.LLM(package, "qnn", chunk=80)
    np.testing.assert_allclose(llm.logits(IDS), ferrule.LLM(tiny, "reference").logits(IDS), atol=0.01)
    assert (llm.device, llm.context, compilations) == ("qnn:htp", 100, [])
    with pytest.raises(ferrule.Error, match="at most 100 tokens"):
        ferrule.LLM(package, "qnn", context=101)


def test_run_prints_the_reply_and_nothing_else(package):
    result = spawn("run", package, "Hi", "--raw", "--device=qnn", "--max-tokens=4", "--ignore-eos")
    expected = ferrule.LLM(package, "qnn").generate("Hi", 4, ignore_eos=True).text
    assert result.returncode == 0 and result.stdout.rstrip("\n") == expected.rstrip("\n")


def test_auto_never_takes_the_emulator(package, tiny):
    assert "qnn" not in ferrule.LLM(tiny).device + ferrule.LLM(package).device
    np.testing.assert_array_equal(ferrule.LLM(package, "cpu").logits(IDS), ferrule.LLM(tiny, "cpu").logits(IDS))


def test_one_for_another_chip_is_refused(package, monkeypatch):
    monkeypatch.setenv("FERRULE_QNN_SOC", "SM8550")  # of the same architecture
    with pytest.raises(ferrule.Error, match=r"compiled for SC8380XP.*this is SM8550.*--soc SM8550"):
        ferrule.LLM(package, "qnn")


@pytest.mark.parametrize(
    ("board", "message"), [("qcom,sm8650", "this is SM8650"), ("qcom,sm9999", "not known"), ("qcom,x1e80100", None)]
)
def test_on_a_device_auto_takes_the_npu_and_the_detected_chip_counts(package, monkeypatch, board, message):
    monkeypatch.setattr(chips, "emulated", lambda: False)
    monkeypatch.setattr(chips, "processor", lambda: board)
    if message:
        with pytest.raises(ferrule.Error, match=message):
            ferrule.LLM(package)
    else:
        assert ferrule.LLM(package).device == "qnn:htp"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"qnn.package_version": 2}, "version 2.*reads version 1"),
        ({"qnn.soc": "SM1"}, "damaged"),
        ({"qnn.context_length": 0}, "damaged"),
        ({"qnn.sha256": 3}, "damaged"),
        ({"qnn.provider_version": "2.100.0"}, "needs onnxruntime-qnn 2.100.0"),
    ],
)
def test_its_keys_are_checked(package, tmp_path, keys, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.LLM(rewritten(package, tmp_path / "other.gguf", keys), "qnn")


def test_a_changed_or_missing_byte_is_found_on_opening(package, tmp_path):
    content = bytearray(package.read_bytes())
    content[-1000] ^= 1
    for damaged, message in ((content, "damaged"), (package.read_bytes()[:-1000], "qnn\\.")):
        (path := tmp_path / f"{len(damaged)}.gguf").write_bytes(damaged)
        with pytest.raises(ferrule.Error, match=message):
            ferrule.LLM(path, "qnn")


def test_binaries_never_serve_other_weights(package, tmp_path, caplog):
    gain = "output_norm.weight"
    path = rewritten(package, tmp_path / "other.gguf", change=lambda tensors: {gain: -tensors[gain].numpy()})
    np.testing.assert_allclose(
        ferrule.LLM(path, "qnn").logits([1]), -ferrule.LLM(package, "qnn").logits([1]), atol=0.01
    )
    assert "lacks a graph" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--soc=SM8560"], "Did you mean"),
        (["--soc=SM8350"], "V69 or later"),
        (["--soc=SM8650", "--context=9000"], "8,192"),
    ],
)
def test_a_refused_export_writes_nothing(tiny, tmp_path, options, message):
    with pytest.raises(ferrule.Error, match=message):
        invoke("export", tiny, tmp_path / "out.gguf", *options)
    assert not list(tmp_path.iterdir())


def test_a_failed_export_leaves_an_older_file_and_its_input(tiny, tmp_path, monkeypatch):
    from ferrule.backends.qnn import provider

    def fail(*arguments):
        raise RuntimeError("[ONNXRuntimeError] : 1 : FAIL : Failed to finalize QNN graph.")

    monkeypatch.setattr(provider, "_session", fail)
    (older := tmp_path / "out.gguf").write_text("older")
    for output, message in ((older, r"could not prepare a graph \(Failed to finalize"), (tiny, "also an input")):
        with pytest.raises(ferrule.Error, match=message):
            invoke("export", tiny, output, "--soc=SM8650")
    assert list(tmp_path.iterdir()) == [older] and older.read_text() == "older"
