"""A draft behind `LLM`: requests, streams and chats give what they give without one."""

import gc
import json
import shutil
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import qwen3_jax as qj
from qwen3_jax.cache import pool
from qwen3_jax.checkpoint.tensors import placement
from qwen3_jax.engine import namespace_of
from qwen3_jax.generation.speculation.draft import DraftCache
from qwen3_jax.text.loading import Unloaded
from qwen3_jax.text.options.loading import LoadOptions
from tests.checkpoint import support as checkpoints
from tests.engine.support import mixed_requests, noting_launches, wait_until_idle, with_steps
from tests.generation.speculation import reference, support
from tests.support import tune
from tests.text import toy
from tests.text.grammar.support import leaning

OPTIONS = {"max_new_tokens": 40, "frequency_penalty": 0.5, "ignore_eos": True}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def drafting(toy_folder):
    """The toy as its own draft."""
    return qj.load(toy_folder, dtype="float32", draft=toy_folder)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid") / "model"
    plain = qj.load_model(reference.TARGET.parent / "qwen3_5_moe", "float32")
    config = qj.ModelConfig(**vars(plain.config) | {"vocab_size": 320, "max_context": 512})
    qj.save(qj.random_model(config, dtype="float32"), folder, to="safetensors")
    return qj.load(toy.write_tokenizer(folder), dtype="float32")


def assert_pages_are_whole(llm, tokens, state=None):
    """The draft's part of the pages in which the prefix cache has all but the last of these."""
    wait_until_idle(llm)
    core, served = llm._runtime.engine._core, llm._runtime.served()
    pages, length = core.scheduler.pages.prefixes.find(namespace_of(served, None, ""), tokens[:-1])
    assert length == len(tokens) - 1
    row = core.runner._submit(lambda: pool.pages_to_row(core.runner._pool.draft, pages)).result()
    support.assert_has_read(DraftCache(row, state), llm.model, served.draft, tokens)


def test_a_stream_ends_at_a_stop_string_in_the_middle_of_a_block(llm, drafting):
    plain, whole = (each.generate("Once", **OPTIONS) for each in (llm, drafting))
    assert (whole.tokens, plain.drafted_tokens) == (plain.tokens, 0)
    assert whole.accepted_tokens == whole.drafted_tokens == 32

    # Rounds give five tokens each, so the text of the first thirteen ends inside the third.
    stop = llm.generate("Once", **OPTIONS | {"max_new_tokens": 13}).text[-3:]
    stream, want = drafting.stream("Once", stop=stop, **OPTIONS), llm.generate("Once", stop=stop, **OPTIONS)
    assert ("".join(stream), stream.result.tokens, stream.result.finish_reason) == (want.text, want.tokens, "stop")
    assert len(want.tokens) % 5


def test_a_draft_stays_right_after_a_cached_beginning(drafting):
    for prompt in ("A long beginning, and one end", "A long beginning, with another"):
        result = drafting.generate(prompt, **OPTIONS)
        assert result.accepted_tokens == result.drafted_tokens == 32
    assert result.cached_tokens == len("A long beginning, ")


@slow
@pytest.mark.parametrize(
    ("target", "kind"),
    [("llm", "dspark"), ("llm", "model"), ("hybrid", "dflash2"), ("hybrid", "mtp"), ("hybrid", "model")],
)
def test_a_draft_knows_every_token_however_it_came(request, monkeypatch, target, kind):
    """From a prompt in chunks, a cached beginning, rounds, the plain steps of pauses, and a grammar's steps."""
    plain = request.getfixturevalue(target)
    tune(monkeypatch, batch_sizes=(1,), chunk_sizes=((2, 32),))
    with_steps(monkeypatch, lambda: 7)
    draft = support.with_head(plain.model, np.negative) if kind == "model" else support.draft_of(kind, plain.model)
    llm = plain.with_draft(draft)
    chat = llm.chat(**OPTIONS)
    for text, options in [("One" * 30, {}), ("Two", {"regex": "[a-z]{30}", "ignore_eos": False})]:
        result = chat.send(text, **options)
        assert result.drafted_tokens > 0
        assert_pages_are_whole(llm, result.prompt_ids + result.tokens)
    assert result.cached_tokens > 90


