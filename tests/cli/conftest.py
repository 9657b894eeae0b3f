import io
import sys

import pytest

import qwen3_jax as qj
from qwen3_jax.cli import main
from tests.text import toy


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return toy.write_checkpoint(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def llm(folder):
    return qj.load(folder, dtype="float32")


@pytest.fixture
def run(folder, capsys, monkeypatch):
    def run(command, *arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", None if stdin is None else io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit:
            main([command, "--model", str(folder), "--dtype", "float32", *map(str, arguments)])
        output = capsys.readouterr()
        assert exit.value.code == status, output.err
        return output

    return run
