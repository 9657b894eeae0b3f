"""The line that shows while a call waits for the compiler."""

import asyncio
import sys
import time

import pytest

from qwen3_jax.engine.core import EngineCore
from qwen3_jax.text.running import compiling_line


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.generate("a", max_new_tokens=2),
        lambda llm: asyncio.run(llm.agenerate("a", max_new_tokens=2)),
        lambda llm: list(llm.as_completed(["a"], max_new_tokens=2)),
    ],
)
def test_a_terminal_is_told_why_a_call_waits_and_the_line_is_cleared(llm, call, monkeypatch, capsys):
    step, shown, deadline = EngineCore.step, [], time.monotonic() + 20

    def compiling_until_that_is_said(core):
        if not any(shown):
            shown.append(capsys.readouterr().err)
        return (any(shown) or time.monotonic() > deadline) and step(core)

    monkeypatch.setattr(compiling_line, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(EngineCore, "step", compiling_until_that_is_said)
    call(llm)
    text = "".join(shown) + capsys.readouterr().err
    assert "Compiling" in text and text.endswith(" \r")
