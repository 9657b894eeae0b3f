import pytest

from tests.serve.support import running
from tests.text.common import llm, toy_folder  # noqa: F401


@pytest.fixture(scope="session")
def server(llm):  # noqa: F811
    with running(llm) as server:
        yield server
