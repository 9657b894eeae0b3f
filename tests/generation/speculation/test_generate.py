"""`generate(draft=)` as a user calls it."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.generation.speculation.draft import Text
from qwen3_jax.generation.speculation.draft_length import Acceptance, Costs
from qwen3_jax.generation.speculation.kinds.lookup import LookupDraft
from tests.generation.speculation import support

PROMPT = np.random.default_rng(0).integers(320, size=(1, 8), dtype=np.int32)


@pytest.mark.sample
@pytest.mark.parametrize(
    "kind", ["model", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("lookup", "dflash"))]
)
def test_it_runs_inside_a_jit_and_goes_on_from_a_cache(tiny_model, kind):
    draft = support.draft_of(kind, tiny_model)

    @jax.jit
    def generate(model, weights, tokens, cache):
        return qj.generate(model, tokens, cache=cache, max_new_tokens=60, draft=weights or draft)

    _, cache = qj.prefill(tiny_model, PROMPT[:, :1], tiny_model.init_cache(1, 256))
    result = generate(tiny_model, None if kind == "lookup" else draft, PROMPT[:, 1:], cache)
    np.testing.assert_array_equal(result.tokens, qj.generate(tiny_model, PROMPT, max_new_tokens=60).tokens)
    assert result.drafted_tokens[0] > 0
    assert result.cache.lengths[0] == 8 + 59


@pytest.mark.parametrize("draft_size", [300, pytest.param(384, marks=pytest.mark.slow)])
def test_embeddings_may_be_padded_to_different_sizes(tiny_model, make_model, draft_size):
    resized = {name: np.resize(tiny_model.params[name], (draft_size, 64)) for name in ("embedding", "head")}
    draft = qj.Decoder(make_model(vocab_size=draft_size).config, tiny_model.params | resized)
    prompt = np.int32([[319, *PROMPT[0, 1:]]])
    result = qj.generate(tiny_model, prompt, max_new_tokens=60, draft=draft)
    np.testing.assert_array_equal(result.tokens, qj.generate(tiny_model, prompt, max_new_tokens=60).tokens)
    assert result.accepted_tokens[0] > 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"window": 16}, "window"),
        ({"record": "mlp"}, "record"),
        ({"logits_fn": lambda logits, *_: logits}, "logits_fn"),
    ],
)
def test_what_cannot_speculate_says_so(tiny_model, options, reason):
    with pytest.warns(UserWarning, match=f"the draft is not used, as .*{reason}"):
        result = jax.eval_shape(lambda: qj.generate(tiny_model, PROMPT[:, :1], draft="lookup", **options))
    assert result.drafted_tokens.shape == (1,)


@pytest.mark.slow
def test_a_sharded_model_speculates(tmp_path, pytestconfig):
    flags = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-m", "tests.generation.speculation.two_devices", tmp_path / "model"]
    subprocess.run(command, env=os.environ | flags, cwd=pytestconfig.rootpath, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lookup", "model", "dflash"])
def test_64_bit_mode_changes_nothing(tiny_model, kind):
    draft, want = support.draft_of(kind, tiny_model), qj.generate(tiny_model, PROMPT, max_new_tokens=60).tokens
    with jax.enable_x64():
        np.testing.assert_array_equal(qj.generate(tiny_model, PROMPT, max_new_tokens=60, draft=draft).tokens, want)


@pytest.mark.slow
def test_nan_ends_a_row_no_later_than_without_a_draft_and_a_drafts_ends_nothing(tiny_model):
    def generate(model, draft):
        return qj.generate(model, PROMPT, max_new_tokens=60, draft=draft)

    plain = np.asarray(generate(tiny_model, None).tokens[0])
    lost = generate(tiny_model, support.with_head(tiny_model, lambda head: head * np.nan))
    np.testing.assert_array_equal(lost.tokens[0], plain)

    first = next(index for index in range(2, 60) if plain[index] not in [*plain[:index], *PROMPT[0]])
    embedding = tiny_model.params["embedding"].at[plain[first]].set(np.nan)
    damaged = tiny_model.with_params(tiny_model.params | {"embedding": embedding})
    want, got = generate(damaged, None), generate(damaged, tiny_model)
    assert (want.finish_reasons[0], want.lengths[0]) == (qj.FinishReason.NAN, first + 1)
    assert got.finish_reasons[0] == qj.FinishReason.NAN
    np.testing.assert_array_equal(got.tokens[0, : got.lengths[0]], plain[: got.lengths[0]])
    assert got.lengths[0] <= want.lengths[0]


def test_bad_drafts_are_refused(tiny_model, make_model):
    generate = functools.partial(qj.generate, tiny_model, PROMPT)
    other = jax.eval_shape(lambda: make_model(vocab_size=2048, num_layers=3))
    for options, message in [
        ({"draft": "Qwen/Qwen3-0.6B"}, "draft must be 'lookup', a Decoder, or what qj.load_draft gives"),
        ({"draft": "mtp"}, "For a checkpoint's own head"),
        ({"draft": other}, "another vocabulary: 2,048 ids, where the model has 320"),
        ({"draft": jax.eval_shape(support.dflash_for, other)}, "made for another target"),
        ({"draft": jax.eval_shape(lambda: make_model(has_head=False))}, "the draft has no lm_head"),
        ({"draft": "lookup", "draft_tokens": 0}, "draft_tokens must be a whole number"),
        ({"draft": "lookup", "draft_tokens": 64}, "draft_tokens must be at most 63"),
        ({"draft_tokens": 4}, "draft_tokens needs a draft"),
    ]:
        with pytest.raises(qj.Qwen3Error, match=message):
            generate(**options)


@jax.jit
def look_up(text):
    return LookupDraft().has_offer(text), LookupDraft().propose(None, None, None, text, None, None, 4)[0]


@pytest.mark.parametrize(
    ("text", "proposal"),
    [
        ("abcdefg ab", "cdef"),
        ("xab1234 yab5678 xab", "1234"),  # The longest match,
        ("ab1234 xab5678 yab", "5678"),  # and of those the latest.
        ("xyzabab", "abab"),
        ("aaa", "aaaa"),
        ("abcdefb", None),
        ("a", None),
    ],
)
def test_lookup_continues_what_was_said(text, proposal):
    padded = np.int32([list(text.ljust(32, "b").encode())])
    offers, tokens = look_up(Text(padded, np.int32([len(text)]), padded[:, len(text) - 1]))
    assert (bytes(tokens[0].tolist()).decode() if offers[0] else None) == proposal


def test_the_length_follows_what_is_accepted_down_to_none():
    costs = Costs(np.float32(1.25), np.float32(0.1))
    after = jax.jit(lambda acceptance, *counts: (acceptance.after(costs, 8, *counts), acceptance.best(costs, 8)[0]))

    def simulate(right):
        """For 1,000 tokens, of which that share is guessed: their cost in plain steps, and a draft's mean length."""
        acceptance, made, cost, counts, rng = Acceptance.first(1), 0, 0.0, [], np.random.default_rng(0)
        while made < 1000:
            count = int(after(acceptance, *np.int32([[0], [0], [made]]))[1][0])
            accepted = min(rng.geometric(1 - right) - 1, count)
            made += accepted + 1
            acceptance, _ = after(acceptance, *np.int32([[count], [accepted], [made]]))
            pause = max(min(int(acceptance.resumes_at[0]), 1000) - made, 0)
            made, cost, counts = made + pause, cost + costs.round + count * costs.token + pause, [*counts, count]
        return cost, np.mean(counts)

    (never, _), (half, short), (mostly, long) = map(simulate, (0, 0.5, 0.95))
    assert (never < 1030, half < 900, mostly < 330) == (True, True, True)
    assert short < 3.5 < 7 < long
