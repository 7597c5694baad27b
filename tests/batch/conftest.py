import pytest
from support.batch import read_rows, write_rows
from support.codecs import mimi
from support.command_line import invoke

from ferrule.store.resolve import resolve


@pytest.fixture
def batch(small_model, tmp_path):
    """Runs rows from in.jsonl to out.jsonl, and gives the results. With None, the input is left as it is."""

    def run(rows, *options, model=small_model, output="out.jsonl"):
        if rows is not None:
            write_rows(tmp_path / "in.jsonl", rows)
        invoke("batch", model, tmp_path / "in.jsonl", tmp_path / output, "--threads=1", *options)
        return read_rows(tmp_path / output)

    return run


@pytest.fixture(scope="package")
def codec_file(tmp_path_factory):
    mimi(folder := tmp_path_factory.mktemp("mimi"))
    return resolve(f"{folder}:F32")