@slow
@pytest.mark.parametrize("kind", ["mtp", "model"])
def test_prompts_share_a_launch_and_each_keeps_its_drafts_state(hybrid, monkeypatch, kind):
    tune(monkeypatch, batch_sizes=(1, 3), chunk_sizes=((8, 16),))
    llm = hybrid.with_draft(hybrid.model if kind == "model" else support.draft_of(kind, hybrid.model))
    launches, prompts = noting_launches(monkeypatch), [list(range(first, 3 * first)) for first in (9, 20, 17)]
    llm.generate(prompts, max_new_tokens=1)
    assert len({*launches[0].sequences} - {None}) == 3
    prefixes, namespace = (
        llm._runtime.engine._core.scheduler.pages.prefixes,
        namespace_of(llm._runtime.served(), None, ""),
    )
    for prompt in prompts:
        assert_pages_are_whole(llm, prompt, prefixes.find_snapshot(namespace, prompt[:-1])[0].result().draft)


@slow
def test_a_draft_knows_the_tokens_of_rows_that_were_preempted_or_moved_to_a_larger_pool(llm, monkeypatch):
    tune(monkeypatch, batch_sizes=(4,), chunk_sizes=((2, 32),))
    monkeypatch.setattr("qwen3_jax.engine.sizes._pool_sizes", lambda *_: (4, 7))
    with_steps(monkeypatch, lambda: 5)
    drafting = llm.with_draft(llm.model)
    prompts, options = [[index] * 40 for index in range(3)], OPTIONS | {"max_new_tokens": 130}
    got, want = (each.generate(prompts, **options) for each in (drafting, llm))
    assert [each.tokens for each in got] == [each.tokens for each in want]
    assert all(each.accepted_tokens == each.drafted_tokens > 90 for each in got)


@slow
@pytest.mark.parametrize(("target", "kind"), [("llm", "dspark"), ("llm", "dflash2"), ("hybrid", "mtp")])
def test_32_rows_with_grammars_or_none_give_the_same_greedy_and_seeded(request, monkeypatch, target, kind):
    plain = request.getfixturevalue(target)
    tune(
        monkeypatch,
        batch_sizes=(32,),
        chunk_sizes=((4, 16),),
        several_tokens_cost=0.25,
        token_cost=0.01,
        few_tokens=128,
    )
    llm = plain.with_draft(support.draft_of(kind, plain.model))
    # Each row leans to a letter of the grammar, by more than a random draft's logits spread, so that it is often right.
    leanings = [{"logit_bias": {letter: 8.0}} for letter in llm.tokenizer.encode("bcdef" * 7)]
    for regex in (None, "[b-f]{3,20}(yes|no)"):
        requests = [
            qj.Request(f"{row} " * row + "?", seed=row, temperature=row % 2, regex=regex if row % 3 else None, **own)
            for row, own in enumerate(leanings[:32])
        ]
        got, want = (each.generate(requests, max_new_tokens=30, top_k=20) for each in (llm, plain))
        assert [each.tokens for each in got] == [each.tokens for each in want]
        assert 0 < sum(each.accepted_tokens for each in got) < sum(each.drafted_tokens for each in got)
        assert sum(each.accepted_tokens > 0 for each in got) > 16


def test_a_grammar_keeps_the_drafted_tokens_that_it_allows(llm, drafting):
    for regex in ("[ -~]{25}", "(ab|c){9}"):
        got, want = (each.generate("Hi", regex=regex, **leaning(llm)) for each in (drafting, llm))
        assert got.tokens == want.tokens
        assert got.drafted_tokens > got.accepted_tokens
        assert got.accepted_tokens or regex.startswith("(")


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=slow) for kind in ("lookup", "model", "dflash")])
def test_rows_of_a_batch_keep_their_own_options(llm, kind):
    """With so many requests that the rounds widen as they end."""
    draft = support.blurred(llm.model) if kind == "model" else support.draft_of(kind, llm.model)
    options = {
        "logprobs": 1,
        "logit_bias": dict.fromkeys(range(6), 6.0),
    }  # So few ids that any draft is right at times.
    for requests in (mixed_requests(3, longest=100), mixed_requests(10, longest=100)):
        want, got = (each.generate(requests, **options) for each in (llm, llm.with_draft(draft)))
        assert [each.tokens for each in got] == [each.tokens for each in want]
        assert 0 < sum(each.accepted_tokens for each in got) < sum(each.drafted_tokens for each in got)
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_allclose(
                *([token.logprob for token in each.logprobs] for each in (ours, theirs)), atol=1e-4
            )


def test_a_round_narrows_as_rows_are_added_until_none_pays(llm, monkeypatch):
    def widths():
        served = llm.with_draft(draft)._runtime.served()
        return [served.draft_plan(rows).width for rows in (1, 8, 32, 128, 256)]

    draft = jax.eval_shape(support.dflash_for, llm.model)
    tune(monkeypatch, few_tokens=128, several_tokens_cost=0.25, token_cost=0.01)
    assert widths() == [7, 7, 3, 1, 0]
    tune(monkeypatch, token_cost=1.0)
    assert widths() == [7, 7, 0, 0, 0]


