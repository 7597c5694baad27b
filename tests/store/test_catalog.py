import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import platformdirs
import pytest
from support.command_line import invoke, spawn
from support.ollama_store import add_model, digest_of, snapshot
from support.samples import checkpoint_folder, contents, llama_shapes, sample_file
from support.server import until

import ferrule.gguf
from ferrule import Error
from ferrule.store import blobs, catalog, created
from ferrule.store.resolve import resolve

pytestmark = pytest.mark.usefixtures("home")


def listed():
    return {model.name: model.origin for model in catalog.models()}


def weights_in(folder):
    """The sizes of the files that could hold weights, which those in tokenizers/ cannot."""
    files = (path for path in folder.glob("[!t]*/**/*") if path.is_file() and not path.is_symlink())
    return sorted(size for path in files if (size := path.stat().st_size) > 300 and path.suffix != ".json")


def upload(*paths):
    digests = {path.name: digest_of(path.read_bytes()) for path in paths}
    for path in paths:
        catalog.add_blob(digests[path.name], [path.read_bytes()[:9], path.read_bytes()[9:]])
    return digests


@pytest.fixture
def file(tmp_path):
    return llama_shapes(tmp_path / "model.gguf")


def test_every_origin_is_listed_and_found_by_its_listed_name(hub, tmp_path, ollama_store, file):
    catalog.pull("hf.co/owner/tiny-GGUF:Q8_0")
    resolve("owner/tiny")
    checkpoint_folder(tmp_path / "tuned")
    resolve(f"{tmp_path}/tuned:F16")
    add_model(ollama_store, "Llama3.2:3b", file)
    add_model(ollama_store, "me/mine:latest", file)
    add_model(ollama_store, "some/repo:Q4_0", file, host="hf.co")
    catalog.copy("llama3.2:3b", "Mine")
    hub.requests.clear()

    [converted] = [name for name in listed() if name.startswith("tuned-") and name.endswith(":F16")]
    assert listed() == {
        "hf.co/owner/tiny-GGUF:Q8_0": "hub",
        "owner/tiny:latest": "hub",
        converted: "converted",
        "Llama3.2:3b": "ollama",
        "me/mine:latest": "ollama",
        "hf.co/some/repo:Q4_0": "ollama",
        "Mine:latest": "created",
    }
    for model in catalog.models():
        assert catalog.find(model.name.swapcase()) == catalog.find(model.name.removesuffix(":latest")) == model
        assert resolve(model.name) == model.path and model.size == sum(path.stat().st_size for path in model.files)
    assert len(catalog.find("owner/tiny-gguf:q8_0").files) == 2
    assert catalog.find("some/repo:q4_0").origin == catalog.find("registry.ollama.ai/library/llama3.2:3b").origin
    assert not hub.requests
    assert {row["name"]: row["origin"] for row in json.loads(invoke("list", "--json").stdout)} == listed()
    assert "Llama3.2:3b" in invoke("list").stdout


def test_a_name_is_never_a_path_and_finding_never_downloads(hub, file, ollama_store, monkeypatch):
    monkeypatch.chdir(file.parent)
    add_model(ollama_store, "gemma3:1b", file)
    for name in (str(file), file.name, "owner/tiny", "", ":", "a\0b", "x" * 100_000, "../ollama", "\ud800"):
        for function in (catalog.find, catalog.delete, lambda name: catalog.copy(name or "?", "copy")):
            with pytest.raises(catalog.NotFound) as refusal:
                function(name)
            assert len(str(refusal.value)) < 800
    with pytest.raises(Error, match="Did you mean gemma3:1b"):
        catalog.find("gemma3")
    with pytest.raises(Error, match=r"ollama pull llama3\.2.*ferrule pull owner/repo"):
        catalog.pull("llama3.2")
    assert catalog.pull("gemma3:1b").origin == "ollama"
    for name in ("../up", "/root", "a b", "", "a:b:c", "x" * 200):
        with pytest.raises(Error, match="not a valid model name"):
            catalog.copy("gemma3:1b", name)
    assert not hub.requests and file.exists()


