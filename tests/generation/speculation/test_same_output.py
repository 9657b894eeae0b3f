"""With any draft, the tokens and the cache are those of plain decoding."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.generation import loop
from qwen3_jax.generation.sampling_params import SamplingParams, TableWidths, sampling_batch
from qwen3_jax.generation.speculation.draft_length import Costs
from tests.conftest import TINY
from tests.generation.speculation import support
from tests.model.family import shapes

NEW, CAPACITY, WIDTH = 40, 64, 4
TOKENS, LENGTHS = np.random.default_rng(0).integers(320, size=(3, 8), dtype=np.int32), np.int32([8, 3, 6])
TARGETS = {
    "dense": (TINY, {}, {}),
    "hybrid": (
        dataclasses.replace(
            shapes.HYBRID,
            experts=None,
            num_layers=2,
            delta_net=dataclasses.replace(shapes.HYBRID.delta_net, layers=(0,)),
        ),
        {},
        {},
    ),
    "hybrid with experts": (shapes.HYBRID, {}, {}),
    "experts": (shapes.EXPERTS, {}, {}),
    "classic": (shapes.CLASSIC, {}, {}),
    "sliding": (dataclasses.replace(TINY, sliding_window=5, sliding_layers=(1,)), {}, {}),
    "int4 with an int8 cache": (TINY, {"quantize": "int4"}, {"kv_dtype": "int8"}),
}
QUICK = {("dense", "lookup"), ("dense", "model"), ("dense", "dflash"), ("hybrid", "model")}
CASES = [
    pytest.param(target, kind, marks=() if (target, kind) in QUICK else pytest.mark.slow)
    for target in TARGETS
    for kind in ("lookup", "model", "dflash")
] + [
    pytest.param(*case, marks=pytest.mark.slow)
    for case in [
        ("hybrid", "mtp"),
        ("hybrid with experts", "mtp"),
        ("int4 with an int8 cache", "dspark"),
        ("hybrid", "dflash2"),
    ]
]


@functools.cache
def model_of(target):
    return qj.random_model(TARGETS[target][0], dtype="float32", **TARGETS[target][1])


def start(target, draft=None, rows=None):
    """Each row has a penalty, without which a random model soon repeats one token."""
    rows = rows or [{}] * 3
    usual = {"sampling": qj.Sampling(frequency_penalty=0.5), "max_new_tokens": NEW}
    options = {"draft": draft, "draft_tokens": WIDTH} if draft is not None else {}
    params = sampling_batch([SamplingParams(**usual | {"logprobs": 2} | row) for row in rows], TableWidths())
    options |= {"capacity": CAPACITY, "logprobs": 2, **TARGETS[target][2]}
    run = loop.start(model_of(target), TOKENS, LENGTHS, max_new_tokens=1, **options)
    # A row's own limit may lie beyond the capacity, which `start` would refuse.
    output = jax.tree.map(lambda leaf: leaf if leaf.ndim == 1 else np.repeat(leaf, CAPACITY, axis=1), run.output)
    return dataclasses.replace(run, params=params, state=dataclasses.replace(run.state, output=output))


def both(target, draft, wrong, rows=None, costs=support.FREE):
    """Checks a run against the plain one, and gives its output. With `wrong` as None, the draft is left to itself."""
    model = model_of(target)
    plain = loop.advance(model, start(target, rows=rows))
    answer = plain_answer(target)
    script = support.script_of(TOKENS, LENGTHS, answer, wrong or 0, 320)
    script = np.full_like(script, -1) if wrong is None else script
    run = loop.advance(model, support.prompted(start(target, draft, rows), script, costs))
    # A key that lies between two levels of an int8 cache may be rounded to either.
    support.assert_same_run(run, plain, tolerance=0.01 if run.cache.kv.quantized else 1e-4)
    return jax.device_get(run.output)


@functools.cache
def plain_answer(target):
    return np.asarray(loop.advance(model_of(target), start(target, rows=[{"max_new_tokens": 99}] * 3)).output.tokens)


@pytest.mark.parametrize(("target", "kind"), CASES)
def test_greedy_output_and_cache_are_those_of_plain_decoding(target, kind):
    draft = support.draft_of(kind, model_of(target))
    always, sometimes, never = (both(target, draft, wrong) for wrong in (0, 0.3, 1))
    assert (always.accepted_tokens == always.drafted_tokens).all()
    assert (always.accepted_tokens == 32).all()  # 8 rounds of 4 + 1.
    assert ((sometimes.accepted_tokens > 0) & (sometimes.accepted_tokens < sometimes.drafted_tokens)).all()
    assert (never.accepted_tokens == 0).all()
    assert (never.drafted_tokens > 3 * NEW).all()
    both(target, draft, wrong=None)
    both(target, draft, wrong=0.6, costs=None)

    # Rounds give tokens 0 to 4, 5 to 9 and so on. Each row ends in the middle of one.
    answer = plain_answer(target)
    end = next(index for index in (7, 8, 12, 13) if answer[0, index] not in answer[0, :index])
    rows = [{"end_tokens": frozenset([int(answer[0, end])])}, {"max_new_tokens": 13}, {"max_new_tokens": 99}]
    for wrong in (0, 0.3):
        output = both(target, draft, wrong, rows)
        assert output.lengths.tolist() == [end + 1, 13, CAPACITY - 6 + 1]
        assert output.finish_reasons.tolist() == [
            qj.FinishReason.STOP,
            qj.FinishReason.LENGTH,
            qj.FinishReason.CACHE_FULL,
        ]


@pytest.mark.parametrize("target", ["dense", "hybrid"])
def test_a_small_model_keeps_its_own_cache_right(target):
    model = model_of(target)
    itself = both(target, model, wrong=None)
    assert (itself.accepted_tokens == 32).all()
    assert (both(target, support.with_head(model, np.negative), wrong=None).accepted_tokens == 0).all()

    # After each wrong token and each pause, it must guess as it would with the text read afresh.
    draft, answer = support.blurred(model), plain_answer(target)[:, :NEW]
    output = both(target, draft, wrong=None)
    text = np.concatenate([TOKENS[0], answer[0]])
    logits = np.asarray(draft(text[None]))[0, 7:-1]
    right = [(logits[i] - 0.5 * np.bincount(answer[0, :i], minlength=320)).argmax() == answer[0, i] for i in range(NEW)]
    made, accepted = 0, 0
    while made < NEW - 1:
        run = [*right[made : min(made + WIDTH, NEW - 1)], False].index(False)
        made, accepted = made + run + 1, accepted + run
    assert 0 < output.accepted_tokens[0] == accepted < 32


def test_a_draft_that_is_never_right_is_soon_hardly_asked():
    output = both("dense", model_of("dense"), wrong=1, costs=Costs(np.float32(1.8), np.float32(0.2)))
    assert (output.drafted_tokens < NEW // 2).all()


def test_launches_of_a_few_steps_give_the_same():
    model = model_of("dense")
    script = support.script_of(TOKENS, LENGTHS, plain_answer("dense"), 0.3, 320)
    run = support.prompted(start("dense", model), script, costs=None)
    while run.state.running.any():
        before, run = np.asarray(run.output.lengths), loop.advance(model, run, 3)
        assert 0 < (np.asarray(run.output.lengths) - before).max() <= 3 + WIDTH
    support.assert_same_run(run, loop.advance(model, start("dense")))


@pytest.mark.parametrize("kind", ["model", pytest.param("lookup", marks=pytest.mark.slow)])
def test_rounds_do_not_depend_on_where_launches_end(kind):
    """A clock decides that, and in 16 bits a round rounds otherwise than plain steps do."""
    model, costs = model_of("dense"), Costs(np.float32(1.8), np.float32(0.2))
    script = support.script_of(TOKENS, LENGTHS, plain_answer("dense"), 0.5, 320)

    def drafted(steps):
        run = support.prompted(start("dense", support.draft_of(kind, model)), script, costs)
        run = dataclasses.replace(run, burst=4)
        while run.state.running.any():
            run = loop.advance(model, run, steps)
        return np.stack([run.output.drafted_tokens, run.output.accepted_tokens])

    unbroken = drafted(CAPACITY)
    assert unbroken.all()
    for steps in (1, 2, 3, 5, 7):
        np.testing.assert_array_equal(drafted(steps), unbroken)
