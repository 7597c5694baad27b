import itertools
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest
from support.command_line import PROGRAM, invoke
from support.families import generative

import ferrule
from ferrule.base.files import home
from ferrule.calibration import fitting, survey, workshop

ONE_THREAD = "--threads", 1


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    """Other tests' calibrations would delete these, and the reverse. Kernels stay where they are."""
    (home() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "kernels").symlink_to(home() / "kernels")
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path / "home"))


def kept(pattern):
    return sorted(home().glob(f"calibration/*/**/{pattern}"))


@pytest.fixture
def fresh(family, tmp_path):
    """A model on which nothing has been measured."""
    return lambda name="qwen2": shutil.copy(family(name), tmp_path / f"fresh{len(list(tmp_path.iterdir()))}.gguf")


@pytest.mark.parametrize(
    ("owner", "method", "calls"),
    [
        (survey.Survey, "_forward", 2),
        (survey, "_noise", 1),
        (survey.Tally, "result", 12),
        (fitting, "quantize_rows", 17),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_bytes(fresh, text, tmp_path, monkeypatch, owner, method, calls):
    options = "--type", "Q4_0", "--text", text, "--tokens", 1024, *ONE_THREAD
    model, usual, counter = fresh(), getattr(owner, method), itertools.count()
    failing = calls

    def counted(*arguments, **named):
        if next(counter) == failing:
            raise ferrule.Error("interrupted")
        return usual(*arguments, **named)

    monkeypatch.setattr(owner, method, counted)
    with pytest.raises(ferrule.Error, match="interrupted"):
        invoke("convert", model, resumed := tmp_path / "resumed.gguf", *options)
    assert not resumed.exists()
    failing, counter = None, itertools.count()
    invoke("convert", fresh(), whole := tmp_path / "whole.gguf", *options)  # another model's run takes nothing away
    invoke("imatrix", model, tmp_path / "imatrix.gguf", *options[2:])  # nor does another job on this one
    everything, counter = next(counter), itertools.count()
    invoke("convert", model, resumed, *options)
    assert resumed.read_bytes() == whole.read_bytes()
    assert next(counter) < everything or method == "_noise"  # a layer is the least that is kept
    assert not kept("*.weights") + kept("*.values") + kept("*.unfinished")


def test_a_killed_run_resumes_while_another_waits(fresh, text, tmp_path):
    model, options = fresh(), ("--type", "Q4_0", "--text", text, "--tokens", 4096, *ONE_THREAD)

    def start(name):
        command = [*PROGRAM, *map(str, ("convert", model, tmp_path / name, *options))]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    with start("killed.gguf") as first:
        while len(kept("*.weights")) < 3:
            assert first.poll() is None
            time.sleep(0.002)
        first.kill()
    assert not (tmp_path / "killed.gguf").exists()
    with start("killed.gguf") as again, start("beside.gguf") as beside:
        assert "Resuming" in again.communicate()[1]
        beside.communicate()
    invoke("convert", fresh(), tmp_path / "whole.gguf", *options)
    assert len({(tmp_path / f"{name}.gguf").read_bytes() for name in ("killed", "beside", "whole")}) == 1


def test_a_refusal_takes_nothing_and_leaves_nothing(fresh, text, tmp_path, tmp_path_factory):
    invoke("convert", fresh(), tmp_path / "out.gguf", "--text", text, "--tokens", 512, *ONE_THREAD)
    before, (checkpoint, _) = kept("*.*"), generative("qwen2", tmp_path_factory.getbasetemp())
    with pytest.raises(ferrule.Error, match="smallest types"):
        invoke("convert", checkpoint, tmp_path / "out.gguf", "--size", "4.5")
    assert before and kept("*.*") == before


def test_too_little_room_is_refused_before_the_work(fresh, text, tmp_path, monkeypatch):
    monkeypatch.setattr(workshop.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ferrule.Error, match="FERRULE_HOME"):
        invoke("convert", fresh(), tmp_path / "out.gguf", "--text", text)
    assert not kept("*.values")