def test_what_a_name_means_when_several_things_have_it(hub, file, ollama_store, monkeypatch):
    monkeypatch.chdir(file.parent)
    add_model(ollama_store, "mine:v1", file)
    add_model(ollama_store, "owner/tiny-GGUF:latest", file, host="hf.co")
    (file.parent / "mine").mkdir()
    assert resolve("mine:v1").is_relative_to(ollama_store)
    checkpoint_folder(file.parent / "mine")
    with pytest.raises(Error, match="Unknown file type"):
        resolve("mine:v1")

    assert resolve("owner/tiny-GGUF").is_relative_to(ollama_store) and not hub.requests
    invoke("convert", "owner/tiny-GGUF", "out.gguf")
    assert hub.downloaded == ["tiny-f16.gguf"]
    invoke("pull", "owner/tiny-GGUF:F16")
    invoke("rm", "owner/tiny-GGUF:F16")
    assert "hub" not in listed().values()


def test_records_without_names_are_listed_and_their_downloads_are_left(hub, home):
    paths = resolve("owner/tiny-GGUF"), resolve("owner/tiny:F16"), resolve("owner/tiny")
    shutil.rmtree(home / "receipts")
    for record in (home / "names").rglob("*.json"):
        record.write_text(json.dumps({"version": 1, "files": json.loads(record.read_text())["files"]}))
    names = "owner/tiny-gguf:Q4_K_M", "owner/tiny:F16", "owner/tiny:latest"
    assert {model.name: model.path for model in catalog.models()} == dict(zip(names, paths, strict=True))
    assert "no record of making" in invoke("rm", "owner/tiny-GGUF").stderr and paths[0].exists()
    assert catalog.delete("owner/tiny:F16") == [] and not paths[1].exists()


def test_pull_reports_progress_and_replaces_what_has_changed(hub, home):
    steps = []
    first = catalog.pull("owner/tiny-GGUF", lambda *step: steps.append(step))
    assert steps[-1] == ("pulling tiny-Q4_K_M.gguf", first.size, first.size)
    assert catalog.pull("owner/tiny-GGUF:latest").digest == first.digest
    hub.commit = "2" * 40  # a change to another file
    assert catalog.pull("owner/tiny-GGUF").path.exists() and len(hub.downloaded) == 1
    hub.commit = "3" * 40
    served = llama_shapes(hub.root / "owner/tiny-GGUF/tiny-Q4_K_M.gguf")
    assert catalog.pull("owner/tiny-GGUF").digest != first.digest
    assert resolve("owner/tiny-GGUF").read_bytes() == served.read_bytes()
    assert weights_in(home) == [served.stat().st_size]


def test_rm_frees_one_type_and_a_checkpoint_with_its_last_conversion(hub, home, tmp_path):
    invoke("pull", "owner/tiny-GGUF:F16")
    kept = weights_in(home)
    invoke("pull", "owner/tiny-GGUF:Q8_0", "owner/tiny:F16", "owner/tiny:Q8_0")
    invoke("rm", "owner/tiny-GGUF:Q8_0", "owner/tiny:F16")
    assert list(home.rglob("*.safetensors")) and set(listed()) == {"owner/tiny-GGUF:F16", "owner/tiny:Q8_0"}
    assert not invoke("rm", "OWNER/tiny:q8_0").stderr
    assert weights_in(home) == kept

    invoke("convert", "owner/tiny", tmp_path / "out.gguf")
    invoke("rm", "owner/tiny", "owner/tiny-GGUF:F16")
    assert not weights_in(home) and not list((home / "receipts").iterdir())


def test_files_that_another_program_fetched_or_links_to_are_kept(hub, home):
    def fetched_by_another(name):
        return huggingface_hub.hf_hub_download("owner/tiny-GGUF", name, cache_dir=home / "hub")

    before = fetched_by_another("tiny-f16.gguf")
    assert catalog.delete(catalog.pull("owner/tiny-GGUF:F16").name) == [type(home)(before)]

    catalog.pull("owner/tiny-GGUF")
    hub.commit = "2" * 40
    after = fetched_by_another("tiny-Q4_K_M.gguf")
    catalog.delete("owner/tiny-GGUF")
    assert not listed() and all(os.path.getsize(path) for path in (before, after))  # noqa: PTH202


def test_a_link_in_place_of_a_file_is_not_followed_to_delete(hub, file):
    for name in ("owner/tiny-GGUF", "owner/tiny"):
        (path := catalog.pull(name).path).unlink()
        path.symlink_to(file)
        catalog.delete(name)
        assert file.exists()


