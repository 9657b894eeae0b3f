import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import qwen3_jax as qj
from qwen3_jax.model.parameters.paths import param_shapes

TOKENS = np.random.default_rng(0).integers(320, size=(2, 24))


def test_three_steps_equal_the_call(tiny_model):
    logits = tiny_model(TOKENS)
    assert (logits.shape, logits.dtype) == ((2, 24, 320), jnp.float32)
    assert_array_equal(tiny_model.unembed(tiny_model.hidden(tiny_model.embed(TOKENS))), logits)


def test_ids_past_a_length_are_ignored(tiny_model):
    padded = TOKENS.copy()
    padded[1, 9:] = [-1, 10**9, 320] * 5
    for run in (lambda *args: tiny_model(args[0], lengths=args[1]), jax.jit(lambda t, n: tiny_model(t, lengths=n))):
        logits = run(padded, np.array([24, 9]))
        assert np.isfinite(logits).all()
        assert_allclose(logits[1, :9], tiny_model(TOKENS)[1, :9], atol=1e-5)


def test_packed_segments_equal_separate_rows(tiny_model):
    packed = np.tile(np.concatenate([TOKENS[0, :10], TOKENS[1, :14]]), (2, 1))
    segments = np.repeat([5, 2], [10, 14])
    alone = np.asarray(tiny_model(TOKENS))
    for run in (lambda s: tiny_model(packed, segment_ids=s), jax.jit(lambda s: tiny_model(packed, segment_ids=s))):
        assert_allclose(run(segments)[0], np.concatenate([alone[0, :10], alone[1, :14]]), atol=1e-5)


def test_only_distances_between_positions_matter(tiny_model):
    plain = tiny_model(TOKENS)
    assert_allclose(tiny_model(TOKENS, positions=np.arange(24) + 100), plain, atol=1e-4)
    assert np.abs(tiny_model(TOKENS, positions=np.arange(24) * 2) - plain).max() > 0.01


def test_params_round_trip_without_a_copy(tiny_model):
    params = tiny_model.params
    assert jax.tree.map(np.shape, params) == param_shapes(tiny_model.config)
    assert qj.Decoder(tiny_model.config, params).params["embedding"] is params["embedding"]


def test_wrong_params_are_named(tiny_model):
    config, params = tiny_model.config, tiny_model.params
    for changed, message in [
        (dataclasses.replace(config, qkv_bias=True), "lacks layers/attention/qkv/bias"),
        (dataclasses.replace(config, tied_head=True), "has head"),
        (dataclasses.replace(config, mlp_size=32), r"mlp/gate/weight has shape \(2, 96, 64\).*\(2, 32, 64\)"),
    ]:
        with pytest.raises(qj.Qwen3Error, match=message):
            qj.Decoder(changed, params)
    with pytest.raises(qj.Qwen3Error, match="mixes float16 and float32"):
        qj.Decoder(config, params | {"final_norm": {"gain": params["final_norm"]["gain"].astype("float16")}})


def test_random_models_follow_the_seed_and_not_the_type(tiny_model, make_model):
    head = tiny_model.params["head"]
    assert abs(float(head.std()) * 8 - 1) < 0.02
    assert abs(np.corrcoef(head.ravel(), make_model(seed=1).params["head"].ravel())[0, 1]) < 0.03
    assert_array_equal(make_model("float16").params["head"], head.astype("float16"))


def test_float16_weights_survive_activations_past_its_range(make_model):
    model = make_model("float16").edit(mlp=lambda x, layer, positions: x + 1e6)
    assert np.isfinite(model(TOKENS)).all()


def test_edits_change_one_layer_and_leave_the_original(tiny_model):
    def add_at(vector, x, layer, positions):
        return x + vector * ((layer == 1) & (positions == 3))[..., None]

    edited = tiny_model.edit(residual=jax.tree_util.Partial(add_at, jnp.ones(64)))
    change = edited.activations(TOKENS)["residual"] - tiny_model.activations(TOKENS)["residual"]
    expected = np.zeros(change.shape)
    expected[1, :, 3] = 1
    assert_allclose(change, expected, atol=1e-5)
    assert not tiny_model.edits

    doubled = edited.edit(residual=lambda x, layer, positions: x * (1 + layer))
    assert_allclose(
        doubled.activations(TOKENS)["residual"][1], 2 * edited.activations(TOKENS)["residual"][1], atol=1e-5
    )


def test_blocks_add_up_to_the_residual_stream(tiny_model):
    found = tiny_model.activations(TOKENS, ["attention", "mlp", "residual", "attention_weights"])
    total = tiny_model.embed(TOKENS) + (found["attention"] + found["mlp"]).cumsum(0)
    assert_allclose(found["residual"], total, atol=1e-5)
    assert_allclose(np.tril(found["attention_weights"]).sum(-1), 1, atol=1e-5)


