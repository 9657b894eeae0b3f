"""Long contexts, insides and gradients, against transformers on the same random weights in float32."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import qwen3_jax as qj

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.live

TOKENS = np.random.default_rng(0).integers(320, size=(2, 100))


def in_transformers(model, folder):
    qj.save(model, folder / "model", to="safetensors", progress=False)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model", attn_implementation="eager")


def relative_error(found, expected):
    expected = expected.detach().numpy()
    assert found.shape == expected.shape
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def test_yarn_options_and_a_sliding_layer_past_the_original_context(make_model, tmp_path, record_property):
    options = {"truncate": False, "beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.3}
    yarn = qj.RopeScaling(kind="yarn", factor=4.0, original_context=32, **options)
    model = make_model(rope_scaling=yarn, rope_theta=1e4, max_context=128, sliding_window=16, sliding_layers=(1,))
    expected = in_transformers(model, tmp_path)(torch.tensor(TOKENS)).logits
    prefilled, cache = qj.prefill(model, TOKENS[:, :-1], model.init_cache(2, 128), chunk_size=40)
    decoded, _ = qj.decode_step(model, TOKENS[:, -1], cache)
    pairs = [(model(TOKENS), expected), (prefilled, expected[:, -2]), (decoded, expected[:, -1])]
    error = max(relative_error(*pair) for pair in pairs)
    record_property("error", error)
    assert error < 1e-4


def test_scores_hidden_states_attention_weights_and_gradients(tiny_model, tmp_path, record_property):
    reference, tokens = in_transformers(tiny_model, tmp_path), torch.tensor(TOKENS)
    out = reference(tokens, labels=tokens, output_hidden_states=True, output_attentions=True)
    out.loss.backward()

    def loss(model):
        logprobs = jax.nn.log_softmax(model(TOKENS, remat=True)[:, :-1])
        return -jax.numpy.take_along_axis(logprobs, TOKENS[:, 1:, None], -1).mean()

    # Saving the gradient as a model gives its parts transformers' names and layout.
    qj.save(jax.jit(jax.grad(loss))(tiny_model), tmp_path / "gradient", to="safetensors", progress=False)
    gradient = load_file(tmp_path / "gradient" / "model.safetensors")
    found = tiny_model.activations(TOKENS, ["residual", "attention_weights"])
    scores = out.logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    # The last of transformers' hidden states has been through the final norm.
    hidden = np.stack([tiny_model.embed(TOKENS), *found["residual"][:-1], tiny_model.final_norm(found["residual"][-1])])
    errors = {
        "scores": relative_error(qj.score(tiny_model, TOKENS).logprobs, scores),
        "hidden states": relative_error(hidden, torch.stack(out.hidden_states)),
        "attention weights": relative_error(found["attention_weights"], torch.stack(out.attentions)),
        "gradients": max(relative_error(gradient[name], weight.grad) for name, weight in reference.named_parameters()),
    }
    record_property("errors", errors)
    assert max(errors.values()) < 1e-4, errors
