import pytest

from support.corpus import copy_cases, replayed


@pytest.fixture(scope="session")
def copies(tmp_path_factory):
    return copy_cases(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def replay_output(copies):
    """All the cases, from one `replay`."""
    return replayed(copies)