def test_gradient_matches_a_finite_difference_with_and_without_remat(tiny_model, make_model):
    def loss(model, remat=False):
        return jax.nn.log_softmax(model(TOKENS, lengths=[24, 9], remat=remat))[:, :9, 7].mean()

    direction, step = make_model(seed=1), 1e-3
    ahead, behind = (jax.tree.map(lambda w, d, s=s: w + s * d, tiny_model, direction) for s in (step, -step))
    for remat in (False, True):
        gradient = jax.jit(jax.grad(loss), static_argnums=1)(tiny_model, remat)
        slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
        assert_allclose(slope, (loss(ahead) - loss(behind)) / (2 * step), rtol=5e-3)


def test_segment_ids_may_be_wider_than_32_bits(tiny_model):
    ids = np.arange(24) // 10
    assert_allclose(tiny_model(TOKENS, segment_ids=ids << 32), tiny_model(TOKENS, segment_ids=ids), atol=0)


def test_remat_keeps_less(make_model):
    model = jax.eval_shape(lambda: make_model(num_layers=12))

    def kept_bytes(remat):
        _, backward = jax.eval_shape(lambda model: jax.vjp(lambda m: m(np.tile(TOKENS, 8), remat=remat), model), model)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(backward))

    assert kept_bytes(True) < kept_bytes(False) / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.activations(TOKENS, "logits"), "no activation named 'logits'"),
        (lambda model: model.activations(TOKENS, True), "no activation named True"),
        (lambda model: qj.Decoder(model.config, model.params | {"embedding": [1.0]}), "embedding must be an array"),
        (lambda model: model.edit(mlp=3), "mlp must be a function"),
        (lambda model: model.edit(mlp=max), "mlp must take .* got <built-in function max>"),
        (lambda model: model.edit(mlp=lambda x, *_: x[0])(TOKENS), r"edit of mlp must return .* \(2, 24, 64\)"),
        (lambda model: model(TOKENS, positions=np.arange(5)), r"positions must have shape \(2, 24\)"),
        (lambda model: model(np.zeros((1, 2049), int)), "2049 positions.*2048"),
        (lambda model: model([[1, 2]], positions=[0, 2**32 + 1]), "4294967298 positions.*2048"),
        (lambda model: qj.Decoder(model.params, model.config), "a ModelConfig and nested dicts.*dict and ModelConfig"),
        (lambda model: qj.Decoder(model.config, jax.tree.map(np.float64, model.params)), "params has float64 arrays"),
        (lambda model: model.unembed(np.ones((2, 1))), r"x must be \[..., 64\].*\(2, 1\)"),
        (lambda model: model.hidden(np.ones((1, 0, 64))), r"x must be \[batch, time, 64\]"),
        (lambda model: model.hidden(TOKENS), r"x must be \[batch, time, 64\]"),
        (lambda model: qj.random_model("qwen3-0.6b", dtype="int8"), "dtype must be.*'int8'"),
        (lambda model: qj.random_model(dataclasses.replace(model.config, mlp_size=10**10)), "needs .* GB.*has .* GB"),
    ],
)
def test_mistakes(tiny_model, call, message):
    with pytest.raises(qj.Qwen3Error, match=message):
        call(tiny_model)


def test_logprobs_and_their_gradient_are_those_of_the_logits(tiny_model):
    tokens = np.random.default_rng(1).integers(320, size=(3, 101))  # Two blocks of logits, and one token of padding.
    options = {"lengths": np.array([101, 1, 60]), "segment_ids": np.arange(101) // 40}
    scored = (np.arange(1, 101) < options["lengths"][:, None]) & (np.arange(1, 101) % 40 > 0)

    def from_logits(model):
        logprobs = jax.nn.log_softmax(model(tokens, **options)[:, :-1])
        return jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1)[..., 0] * scored

    def with_gradient(logprobs):
        return jax.jit(jax.grad(lambda model: (jnp.square(found := logprobs(model)).mean(), found), has_aux=True))

    found = with_gradient(lambda model: model.logprobs(tokens, remat=True, **options))(tiny_model)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), found, with_gradient(from_logits)(tiny_model))
    with pytest.raises(qj.Qwen3Error, match="at least 2 wide"):
        tiny_model.logprobs([[1]])


def test_a_gradient_of_logprobs_holds_neither_all_logits_nor_all_scores(make_model):
    time = 2**14
    model = jax.eval_shape(lambda: make_model(vocab_size=time, max_context=time))
    gradient = jax.jit(jax.grad(lambda model, tokens: model.logprobs(tokens).sum()))
    compiled = gradient.lower(model, jax.ShapeDtypeStruct((1, time), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * time * time


def test_tabulate_is_refused_before_it_has_changed_any_class(tiny_model):
    methods = dict(vars(type(tiny_model)))
    for module in (tiny_model, nnx.Sequential(tiny_model)):
        with pytest.raises(qj.Qwen3Error, match=r"nnx\.display"):
            nnx.tabulate(module, np.ones((1, 4), np.int32))
    assert vars(type(tiny_model)) == methods
    assert "qkv" in repr(tiny_model)
