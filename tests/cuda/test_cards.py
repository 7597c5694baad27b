"""What can be checked of a card without one: torch's and Triton's answers about it are stood in for."""

import os
from types import SimpleNamespace

import pytest
from support.cuda import kernels_of

import ferrule
from ferrule.graph import build
from ferrule.graph.nodes import Graph

triton, torch = pytest.importorskip("triton"), pytest.importorskip("torch")
from ferrule.backends.cuda import compiler
from ferrule.backends.cuda.compiler import A100, compile_kernels
from ferrule.backends.cuda.lowering.listing import Sizes
from ferrule.backends.cuda.machine import Card


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "_compiled", {})
    (only,) = kernels_of(Graph(build.part(build.floats("x", 8), 1, 4)), A100, Sizes(1, 1, 1, 1))
    return only


@pytest.fixture
def properties(monkeypatch):
    card = SimpleNamespace(major=8, minor=0, multi_processor_count=108, shared_memory_per_block_optin=163 << 10)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)


def test_two_cards_of_one_kind_never_share_a_loaded_kernel(kernel):
    first, second, again = (compile_kernels([kernel], A100, card)[kernel] for card in (0, 1, 0))
    assert first is again is not second and first.kernel == second.kernel


def test_a_damaged_or_unwritable_cache_works(kernel, tmp_path, monkeypatch):
    compile_kernels([kernel], A100)
    (entry,) = tmp_path.glob(f"triton/*/{kernel.name}.json")
    entry.write_text("{")
    assert compile_kernels([kernel], A100, 1)[kernel].kernel
    monkeypatch.setenv("FERRULE_HOME", str(entry / "not a folder"))
    assert compile_kernels([kernel], A100, 2)[kernel].kernel


def test_the_launcher_is_built_in_ferrules_folder_or_the_remedy_is_named(properties, monkeypatch):
    class Driver:
        @property
        def active(self):
            assert triton.knobs.cache.dir.startswith(os.environ["FERRULE_HOME"])
            raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.runtime, "driver", Driver())
    with pytest.raises(ferrule.Error, match=r"Failed to find C compiler.*python3-dev"):
        Card(0)


def test_gaps_in_torchs_blocks_are_not_free_memory(properties, monkeypatch):
    stats = {
        f"{name}_bytes.all.current": size for name, size in {"reserved": 60, "active": 32, "inactive_split": 8}.items()
    }
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=None))
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: stats)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1000))
    assert Card(0).free_memory() == 120
