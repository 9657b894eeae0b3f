"""XLA records a loop whose condition launches nothing with no order among the other nodes of a CUDA graph."""

import dataclasses
import re

import jax
import pytest

from qwen3_jax.backends import Backend, compiler
from qwen3_jax.engine import program_cache, shapes
from tests.support import tune

BARE_CONDITION = r"cond \{\s*stablehlo.return"


@pytest.mark.parametrize("grammar", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_loop_of_the_engine_computes_its_condition(llm, monkeypatch, grammar):
    def lowered(function, *arguments, compiler_options=None, **options):
        programs.append(jax.jit(function, **options).lower(*arguments))
        return programs[-1]

    tune(monkeypatch, waits_at_branches=True)
    monkeypatch.setattr(program_cache, "compiled", lowered)
    served, programs = llm.with_draft(llm.model)._runtime.served(), []
    shape = dataclasses.replace(shapes.decode_shape(served, [], 1, 32), grammar=grammar)
    program_cache._prepare_decode(served, shape, [])()
    text = "".join(program.as_text() for program in programs)
    assert "stablehlo.while" in text and not re.search(BARE_CONDITION, text)

    bare = jax.jit(lambda flag: jax.lax.while_loop(lambda flag: flag, jax.numpy.logical_not, flag))
    assert re.search(BARE_CONDITION, bare.lower(True).as_text())


def test_a_users_loops_stay_on_the_host(monkeypatch):
    tune(monkeypatch, platform="gpu")
    ours, theirs = (compiler.beside_launches(Backend("pallas"), runs_user_code=each) for each in (False, True))
    assert "WHILE" in str(ours) and "WHILE" not in str(theirs)