@pytest.mark.parametrize("source", ["owner/tiny-GGUF:Q8_0", "owner/tiny"])
def test_a_copy_outlives_its_source_and_takes_the_files_with_it(hub, home, source):
    expected = contents(catalog.pull(source).path)
    catalog.copy(source, "first")
    catalog.copy("first", "second")
    catalog.delete(source)
    catalog.delete("first")
    assert listed() == {"second:latest": "created"} and str(contents(resolve("second"))) == str(expected)
    catalog.delete("second")
    assert not weights_in(home)


def test_a_copy_outlives_a_change_to_the_folder_that_it_was_converted_from(tmp_path):
    checkpoint_folder(folder := tmp_path / "tuned")
    expected = resolve(folder).read_bytes()
    catalog.copy(next(iter(listed())), "kept")
    os.utime(folder / "config.json", (0, 0))
    resolve(folder)
    assert resolve("kept").read_bytes() == expected and len(listed()) == 2


def test_ollamas_store_is_never_changed(ollama_store, file):
    add_model(ollama_store, "base:latest", file, system="Be brief.", params={"top_k": 3, "stop": ["a"]}, license="MIT")
    before = snapshot(ollama_store)
    result = spawn("rm", "base")
    assert result.returncode == 1 and "`ollama rm base:latest`" in result.stderr

    tuned = catalog.create("base", source="base", parameters={"stop": ["b"], "num_predict": -1, "num_ctx": 8})
    assert listed() == {"base:latest": "created"} and tuned.path.is_relative_to(ollama_store)
    assert tuned.preset.options == {"top_k": 3, "stop": ["b"], "max_tokens": None}
    assert (tuned.preset.system, tuned.preset.licenses) == ("Be brief.", ["MIT"])
    assert contents(catalog.create("small", source="base", quantize="q4_0").path)[1]["blk.0.attn_q.weight"][0] == "Q4_0"
    invoke("rm", "base", "small")
    assert listed() == {"base:latest": "ollama"} and snapshot(ollama_store) == before

    catalog.copy("base", "orphan")
    shutil.rmtree(ollama_store)
    with pytest.raises(Error, match="may have gone with the model"):
        catalog.find("orphan")
    catalog.delete("orphan")


def test_a_model_of_ollamas_that_cannot_be_opened_says_why_and_hides_no_other(ollama_store, file, tmp_path):
    add_model(ollama_store, "good:latest", file)
    add_model(ollama_store, "big:cloud", None, config={"remote_host": "elsewhere"})
    add_model(ollama_store, "mlx:latest", None, tensor="data")
    add_model(ollama_store, "odd:latest", file, params=[1])
    add_model(ollama_store, "cut:latest", file).write_text('{"layers": [')
    add_model(ollama_store, "lost:latest", lost := sample_file(tmp_path / "lost.gguf"))
    (ollama_store / "blobs" / digest_of(lost.read_bytes()).replace(":", "-")).unlink()
    assert list(listed()) == ["good:latest"]
    for name, cause in {
        "big:cloud": "cloud",
        "mlx": "GGUF",
        "odd": "object",
        "cut": "pull cut",
        "lost": "No such",
    }.items():
        with pytest.raises(Error, match=cause):
            resolve(name)


def test_models_are_created_from_an_uploaded_file_shards_or_a_checkpoint(tmp_path, file):
    assert catalog.create("one", files=upload(file)).path.read_bytes() == file.read_bytes()
    with ferrule.gguf.open(file) as opened:
        shards = ferrule.gguf.write_shards(tmp_path / "part", opened.typed_metadata, opened.tensors, max_tensors=9)
    assert str(contents(catalog.create("merged", files=upload(*shards)).path)) == str(contents(file))
    checkpoint_folder(tmp_path / "tiny")
    files = upload(*(tmp_path / "tiny").iterdir())
    made = catalog.create("tiny", files=files, quantize="F16")
    assert made.path.read_bytes() == resolve(f"{tmp_path}/tiny:F16").read_bytes()

    catalog.create("tiny", source="one")
    assert not made.path.exists()


