"""Codecs in each file type, and checkpoints that are pickles."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from support.codecs import BUILDERS, voice
from support.command_line import invoke
from support.models import decibels

import ferrule
from ferrule.convert.torch_archive import read_archive


def through(codec):
    """Audio from fixed latents, and the latents of fixed audio."""
    frames = np.random.default_rng(0).uniform(0.5, 1, (20, codec.latent_width)).astype(np.float32)
    if codec.architecture in ("xcodec2", "neucodec"):
        return [codec.decode_latents(frames)]
    audio = voice(0.7, codec.sample_rate, codec.channels)
    return [codec.decode_latents(frames), codec.encode_latents(audio, codec.sample_rate)]


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in ("dac_24k", "neucodec", "moss_stereo")])
@pytest.mark.parametrize(("kind", "least"), [("F16", 45), ("BF16", 28), ("Q8_0", 22), ("Q6_K", 18)])
def test_each_type_is_near_f32_and_exact_on_its_own_weights(seeded, tmp_path, name, kind, least):
    folder, _, exact = seeded(name)
    invoke("convert", folder, tmp_path / "small.gguf", "--type", kind)
    invoke("convert", tmp_path / "small.gguf", tmp_path / "wide.gguf", "--type", "F32")
    with ferrule.Codec(tmp_path / "small.gguf") as small, ferrule.Codec(tmp_path / "wide.gguf", "reference") as wide:
        for original, stored, widened in zip(through(exact), through(small), through(wide), strict=True):
            assert decibels(original, stored) > least
            assert decibels(widened, stored) > 80


@pytest.mark.parametrize("name", ["mimi", "dac", "wavtokenizer"])
def test_the_lossy_mode_is_close_and_streams_exactly(seeded, name):
    model = f"{seeded(name).folder}:Q8_0"
    with ferrule.Codec(model) as plain, ferrule.Codec(model, lossy=True) as lossy:
        assert 20 < decibels(through(plain)[0], through(lossy)[0]) < 80
        array, decoder = np.arange(60).reshape(1, -1), lossy.decoder()
        pieces = [*map(decoder.push, np.split(array, [1, 2, 30], axis=1)), decoder.flush()]
        np.testing.assert_array_equal(np.concatenate(pieces), lossy.decode(array))


def test_a_later_layout_is_refused(seeded, tmp_path):
    with ferrule.gguf.open(seeded("dac").codec.path) as file:
        assert file.metadata["ferrule.codec_layout"] == 1
        ferrule.gguf.write(tmp_path / "next.gguf", file.typed_metadata | {"ferrule.codec_layout": 2}, file.tensors)
    with pytest.raises(ferrule.Error, match="Upgrade"):
        ferrule.Codec(tmp_path / "next.gguf")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mimi", {"pad_mode": "reflect"}, "pad_mode"),
        ("mimi", {"codebook_size": 65}, "shape"),
        ("mimi", {"num_hidden_layers": 1}, "no layer uses"),
        ("encodec", {"normalize": True}, "normalize"),
        ("snac", {"vq_strides": [4, 3, 1]}, "strides"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(seeded, tmp_path, name, change, message):
    folder = shutil.copytree(seeded(name).folder, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(ferrule.Error, match=message):
        ferrule.Codec(folder)


def test_pickled_tensors_read_as_torch_has_them(tmp_path):
    base = torch.arange(60.0).reshape(3, 4, 5)
    tensors = {"view": base.permute(2, 0, 1)[1:], "half": base.bfloat16(), "parameter": torch.nn.Parameter(base[1])}
    torch.save(tensors, tmp_path / "model.bin")
    for name, tensor in read_archive(tmp_path / "model.bin").items():
        np.testing.assert_array_equal(tensor.read(1, 3).astype(np.float32), tensors[name][1:3].detach().float())


def test_a_pickle_can_build_nothing_but_tensors(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": Maker()}, tmp_path / "model.bin")
    with pytest.raises(ferrule.Error, match="mkdir"):
        read_archive(tmp_path / "model.bin")
    assert not (tmp_path / "made").exists()


def test_a_pickle_that_is_cut_short_is_refused(tmp_path):
    torch.save({"weight": torch.zeros(1000)}, path := tmp_path / "model.bin")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ferrule.Error, match="download it again"):
        read_archive(path)
