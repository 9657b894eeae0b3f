"""What a researcher reads from texts: activations, and the log-probabilities of ids."""

import jax
import numpy as np
import pytest

import qwen3_jax as qj


def test_each_text_has_the_activations_of_its_own_pass(llm):
    names, tokens = ["residual", "attention_weights"], llm.tokenizer.encode("A longer one")
    short, found = llm.activations(["Short", "A longer one"], names, layers=[-1])
    for name, stack in llm.model.activations([tokens], names).items():
        np.testing.assert_allclose(found[name], stack[-1:, 0], atol=1e-4)
    assert (short["residual"].shape, short["attention_weights"].shape) == ((1, 5, 32), (1, 2, 5, 5))
    np.testing.assert_array_equal(llm.activations("Short", names, layers=1)["residual"], short["residual"][0])
    for layers in (2, []):
        with pytest.raises(qj.Qwen3Error, match="2 layers have"):
            llm.activations("Short", names, layers=layers)
    with pytest.raises(qj.Qwen3Error, match="no activation named"):
        llm.activations("Short", 1)


def test_texts_of_many_lengths_share_a_few_programs(llm, compilations):
    llm.activations([[1] * length for length in (1, 33)], "mlp")
    compilations.clear()
    found = llm.activations([[1] * length for length in range(1, 65)], "mlp")
    assert [each.shape[1] for each in found] == list(range(1, 65))
    assert not compilations


def test_ids_that_the_tokenizer_would_not_give_can_be_scored(llm):
    ids = [llm.tokenizer.token_id(letter) for letter in "he"]
    by_ids, by_text = llm.score_pairs([("t", ids), ("t", "he")])
    assert (by_ids.text, by_ids.tokens, len(by_text.tokens)) == ("he", ids, 1)
    assert llm.score_pairs([(np.array(llm.tokenizer.encode("t")), ids)])[0].logprob == pytest.approx(by_ids.logprob)
    with pytest.raises(qj.Qwen3Error, match=r"pairs\[1\] goes on with the id"):
        llm.score_pairs([("t", ids), ("t", [llm.tokenizer.vocab_size])])

    tokens = np.array([llm.tokenizer.encode("t") + ids])
    logits = llm.model(tokens)[0, :-1]
    assert by_ids.logprob == pytest.approx(float(jax.nn.log_softmax(logits)[[0, 1], ids].sum()), abs=1e-4)
    cooled = jax.nn.log_softmax(logits / 0.5)[[0, 1], ids]
    np.testing.assert_allclose(llm.model.logprobs(tokens, temperature=0.5)[0], cooled, atol=1e-4)
    with pytest.raises(qj.Qwen3Error, match="temperature must be a number above 0"):
        llm.model.logprobs(tokens, temperature=0)