def test_what_cannot_be_created_leaves_the_old_model_and_nothing_else(tmp_path, file, home):
    def refused(message, **fields):
        with pytest.raises(Error, match=message):
            catalog.create("kept", **fields)

    kept, (digest,) = catalog.create("kept", files=(files := upload(file))), files.values()
    (text := tmp_path / "config.json").write_text("{}")
    with pytest.raises(Error, match="Send it again"):
        catalog.add_blob(digest, [b"other"])
    with pytest.raises(Error, match="not a digest"):
        catalog.has_blob("sha256:../../model.gguf")
    refused("one of the two")
    refused("Upload it first", files={"a.gguf": digest_of(b"")})
    refused("not the shards of one", files={"a.gguf": digest, "b.gguf": digest})
    refused("not a plain file name", files=upload(text) | {"../escaped": digest_of(b"{}")})
    refused("not a GGUF file", source="kept", adapters=upload(text))
    refused("Did you mean temperature", source="kept", parameters={"temprature": 1})
    refused("top_p must be", source="kept", parameters={"top_p": 7})
    refused("none of them empty", source="kept", parameters={"stop": [""]})
    refused("typical_p", source="kept", parameters={"typical_p": 0.5})
    refused("Unknown role", source="kept", messages=[{"role": "robot", "content": ""}])
    refused("Unknown file type", source="kept", quantize="Q9")
    assert catalog.models() == [kept] and len(list(blobs.folder().iterdir())) == 2


def test_old_uploads_are_pruned_unless_a_model_may_use_them(tmp_path, file, home, monkeypatch):
    kept, [unused] = catalog.create("kept", files=upload(file)), upload(sample_file(tmp_path / "a.gguf")).values()
    blobs.prune()
    assert catalog.has_blob(unused)
    monkeypatch.setattr(blobs, "_UNUSED_SECONDS", -1)
    (later := home / "models/later.json").write_text('{"version": 2}')
    blobs.prune()
    assert catalog.has_blob(unused)
    later.unlink()
    blobs.prune()
    assert not catalog.has_blob(unused) and kept.path.exists()


@pytest.mark.skipif(os.name == "nt", reason="st_ctime is the time of creation there")
def test_an_upload_that_a_client_was_told_of_is_not_pruned_before_its_create(file, monkeypatch):
    [digest] = upload(file).values()
    [path] = blobs.folder().iterdir()
    uploaded = path.stat()
    until(lambda: catalog.has_blob(digest) and path.stat().st_ctime > uploaded.st_ctime)
    monkeypatch.setattr(blobs.time, "time", lambda: uploaded.st_ctime + blobs._UNUSED_SECONDS + 1e-5)
    blobs.prune()
    assert path.stat().st_mtime_ns == uploaded.st_mtime_ns


def test_weights_stay_while_a_record_that_cannot_be_read_may_use_them(file):
    kept = catalog.create("first", files=upload(file))
    record = created.record_for(catalog.copy("first", "later").name)
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    assert catalog.delete("first") == [] and kept.path.exists()


def test_created_models_outlive_the_cache_by_default(tmp_path, file, monkeypatch):
    monkeypatch.delenv("FERRULE_HOME")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "cache")
    monkeypatch.setattr(platformdirs, "user_data_path", lambda *_, **__: tmp_path / "data")
    checkpoint_folder(tmp_path / "tuned")
    expected = resolve(tmp_path / "tuned").read_bytes()
    catalog.copy(next(iter(listed())), "copied")
    catalog.create("sent", files=upload(file), system="Arr.")
    shutil.rmtree(tmp_path / "cache")
    assert resolve("copied").read_bytes() == expected and catalog.find("sent").preset.system == "Arr."

    monkeypatch.setenv("FERRULE_HOME", str((tmp_path / "data").rename(tmp_path / "moved")))
    assert resolve("sent").read_bytes() == file.read_bytes()
    invoke("rm", "sent", "copied")
    assert not weights_in(tmp_path / "moved")


def test_a_conversion_keeps_its_name_when_its_checkpoint_is_fetched_again(hub, home):
    catalog.pull("owner/tiny:Q8_0")
    shutil.rmtree(home / "hub")
    catalog.pull("owner/tiny:F16")
    assert set(listed()) == {"owner/tiny:Q8_0", "owner/tiny:F16"}


def test_concurrent_copies_and_deletions_never_leave_a_name_without_its_file(file, home):
    catalog.create("m0", files=upload(file))

    def move(number):
        for step in range(12):
            for model in catalog.models()[:1]:
                try:
                    catalog.copy(model.name, f"m{number}-{step}")
                    catalog.delete(model.name)
                except catalog.NotFound:
                    pass

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(move, range(4)))
    assert 0 < len(listed()) == len(list(home.glob("models/*.json")))
    invoke("rm", *listed())
    assert not weights_in(home)
