"""How many steps a launch gets."""

import collections
import types

import pytest

from qwen3_jax.engine.pacing import Pacing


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
