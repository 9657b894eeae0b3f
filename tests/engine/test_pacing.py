"""How many steps a launch gets, and what else keeps the device from waiting for the host."""

import collections
import sys
import types

import pytest

import qwen3_jax as qj
from qwen3_jax.engine.pacing import Pacing
from qwen3_jax.engine.threads import short_turns
from tests.engine.support import noting_launches, wait_for_the_compiler, with_steps
from tests.support import tune


class Stream:
    generated, streaming = 1, True

    def __init__(self, group):
        self.group = group


@pytest.mark.parametrize(
    ("grammar", "streams", "others", "steps"),
    [(False, 16, 0, 2), (True, 16, 0, 6), (True, 1, 15, 2), (False, 250, 0, 20), (True, 250, 0, 24)],
)
def test_a_grammar_adds_20_ms_unless_other_batches_wait_for_their_turn(grammar, streams, others, steps):
    pacing, shape = Pacing(serving=True), types.SimpleNamespace(rows=256, grammar=grammar, burst=1)
    pacing._step_seconds[256, grammar] = 0.005
    own = [Stream("own") for _ in range(streams)]
    scheduler = types.SimpleNamespace(running=own + [Stream("other")] * others, waiting={})
    assert pacing.steps(shape, own, collections.Counter(), scheduler) == steps


@pytest.mark.parametrize(("fitting", "steps"), [(1, 1), (2, 2), (3, 4), (5, 4), (7, 8)])
def test_a_launch_has_the_nearest_number_of_whole_bursts(fitting, steps):
    pacing, shape, own = Pacing(serving=True), types.SimpleNamespace(rows=8, grammar=False, burst=4), [Stream("own")]
    pacing._step_seconds[8, False] = 0.01 / fitting
    assert pacing.steps(shape, own, collections.Counter(), types.SimpleNamespace(running=own, waiting={})) == steps


@pytest.mark.parametrize(("ending", "expected"), [(1, "pdpdpdp"), (4, "pppdp")])
def test_a_calls_rows_decode_between_its_chunks_only_while_few_prompts_are_left(
    toy_folder, monkeypatch, ending, expected
):
    tune(monkeypatch, batch_sizes=(8,), chunk_sizes=((4, 16),))
    with_steps(monkeypatch, lambda: 1)
    llm = qj.load(toy_folder, dtype="float32", prefix_cache=False)
    requests = [qj.Request([1], max_new_tokens=3 if row < ending else 40) for row in range(8)]
    requests += [qj.Request([2] * (256 // ending), max_new_tokens=1)] * ending
    launches = noting_launches(monkeypatch)
    for _ in range(2):  # The second does not wait for the compiler.
        wait_for_the_compiler()
        launches.clear()
        llm.generate(requests, ignore_eos=True)
    kinds = "".join("d" if launch.steps else "p" for launch in launches)
    assert kinds.lstrip("p").strip("d") == expected


def test_turns_stay_short_until_the_last_thread_that_asked_has_left():
    wait_for_the_compiler()
    usual, first, second = sys.getswitchinterval(), short_turns(), short_turns()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    meanwhile = sys.getswitchinterval()
    second.__exit__(None, None, None)
    assert meanwhile < 0.0001 < usual == sys.getswitchinterval()
