from pathlib import Path

import pytest
from support.command_line import invoke
from support.peer import run_llama_cpp
from support.samples import contents, llama_shapes, sample_file

import ferrule.gguf
from ferrule import Error
from ferrule.cli.arguments import byte_count


def split(model, stem, *options):
    return [Path(line) for line in invoke("split", model, stem, *options).stdout.splitlines()]


@pytest.fixture
def shards(tmp_path):
    return split(sample_file(tmp_path / "a.gguf"), tmp_path / "part", "--max-tensors", 2)


@pytest.mark.parametrize("alignment", [None, 64])
def test_merging_undoes_splitting(tmp_path, alignment):
    model = sample_file(tmp_path / "a.gguf", alignment=alignment)
    shards = split(model, tmp_path / "part.gguf", "--max-tensors", 3)
    assert [path.name for path in shards] == ["part-00001-of-00002.gguf", "part-00002-of-00002.gguf"]
    assert contents(shards[0])[1] | contents(shards[1])[1] == contents(model)[1]
    invoke("merge", shards[0], tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == model.read_bytes()


def test_the_size_limit_counts_the_whole_file(tmp_path):
    sizes = [
        path.stat().st_size for path in split(llama_shapes(tmp_path / "a.gguf"), tmp_path / "b", "--max-size", "5K")
    ]
    assert max(sizes) <= 5000 and min(sizes[:-1]) > 5000 - 1200


def test_shards_are_those_of_llama_gguf_split(tmp_path):
    model = llama_shapes(tmp_path / "a.gguf")
    ours = split(model, tmp_path / "ours", "--max-tensors", 7)
    run_llama_cpp("llama-gguf-split", "--split-max-tensors", 7, model, tmp_path / "theirs")
    assert list(map(contents, ours)) == list(map(contents, sorted(tmp_path.glob("theirs-*"))))

    run_llama_cpp("llama-gguf-split", "--merge", ours[0], tmp_path / "merged.gguf")
    run_llama_cpp("llama-gguf-split", "--no-tensor-first-split", model, tmp_path / "headed")
    for first in ("merged.gguf", "headed-00001-of-00002.gguf"):
        invoke("merge", tmp_path / first, tmp_path / "b.gguf")
        assert (tmp_path / "b.gguf").read_bytes() == model.read_bytes()


def test_an_absent_or_renamed_shard_is_named(shards):
    with pytest.raises(Error, match=r"Name the first one: .*part-00001-of-00002"):
        ferrule.gguf.open(shards[1])
    shards[1].rename(shards[1].with_name("other.gguf"))
    with pytest.raises(Error, match=r"part-00002-of-00002\.gguf is missing"):
        ferrule.gguf.open(shards[0])
    with pytest.raises(Error, match=r"Name them model-00001-of-00002\.gguf to model-00002-of-00002\.gguf"):
        ferrule.gguf.open(shards[0].rename(shards[0].with_name("model.gguf")))


def test_a_shard_of_another_model_is_refused(shards, tmp_path):
    split(llama_shapes(tmp_path / "b.gguf"), tmp_path / "b", "--max-tensors", 9)[1].replace(shards[1])
    with pytest.raises(Error, match="is not shard 2 of the model"):
        ferrule.gguf.open(shards[0])
    shards[1].write_bytes(shards[0].read_bytes())
    with pytest.raises(Error, match="appears twice"):
        ferrule.gguf.open(shards[0])


def test_no_shard_can_be_the_output(shards, tmp_path):
    with pytest.raises(Error, match="also an input"):
        invoke("merge", shards[0], shards[1])
    with pytest.raises(Error, match="also an input"):
        split(shards[0], tmp_path / "part", "--max-tensors", 3)


def test_sizes_as_people_write_them():
    sizes = [byte_count(text) for text in ("123", "500M", "1.5 GB", "2gib", "4k")]
    assert sizes == [123, 500_000_000, 1_500_000_000, 2 << 30, 4000]
    for text in ("", "0", "-1G", "1,5G", "big"):
        with pytest.raises(Error, match="not a size"):
            byte_count(text)
