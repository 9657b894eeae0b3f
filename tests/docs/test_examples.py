"""Every example runs as it is written: each page in a new process, in a folder that stands for a reader's clone.

Only the checkpoints are swapped. A folder wins over the hub id that it spells, so each is a copy of one toy.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import qwen3_jax as qj
from tests import smollm2
from tests.docs.pages import PAGES, ROOT, blocks, name_of
from tests.text import toy

pytestmark = pytest.mark.examples

CHECKPOINTS = [f"Qwen/Qwen3-{name}" for name in ("0.6B", "8B", "8B-AWQ", "8B-FP8", "32B", "Reranker-0.6B")]
CHECKPOINTS += ["Qwen/Qwen3.5-27B", smollm2.HUB_ID, "models/my-qwen", "qwen3-8b"]
# A mesh can split it four ways.
TOY = qj.ModelConfig(vocab_size=320, hidden_size=32, mlp_size=64, num_layers=2, num_heads=4, num_kv_heads=4, head_dim=8)
_SECONDS = 300


def script_of(page):
    script = ""
    for block in blocks(page, "python"):
        if block.can_run:  # At its place in the page, so that a traceback has the page's line numbers.
            script += "\n" * (block.lines_before - script.count("\n")) + block.code
    return script


def commands_of(page):
    """Those that install, test or benchmark the project are left to `.ci/run`, or to a GPU."""
    lines = "".join(block.code for block in blocks(page, "sh") if block.can_run).replace("\\\n", "").splitlines()
    return [line for line in lines if re.search(r"\b(qwen3-jax|curl) ", line) and "pip install" not in line]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = qj.save(qj.random_model(TOY, dtype="float32"), tmp_path_factory.mktemp("toy"), to="safetensors")
    # Random weights might never end a turn.
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": toy.END, "max_new_tokens": 32}))
    return toy.write_tokenizer(folder)


@pytest.fixture
def clone(page, checkpoint, tmp_path):
    """The keywords of `Popen` for a process there. It is also the home directory."""
    for name in CHECKPOINTS:
        shutil.copytree(checkpoint, tmp_path / name)
    shutil.copy(ROOT / "tests/checkpoint/gguf/stored/qwen3.gguf", tmp_path / "Qwen/Qwen3-8B-GGUF:Q4_K_M")
    for name in ("README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    command = tmp_path / ".venv/bin/qwen3-jax"
    command.parent.mkdir(parents=True)
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m qwen3_jax "$@"\n')
    command.chmod(0o755)
    (tmp_path / ".curlrc").write_text('fail-with-body\nnoproxy = "*"\n')
    environment = os.environ | {
        "HOME": str(tmp_path),
        "PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
        # The pages share most of their programs.
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(checkpoint.parent / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if asked_for := re.search(r"`XLA_FLAGS=(\S+)`", page.read_text(encoding="utf-8")):
        environment["XLA_FLAGS"] = f"{environment.get('XLA_FLAGS', '')} {asked_for[1]}".strip()
    return {"cwd": tmp_path, "env": environment, "stdin": subprocess.DEVNULL}


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=name_of)
def test_a_pages_python_runs(page, clone):
    (clone["cwd"] / "page.py").write_text(script_of(page), encoding="utf-8")
    subprocess.run([sys.executable, "page.py"], check=True, timeout=_SECONDS, **clone)


@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=name_of)
def test_a_pages_commands_run(page, clone):
    with contextlib.ExitStack() as servers:
        for command in commands_of(page):
            if "qwen3-jax serve" in command:
                servers.enter_context(serving(command, clone))
            else:
                subprocess.run(["bash", "-o", "pipefail", "-c", command], check=True, timeout=_SECONDS, **clone)


@contextlib.contextmanager
def serving(command, clone):
    """Fails if the port is taken, so the page's requests reach no other server."""
    with subprocess.Popen(["bash", "-c", f"exec {command}"], stderr=subprocess.PIPE, text=True, **clone) as server:
        try:
            said = []
            for line in server.stderr:
                said.append(line)
                if line.startswith("Serving "):
                    break
            else:
                pytest.fail("".join(said))
            yield
        finally:
            server.kill()
