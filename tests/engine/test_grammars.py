"""Steps with a grammar as a GPU launches them: without a branch, wherever the token can be chosen so."""

import re

import qwen3_jax as qj
from qwen3_jax.engine import compiling
from qwen3_jax.engine.grammars import GrammarLaunch
from tests.support import tune

PATTERN = "([a-f]{3}[!-~]){6}"


def test_gives_the_tokens_of_steps_that_branch_also_where_many_tie(toy_folder, monkeypatch):
    tune(monkeypatch, batch_sizes=(1,))
    llm = qj.load(toy_folder, dtype="float32")
    tied = {token: 1e9 for token in llm.tokenizer.encode(bytes(range(33, 127)).decode().replace("abcdef", ""))}
    sampled = {"temperature": 1.0, "top_k": 5, "seed": 0}
    cases = [{}, sampled, sampled | {"logit_bias": tied}, sampled | {"logprobs": 1}]
    wanted = [llm.generate("Hi", regex=PATTERN, **options) for options in cases]

    tune(monkeypatch, waits_at_branches=True)
    monkeypatch.setattr(compiling, "_programs", {})
    step, branched = GrammarLaunch._step, []
    monkeypatch.setattr(GrammarLaunch, "_step", lambda self: (step(self), branched.append(self.last.needs_branch))[0])
    counts = []
    for options, want in zip(cases, wanted, strict=True):
        branched.clear()
        got = llm.generate("Hi", regex=PATTERN, **options)
        assert re.fullmatch(PATTERN, got.text) and (got.tokens, got.logprobs) == (want.tokens, want.logprobs)
        counts.append(sum(branched))
    assert counts == [1, 1, 1 + 6, len(got.tokens)]
