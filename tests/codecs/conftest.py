import functools
from typing import NamedTuple

import pytest
from support.codecs import BUILDERS, Reference

import ferrule


class Seeded(NamedTuple):
    folder: object
    reference: Reference
    codec: ferrule.Codec  # in F32


@pytest.fixture(scope="session")
def seeded(tmp_path_factory, ferrule_home):
    """From a name in BUILDERS to that codec, made once."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        reference = BUILDERS[name](folder)
        return Seeded(folder, reference, ferrule.Codec(f"{folder}:F32"))

    return make
