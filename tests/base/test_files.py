import os
import time
from pathlib import Path

import pytest

from ferrule.base import files
from ferrule.base.files import UNUSED_SECONDS, cached

USED, UNUSED, FOREIGN, NEW = (letter * 32 for letter in "abcd")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path))
    return tmp_path / "kind"


def test_only_entries_that_have_long_gone_unused_are_deleted(folder):
    for key in (USED, UNUSED):
        cached("kind", key, key.encode)
    for name in (FOREIGN, "notes.txt"):
        (folder / name).write_text("the user's own")
    for path in folder.iterdir():
        os.utime(path, (time.time() - UNUSED_SECONDS - 60,) * 2)
    files._trim.cache_clear()  # as in a later process
    assert cached("kind", USED, pytest.fail) == USED.encode()
    cached("kind", NEW, bytes)
    assert {path.name for path in folder.iterdir()} == {USED, FOREIGN, "notes.txt", NEW}


def test_a_cache_that_is_read_only_is_still_read(folder, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    cached("kind", USED, USED.encode)
    monkeypatch.setattr(os, "utime", refuse)  # permissions would not stop root
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert cached("kind", USED, pytest.fail) == USED.encode()
    assert cached("kind", NEW, NEW.encode) == NEW.encode()
