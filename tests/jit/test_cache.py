import os
import re
import subprocess
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
from support.models import random_ids

import ferrule
from ferrule import jit
from ferrule.jit import compiler
from ferrule.jit.targets import TARGETS

JOB = "import ferrule; print(ferrule.quantize([[float(i) for i in range(32)]], 'Q8_0').tolist())"


def start(home):
    environment = os.environ | {"FERRULE_HOME": str(home)}
    return subprocess.Popen([sys.executable, "-c", JOB], env=environment, stdout=subprocess.PIPE, text=True)


def result(process):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return output


def test_a_shared_damaged_or_unwritable_cache_works(tmp_path):
    home = tmp_path / "кэш 缓存"
    first, second = start(home), start(home)
    expected = result(first)
    assert result(second) == expected
    entries = {path: (path.read_bytes(), path.stat().st_ino) for path in (home / "kernels").iterdir()}
    assert len(entries) == 3  # the encoder, and the pool's two
    assert result(start(home)) == expected
    assert all(path.stat().st_ino == inode for path, (_, inode) in entries.items())

    emptied, cut, flipped = entries
    emptied.write_bytes(b"")
    cut.write_bytes(entries[cut][0][:500])
    flipped.write_bytes(entries[flipped][0][:200] + b"\xcc" + entries[flipped][0][201:])
    assert result(start(home)) == expected
    assert all(path.read_bytes() == content for path, (content, _) in entries.items())

    assert result(start(emptied / "not a folder")) == expected


@pytest.fixture(scope="module")
def portable_kernels(small_model):
    """Those that running a model and quantizing ask for, on the generic target."""
    asked, address = {}, jit.Kernel.address

    def spy(kernel, target, **constants):
        asked[kernel, repr(constants)] = kernel, constants
        return address(kernel, target, **constants)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_CPU_TARGET", "generic")
        patch.setattr(jit.Kernel, "address", spy)
        ferrule.LLM(small_model).generate(random_ids(300), max_tokens=2)
        for kind in ("F16", "BF16", "Q4_K"):
            ferrule.quantize([[1.0] * 256], kind)
    return [*asked.values(), (jit.pool._follow, {})]


@pytest.mark.parametrize(
    ("name", "triple"),
    [
        *(
            ("generic", triple)
            for triple in ("x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc", "arm64-apple-darwin")
        ),
        *(("neon", triple) for triple in ("arm64-apple-darwin", "aarch64-pc-windows-msvc")),
    ],
)
def test_kernels_compile_for_other_systems_and_call_no_library(portable_kernels, name, triple, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(compiler, "_machine", compiler._new_machine)
    for kernel, constants in portable_kernels:
        if "method" in constants:
            constants = constants | {"method": replace(constants["method"], target=TARGETS[name])}
        assert not undefined_symbols(kernel.assembly(TARGETS[name], **constants)) - {"__chkstk"}, constants


def undefined_symbols(assembly):
    named = re.findall(
        r"(?m)^\s+(?:movabsq\s+\$|callq?\s+|bl\s+|adrp\s+\w+, )([A-Za-z_][\w.]*(?:@[0-9a-f]{8,})?)", assembly
    )
    return set(named) - set(re.findall(r"(?m)^([\w.@]+):", assembly))


@jit.kernel
def needs_a_library(item: jit.Value, x: jit.Floats):
    x[0] = x[0].intrinsic("sin")


def test_the_search_for_undefined_symbols_finds_one():
    assert {name.lstrip("_") for name in undefined_symbols(needs_a_library.assembly(TARGETS["generic"]))} == {"sinf"}