@slow
def test_mtp_is_the_checkpoints_own_head_rounded_with_its_model(tmp_path, hybrid):
    folder = checkpoints.copy(hybrid.source, tmp_path / "model")
    head = load_file(reference.STORED / "mtp-experts.safetensors")
    checkpoints.replace_tensors(folder, checkpoints.tensors_in(folder) | head)
    llm = qj.load(qj.convert(folder, tmp_path / "int4", quantize="int4"), dtype="float32", draft="mtp")
    assert llm.draft.params["layers/mlp/experts/up/weight"].values.dtype == np.int8
    plain = llm.with_draft(None)
    got, want = (each.generate("Once", **OPTIONS) for each in (llm, plain))
    assert (got.tokens, got.drafted_tokens > 0) == (want.tokens, True)
    assert checkpoints.same_weights(plain.with_draft("mtp").draft, llm.draft)


def test_a_missing_or_mismatched_mtp_head_is_refused_before_any_weights_are_read(tmp_path, toy_folder, monkeypatch):
    source, other = reference.TARGET.parent / "qwen3_5", support.with_mtp_head("mtp", tmp_path / "other")
    shutil.copyfile(reference.STORED / "mtp-experts.safetensors", other / "model_mtp.safetensors")
    with pytest.warns(UserWarning, match="only the text model"):
        orbax = qj.convert(source, tmp_path / "orbax", progress=False)
    monkeypatch.delattr(placement, "read_to_devices")
    for folder, message in [
        (toy_folder, "has none"),
        (source, "has none"),
        (orbax, "convert the published"),
        (other, r"lacks the tensor mtp\.layers\.0\.mlp\.gate_proj"),
    ]:
        with pytest.raises(qj.Qwen3Error, match=message):
            Unloaded(folder, LoadOptions(draft="mtp")).load_runtime()


def test_a_draft_that_is_taken_away_is_freed(toy_folder):
    llm = qj.load(toy_folder, draft=qj.load_model(toy_folder))
    weights = weakref.ref(llm.draft.embedding.get_value())
    llm = llm.with_draft(None)
    gc.collect()
    assert weights() is None


def test_what_cannot_speculate_says_so(toy_folder, drafting):
    with pytest.warns(UserWarning, match="the draft is not used, as a cache with a window"):
        assert qj.load(toy_folder, draft="lookup", window=16).draft is None
    with pytest.warns(UserWarning, match="the draft is not used, as a cache with a window"):
        assert qj.load(toy_folder, window=16).with_draft("lookup", 3).draft is None
    with pytest.warns(UserWarning, match="the draft is not used, as a logits_fn"):
        assert drafting.generate("Hi", logits_fn=toy.saying(drafting.tokenizer, "Yes")).text == "Yes"


def test_a_draft_that_does_not_fit_is_refused_before_any_weights_are_read(tmp_path):
    def without_weights(name, **config):
        (tmp_path / name).mkdir()
        (toy.write_checkpoint(tmp_path / name, **config) / "model.safetensors").unlink()
        return tmp_path / name

    target, swapped = without_weights("target"), without_weights("swapped")
    vocabulary = json.loads((swapped / "vocab.json").read_text())
    (swapped / "vocab.json").write_text(json.dumps(vocabulary | {"a": vocabulary["b"], "b": vocabulary["a"]}))
    for options, message in [
        ({"draft": swapped}, "another vocabulary: its id 64 is not the model's 'a'"),
        ({"draft": without_weights("larger", vocab_size=2048)}, "another vocabulary: 2,048 ids"),
        ({"draft": reference.STORED / "plain"}, "made for another target"),
        ({"draft": target, "draft_tokens": 0}, "draft_tokens must be"),
        ({"draft": "look-up"}, "there is no folder"),
        ({"draft": 4}, "draft must be"),
    ]:
        with pytest.raises(qj.Qwen3Error, match=message):
            qj.load(target, **options)


def test_bench_compares_a_draft_with_none(run, toy_folder):
    arguments = "bench", "--draft", toy_folder, "--prompt", "Hi", "--raw", "--new-tokens", 10, "--repeats", 1
    [row] = json.loads(run(*arguments, "--json").out)["prompts"]
    assert [row[name] for name in ("tokens", "same_tokens", "accepted_tokens", "tokens_per_pass")] == [10, 10, 8, 5]
    assert row["speedup"] == row["draft_tokens_per_second"] / row["plain_tokens_per_second"]
    assert "5.00 tokens per pass, 8 of 8 drafted ones kept\n" in run(*arguments).out
    assert "--draft and --prompt go together" in run("bench", "--draft", "lookup", status=1).err
