import signal
import subprocess
import sys

import pytest
from support.command_line import invoke, spawn
from support.samples import checkpoint_folder, contents, importance_for, llama_shapes

from ferrule import Error

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture
def model(tmp_path):
    return llama_shapes(tmp_path / "a.gguf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def types(path):
    return {name.removesuffix(".weight"): kind for name, (kind, _, _) in contents(path)[1].items()}


def test_the_result_goes_to_stdout_and_the_rest_to_stderr(tmp_path, out):
    checkpoint_folder(tmp_path / "tiny")
    result = invoke("convert", tmp_path / "tiny", out, "--type", "q4_k")
    assert result.stdout.startswith(f"{out}: Q4_K - Medium, ") and result.stdout.endswith(" bits a weight\n")
    assert "Converting to Q4_K_M" in result.stderr and "fell back from Q4_K to Q5_0" in result.stderr


@pytest.mark.parametrize(("suffix", "expected"), [("", "Q8_0"), (":f16", "F16")])
def test_without_a_type_the_name_decides(tmp_path, out, suffix, expected):
    checkpoint_folder(tmp_path / "tiny")
    invoke("convert", f"{tmp_path / 'tiny'}{suffix}", out)
    assert types(out)["token_embd"] == expected


def test_overrides_apply_to_matrices_and_the_first_wins(model, out):
    invoke("convert", model, out, "--type=Q8_0", "--tensor-type=*.attn_q.*=bf16", "--tensor-type=blk.1.*=Q4_0")
    chosen = [types(out)[name] for name in ("blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_norm", "blk.0.attn_k")]
    assert chosen == ["BF16", "Q4_0", "F32", "Q8_0"]


def test_a_dry_run_lists_types_and_writes_nothing(model, out):
    imatrix = importance_for(model, model.with_name("imatrix.gguf"))
    text = " ".join(invoke("convert", model, out, "--type=IQ2_XXS", "--imatrix", imatrix, "--dry-run").stdout.split())
    assert "blk.0.attn_q.weight [2, 256] IQ2_XXS 132" in text and not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--type", "Q4KM"], "Did you mean Q4_K_M"),
        (["--type", "NVFP4"], "does not make them"),
        (["--type", "IQ1_S"], "--imatrix"),
        (["--imatrix", "absent.dat"], "absent.dat does not exist"),
        (["--tensor-type", "Q4_0"], "GLOB=TYPE"),
        (["--tensor-type", "attn_q=Q4_0"], "No weight matrix matches 'attn_q'"),
        (["--tensor-type", "*=Q4_K_M"], "Did you mean Q4_K"),
        (["--tensor-type", "*=I8"], "cannot be written as I8"),
    ],
)
def test_mistakes_write_nothing(model, out, options, message):
    with pytest.raises(Error, match=message):
        invoke("convert", model, out, *options)
    assert not out.exists()


def test_the_input_is_refused_as_output(model):
    before = model.read_bytes()
    with pytest.raises(Error, match="also an input"):
        invoke("convert", model, model, "--type", "F32")
    assert model.read_bytes() == before


SIGNALLED_HALFWAY = """
import os, signal, sys
from ferrule.cli.main import main
from ferrule.convert import conversion

def take_then_signal(*arguments, take=conversion._take, number=int(sys.argv.pop())):
    yield from take(*arguments)
    os.kill(os.getpid(), number)

signal.signal(signal.SIGINT, signal.default_int_handler)  # it is ignored in a shell's background jobs
conversion._take = take_then_signal
main()
"""


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_halfway_leaves_the_older_file(model, out, number):
    out.write_bytes(b"older")
    command = [sys.executable, "-c", SIGNALLED_HALFWAY, "convert", model, out, "--type=F32", str(int(number))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 128 + number and "Traceback" not in result.stderr
    assert out.read_bytes() == b"older" and set(out.parent.iterdir()) == {model, out}


@posix_only
def test_a_disk_that_fills_halfway_leaves_the_older_file(model, out):
    import resource

    out.write_bytes(b"older")
    limit = resource.RLIMIT_FSIZE, (20_000, 20_000)
    result = spawn("convert", model, out, "--type=F32", preexec_fn=lambda: resource.setrlimit(*limit))
    assert result.returncode == 1 and f"Error: {out} was not written" in result.stderr
    assert out.read_bytes() == b"older" and set(out.parent.iterdir()) == {model, out}
