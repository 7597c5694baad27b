import subprocess
from pathlib import Path

import pytest
from support.command_line import PROGRAM
from support.samples import checkpoint_folder, contents, sample_file

from ferrule import Error
from ferrule.store.resolve import resolve


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path / "дом и 家"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "дом и 家"


@pytest.fixture
def folder(tmp_path):
    checkpoint_folder(tmp_path / "my 模型")
    return tmp_path / "my 模型"


def test_a_file_is_itself_even_if_it_looks_like_a_repository(tmp_path):
    (tmp_path / "owner").mkdir()
    sample_file(tmp_path / "owner" / "repo")
    assert resolve("owner/repo") == resolve(Path("owner/repo")) == Path("owner/repo")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("models/smal.gguf", r"smal\.gguf does not exist\. Did you mean models.small\.gguf"),
        ("absent/small.GGUF", "does not exist"),
        ("./models/absent", "does not exist"),
        ("a/b/c", "does not exist"),
        ("llama3", "does not exist.*owner/repo"),
        ("x" * 5000, "does not exist"),
        ("~nobody-at-all/a.gguf", "does not exist"),
        (Path("models/absent"), "does not exist"),
        ("models/small.gguf:Q4_0", "takes no :Q4_0"),
        ("models", r"no config\.json.*models.small\.gguf"),
        ("", "not by ''"),
        (None, "not by None"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistaken_names_are_explained_without_the_hub(tmp_path, name, message):
    (tmp_path / "models").mkdir()
    sample_file(tmp_path / "models" / "small.gguf")
    with pytest.raises(Error, match=message):
        resolve(name)


def test_a_checkpoint_is_converted_once_for_each_type(folder, home, capfd):
    eight, half = resolve(folder), resolve(f"{folder}:f16")
    assert "Converting" in capfd.readouterr().err
    assert [contents(path)[1]["token_embd.weight"][0] for path in (eight, half)] == ["Q8_0", "F16"]
    assert eight.is_relative_to(home)
    (folder / "notes.txt").write_text("no part of the model")
    assert (resolve(folder.name), resolve(f"{folder}:F16")) == (eight, half)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(Error, match="Did you mean Q4_K_M"):
        resolve(f"{folder}:Q4_KM")


def test_a_changed_checkpoint_replaces_its_conversion(folder):
    old = resolve(folder)
    weights = contents(old)[1]
    (left_by_a_killed_process := old.with_name(".00.partial")).touch()
    checkpoint_folder(folder, seed=1)
    assert contents(resolve(folder))[1] != weights
    assert not old.exists() and not left_by_a_killed_process.exists()


def test_two_processes_convert_once(folder, home):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*PROGRAM, "inspect", folder, "--json"], **pipes) for _ in range(2)]
    (first, first_log), (second, second_log) = (process.communicate(timeout=120) for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first == second
    assert (first_log + second_log).count("Converting") == len(list(home.rglob("*.gguf"))) == 1


def test_a_home_that_cannot_be_written_names_the_remedy(folder, home):
    home.write_text("a file where a folder should be")
    with pytest.raises(Error, match="FERRULE_HOME"):
        resolve(folder)
