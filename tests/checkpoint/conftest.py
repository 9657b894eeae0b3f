import pytest

import qwen3_jax as qj
from tests.checkpoint import support


@pytest.fixture
def tied(tmp_path):
    """A copy of a tied checkpoint in one file."""
    return support.copy(support.TIED, tmp_path / "tied")


@pytest.fixture
def untied(tmp_path):
    """A copy of an untied checkpoint in several shards."""
    return support.copy(support.UNTIED, tmp_path / "untied")


@pytest.fixture(scope="session")
def tied_model():
    return qj.load_model(support.TIED, "float32")


@pytest.fixture(scope="session")
def untied_model():
    return qj.load_model(support.UNTIED, "float32")


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    return qj.convert(support.TIED, tmp_path_factory.mktemp("converted") / "orbax")


@pytest.fixture
def orbax(converted, tmp_path):
    """A copy of the tied checkpoint, in the Orbax format."""
    return support.copy(converted, tmp_path / "orbax")
