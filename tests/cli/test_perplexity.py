"""`perplexity --max-tokens` reads only the start of a text."""

import numpy as np
import pytest

import qwen3_jax as qj


@pytest.fixture
def scored(run, monkeypatch):
    """The tokens that the command would score."""

    def scored(*arguments, **options):
        found = []
        monkeypatch.setattr(
            "qwen3_jax.text.scoring.likelihood.text_logprobs",
            lambda runtime, tokens, segment: found.extend(tokens) or [np.zeros(1)],
        )
        run("perplexity", *arguments, **options)
        return found

    return scored


def test_the_work_does_not_grow_with_the_file(scored, tmp_path, monkeypatch):
    encode, sizes = qj.Tokenizer.encode, []
    monkeypatch.setattr(qj.Tokenizer, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    work = []
    for repeats in (5_000, 50_000):
        (tmp_path / "text").write_text("the cat " * repeats)
        scored(tmp_path / "text", "--max-tokens", 256)
        work.append(sum(sizes))
        sizes.clear()
    assert work[0] == work[1]


@pytest.mark.parametrize("across_the_cut", [" the", "中文", "\r\n\r\n", "<|im_end|>"])
def test_the_tokens_are_those_of_the_whole_text(scored, llm, across_the_cut):
    text = "x" * 4094 + across_the_cut + "x" * 20_000
    whole = llm.tokenizer.encode(text.replace("\r\n", "\n"))
    for count in (4095, 10**12):
        assert scored("-", "--max-tokens", count, stdin=text.encode()) == whole[:count]
