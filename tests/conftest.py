import os

import pytest
from hypothesis import settings

settings.register_profile("ferrule", derandomize=True, deadline=None, database=None)
settings.load_profile("ferrule")


@pytest.fixture(scope="session", autouse=True)
def ferrule_home(tmp_path_factory):
    """Tests leave the user's own cache alone. FERRULE_TEST_HOME keeps theirs from one run to the next."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_HOME", os.environ.get("FERRULE_TEST_HOME") or str(tmp_path_factory.mktemp("home")))
        yield
