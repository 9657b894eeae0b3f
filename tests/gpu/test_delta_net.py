"""A whole DeltaNet layer over a long prompt, beside `transformers`' layer in bfloat16 and in float64."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.config import parse_config
from qwen3_jax.model.blocks.block import BlockInputs
from qwen3_jax.model.context import Context, LayerIndex
from qwen3_jax.model.hooks import Hooks
from qwen3_jax.model.parameters.names import pieces_by_path
from qwen3_jax.model.parameters.paths import by_path
from tests.pallas_kernels.support import relative_error

pytestmark = pytest.mark.gpu

TOKENS, WIDTH, HEADS = 32768, 4096, 8
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": HEADS // 2,
    "linear_num_value_heads": HEADS,
}


@pytest.fixture(scope="module")
def model():
    """Its heads remember from a million tokens down to none, and write weakly or with nearly all their strength."""
    model = qj.random_model(parse_config({"model_type": "qwen3_5_text", **SHAPE}), dtype="bfloat16")
    params = model.params
    own = params["layers"]["delta_net"]
    own["log_rate"] = own["log_rate"].at[0].set(jnp.linspace(-14, 4, HEADS, dtype=own["log_rate"].dtype))
    by_head = own["inputs"]["weight"].reshape(3, HEADS // 2, -1, SHAPE["hidden_size"])
    own["inputs"]["weight"] = by_head.at[:, :, -4].multiply(4).reshape(own["inputs"]["weight"].shape)
    return qj.Decoder(model.config, params)


@pytest.fixture(scope="module")
def residuals():
    """Few different tokens, alone or in runs of up to hundreds, so that keys repeat."""
    rng = np.random.default_rng(0)
    ids = rng.integers(300, size=TOKENS).repeat(rng.choice([1, 8, 300], TOKENS, p=[0.96, 0.038, 0.002]))[:TOKENS]
    return rng.standard_normal((300, SHAPE["hidden_size"]), np.float32)[ids]


@jax.jit
def take_in(model, x, count, cache):
    context = Context.after(model.config, cache, count[None], len(x), model.compute("prefer_pallas"))
    norm = jax.tree.map(lambda gains: gains[:3], model.layers.attention_norm)  # Those of the linear layers.
    inputs = BlockInputs(
        x[None],
        norm,
        None,
        context,
        LayerIndex(*[0] * 4),
        Hooks(0, context.token_positions, {}, ()),
    )
    return model.layers.delta_net(inputs, cache.recurrent)


def ours(model, residuals, cuts):
    cache, outs = model.init_cache(1, 64), []
    for start, end in itertools.pairwise([0, *cuts, TOKENS]):
        x = np.pad(residuals[start:end], ((0, (4 if end - start <= 4 else WIDTH) - end + start), (0, 0)))
        out, recurrent = take_in(model, x, np.int32(end - start), cache)
        cache = dataclasses.replace(cache, recurrent=recurrent)
        outs.append(np.asarray(out)[0, : end - start])
    return np.concatenate(outs), np.asarray(cache.recurrent.state[0, 0]).reshape(HEADS, 128, 128)


def theirs(model, residuals, dtype):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    modeling, states = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5"), []
    rule = modeling.torch_chunk_gated_delta_rule

    def keeping_the_state(*args, **options):
        out, state = rule(*args, **options | {"output_final_state": True})
        states.append(state)
        return out, state

    with contextlib.ExitStack() as patches, torch.no_grad():
        patches.enter_context(mock.patch.object(modeling, "torch_chunk_gated_delta_rule", keeping_the_state))
        layer = modeling.Qwen3_5GatedDeltaNet(transformers.Qwen3_5TextConfig(**SHAPE), 0)
        tensors, arrays = layer.state_dict(prefix="model.layers.0.linear_attn."), by_path(model.params)
        for path, pieces in pieces_by_path(model.config).items():
            for piece in (piece for piece in pieces if piece.tensor in tensors):
                rows = tensors[piece.tensor][piece.tensor_start :][: piece.rows]
                own = np.asarray(arrays[path], np.float32)[0, piece.param_start :][: piece.rows]
                rows.copy_(torch.tensor(own).reshape(rows.shape))
        x = np.asarray(model.layers.attention_norm(residuals, 0).astype(jnp.bfloat16), np.float32)
        layer, x = (each.to("cuda", getattr(torch, dtype)) for each in (layer, torch.tensor(x[None])))
        if dtype == "float64":  # The layer asks for float32 by name.
            patches.enter_context(mock.patch.object(torch, "float32", torch.float64))
            patches.enter_context(mock.patch.object(torch.Tensor, "float", torch.Tensor.double))
        out = layer(x)
    assert dtype != "float64" or states[0].dtype == torch.float64
    return out[0].double().cpu().numpy(), states[0][0].double().cpu().numpy()


def test_has_at_most_twice_the_error_of_transformers_wherever_the_prompt_is_cut(model, residuals):
    exact = theirs(model, residuals, "float64")

    def errors(out, states):
        """Of the outputs, and of each head's last state."""
        return np.array([relative_error(out, exact[0]), *map(relative_error, states, exact[1])])

    allowed = 2 * errors(*theirs(model, residuals, "bfloat16"))
    anywhere = sorted({1, 3, *range(3001, TOKENS, 3001), 3002, 6066, TOKENS - 21, TOKENS - 2})
    for cuts in (range(WIDTH, TOKENS, WIDTH), anywhere):
        found = errors(*ours(model, residuals, cuts))
        print(f"errors: ours {found.round(4)}, transformers' bfloat16 {(allowed / 2).round(4)}")
        assert (found <= allowed).all()
