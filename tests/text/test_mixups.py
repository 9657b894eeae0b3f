"""Mistakes that come of having a text API and a token API side by side."""

import jax
import numpy as np
import pytest

import qwen3_jax as qj

MIXUPS = {
    "such as llm.model, got LLM": lambda llm, _: qj.generate(llm, [[1]]),
    "must be a Decoder": lambda llm, _: qj.score(llm, [[1, 2]]),
    "got text": lambda llm, _: qj.generate(llm.model, "Hello"),
    "one row of token ids": lambda llm, _: llm.generate(np.ones((2, 2), int)),
    "temperature above 0 samples": lambda llm, _: llm.generate("Hi", do_sample=True),
    "inside jax.jit": lambda llm, _: jax.jit(lambda: llm.generate("H", max_new_tokens=2))(),
    r"must take \(logits, tokens, step\)": lambda llm, _: qj.generate(llm.model, [[1]], logits_fn=lambda x: x),
    "binds 'loud', but": lambda llm, _: llm.model.edit(mlp=jax.tree_util.Partial(lambda *_: 0, "loud")),
    r"must take \(value, layer, positions\)": lambda llm, _: llm.model.edit(residual=lambda x: x),
    "would be an Orbax folder": lambda llm, folder: qj.save(llm, folder / "model.safetensors"),
}


@pytest.mark.parametrize("message", MIXUPS)
def test_the_message_says_what_to_do(llm, tmp_path, message):
    with pytest.raises(qj.Qwen3Error, match=message):
        MIXUPS[message](llm, tmp_path)
    assert not list(tmp_path.iterdir())
