import json
import os
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.command_line import invoke, spawn
from support.samples import contents, sample_file

import ferrule.gguf
from ferrule import Error
from ferrule.store.resolve import resolve


def test_a_gguf_repository_yields_one_type_with_all_its_shards(hub, tmp_path):
    assert resolve("owner/tiny-GGUF").name == "tiny-Q4_K_M.gguf"
    with ferrule.gguf.open(resolve("hf.co/owner/tiny-GGUF:q8_0")) as file:
        assert len(file.tensors) == 4 and file.path.is_relative_to(tmp_path / "home")
    assert hub.downloaded == ["tiny-Q4_K_M.gguf", *(f"Q8_0/tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2))]
    hub.requests.clear()
    assert resolve("Owner/Tiny-gguf:Q8_0") == file.path
    assert not hub.requests

    file.paths[1].unlink()
    assert resolve("owner/tiny-GGUF:Q8_0") == file.path and file.paths[1].exists()


def test_a_checkpoint_is_fetched_once_for_all_types(hub, tmp_path):
    assert contents(resolve("owner/tiny"))[0]["general.name"][1] == "tiny"
    assert "pytorch_model.bin" not in hub.downloaded
    hub.requests.clear()
    assert contents(resolve("owner/tiny:F16"))[1]["token_embd.weight"][0] == "F16"
    invoke("convert", "owner/tiny", tmp_path / "fetched.gguf", "--type", "F32")
    assert not hub.requests
    invoke("convert", hub.root / "owner/tiny", tmp_path / "local.gguf", "--type", "F32")
    assert (tmp_path / "fetched.gguf").read_bytes() == (tmp_path / "local.gguf").read_bytes()


def test_converting_a_gguf_repository_starts_from_its_floats(hub, tmp_path):
    invoke("convert", "owner/tiny-GGUF", tmp_path / "out.gguf", "--type", "Q4_0")
    assert hub.downloaded == ["tiny-f16.gguf"]


def test_a_repository_of_both_kinds_answers_alike_whatever_was_asked_before(hub, tmp_path):
    sample_file(hub.root / "owner/tiny/tiny-Q4_K_M.gguf")
    invoke("convert", "owner/tiny", tmp_path / "out.gguf", "--type", "F16")
    assert resolve("owner/tiny:Q8_0").is_relative_to(tmp_path / "home/converted")
    assert resolve("owner/tiny").name == "tiny-Q4_K_M.gguf"


def test_a_cached_model_needs_neither_the_network_nor_its_download(hub, tmp_path):
    resolve("owner/tiny")
    hub.requests.clear()
    shutil.rmtree(tmp_path / "home/hub")
    moved = (tmp_path / "home").rename(tmp_path / "moved")
    result = spawn(
        "inspect", "owner/tiny", env=os.environ | {"FERRULE_HOME": str(moved), "PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert "Q8_0" in result.stdout and not hub.requests
    assert "ferrule.store" in result.stderr and "huggingface_hub" not in result.stderr


def test_without_ferrule_home_downloads_are_shared_with_other_programs(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("FERRULE_HOME")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "default")
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: tmp_path / "data")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "shared"))
    assert resolve("owner/tiny-GGUF").is_relative_to(tmp_path / "shared")


def test_a_checkpoint_that_another_program_fetched_works_offline(hub, tmp_path):
    for file in (hub.root / "owner/tiny").iterdir():
        huggingface_hub.hf_hub_download("owner/tiny", file.name, cache_dir=tmp_path / "home/hub")
    constants.HF_HUB_OFFLINE = True
    assert contents(resolve("owner/tiny"))[1]["token_embd.weight"][0] == "Q8_0"


@pytest.mark.parametrize("record", ["", "[]", '{"version": 2, "files": ["."]}', '{"version": 1, "files": []}'])
def test_a_damaged_or_later_record_is_made_again(hub, tmp_path, record):
    path = resolve("owner/tiny-GGUF")
    [stored] = (tmp_path / "home/names").rglob("*.json")
    stored.write_text(record)
    assert resolve("owner/tiny-GGUF") == path


def test_what_cannot_be_used_is_refused_before_its_weights_are_fetched(hub):
    def refused(name, message):
        with pytest.raises(Error, match=message):
            resolve(name)

    refused("owner/absent", "owner/absent does not exist.*no such repository")
    refused("owner/tiny-GGUF:Q4_KM", "Did you mean Q4_K_M.*F16, Q4_K_M, Q8_0")
    refused("owner/tiny:Q9", "Unknown file type 'Q9'")
    (hub.root / "owner/tiny-GGUF/tiny-Q4_K_M.gguf").unlink()
    refused("owner/tiny-GGUF", "no Q4_K_M file.*F16, Q8_0")
    (hub.root / "owner/tiny-GGUF/Q8_0/tiny-Q8_0-00002-of-00002.gguf").unlink()
    refused("owner/tiny-GGUF:Q8_0", "lacks Q8_0/tiny-Q8_0-00002")
    (hub.root / "owner/tiny-GGUF/GATED").touch()
    refused("owner/tiny-GGUF:F16", "gated.*HF_TOKEN")
    (hub.root / "owner/tiny/config.json").write_text(json.dumps({"model_type": "novel"}))
    refused("owner/tiny", "'novel'")
    (hub.root / "owner/tiny/config.json").unlink()
    refused("owner/tiny", "neither GGUF files nor")
    assert hub.downloaded == ["config.json"]
    hub.stop()
    refused("owner/other", "does not exist.*hub failed.*connection")
