"""Tests that `test_sharding.py` runs on eight virtual CPU devices."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qwen3_jax as qj
from pallas_kernels.common.dispatch import noting_choices
from qwen3_jax.checkpoint.tensors import placement, tensor_file
from qwen3_jax.cli import main
from qwen3_jax.model.parameters.lora import LoraFactors
from qwen3_jax.text.batching import padded
from tests.checkpoint import support
from tests.checkpoint.support import same_weights
from tests.model.family import shapes
from tests.pallas_kernels.support import lower_for_cuda, needs_mosaic
from tests.sharding.common import CONFIG, LENGTHS, TOKENS, assert_close, largest_share
from tests.support import tune
from tests.text import toy
from tests.weights.lora.cases import STORED as ADAPTERS
from tests.weights.lora.cases import with_noise
from tests.weights.quantization import support as levels

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ONE_LINEAR = dataclasses.replace(shapes.HYBRID.delta_net, layers=(0,))
TWO_LAYER_HYBRID = dataclasses.replace(shapes.HYBRID, num_layers=2, delta_net=ONE_LINEAR)


def make_mesh(kind, **sizes):
    devices = jax.devices()[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


@jax.jit
def forward(model):
    return model(TOKENS, lengths=LENGTHS)


@pytest.fixture(scope="module")
def alone():
    return qj.random_model(CONFIG, dtype="float32")


@pytest.fixture(scope="module")
def folders(alone, tmp_path_factory):
    return {to: qj.save(alone, tmp_path_factory.mktemp(to), to=to) for to in ("safetensors", "orbax")}


def load(folders, mesh, to="safetensors"):
    return qj.load_model(folders[to], "float32", mesh=mesh)


@pytest.mark.parametrize(
    ("kind", "sizes", "to"),
    [
        (AUTO, {"model": 2}, "safetensors"),
        (EXPLICIT, {"data": 1, "model": 4}, "orbax"),
        (AUTO, {"data": 1, "model": 8}, "orbax"),
        (EXPLICIT, {"model": 2, "data": 4}, "safetensors"),
        (EXPLICIT, {"data": 8}, "safetensors"),
    ],
)
def test_logits_match_one_device_and_each_holds_its_share(kind, sizes, to, alone, folders):
    model = load(folders, make_mesh(kind, **sizes), to)
    assert same_weights(model, alone)
    assert largest_share(model.params["layers"]) == pytest.approx(1 / sizes.get("model", 1), rel=0.1)
    assert_close(forward(model), forward(alone))


def generate(model):
    options = {"sampling": qj.Sampling(temperature=0.8, top_k=8), "key": np.array([0, 1], np.uint32), "logprobs": 0}
    return qj.generate(model, TOKENS, LENGTHS, max_new_tokens=4, **options)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_generation_with_a_cache_split_by_rows_and_heads(kind, alone, folders):
    found, expected = generate(load(folders, make_mesh(kind, data=2, model=4))), generate(alone)
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    assert_close(found.logprobs, expected.logprobs)
    assert_close(found.cache.kv.values, expected.cache.kv.values)
    assert largest_share(found.cache.kv) == 1 / 8
    assert largest_share(found.cache.grow(found.cache.capacity + 64).kv) == 1 / 8


@pytest.mark.parametrize(
    ("kind", "config"),
    [pytest.param(AUTO, CONFIG, marks=pytest.mark.slow), (EXPLICIT, TWO_LAYER_HYBRID)],
    ids=["dense", "hybrid"],
)
def test_the_engine_splits_its_pool_by_heads(kind, config, tmp_path, monkeypatch):
    tune(monkeypatch, batch_sizes=(4,))
    tune(monkeypatch, chunk_sizes=((2, 16),))
    folder = toy.write_tokenizer(qj.save(qj.random_model(config), tmp_path / "model", to="safetensors"))
    llm = qj.load(folder, dtype="float32", mesh=make_mesh(kind, data=2, model=2))
    options = {"max_new_tokens": 3, "logprobs": 0, "presence_penalty": 0.1, "ignore_eos": True}
    prompts, chat = [[5] * 20, [5] * 20 + [6, 7], [8]], llm.chat(**options)
    results = [*llm.generate(prompts, **options), chat.send("A"), chat.send("B")]
    assert results[1].cached_tokens and results[-1].cached_tokens
    assert largest_share(llm._runtime.engine._core.runner._pool.kv.stored) == 1 / 2

    prompts += [llm.tokenizer.encode(llm.tokenizer.render_chat(chat.messages[:end])) for end in (1, 3)]
    texts, _ = padded([prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)])
    expected = np.asarray(jax.nn.log_softmax(qj.load_model(folder, "float32")(texts)))
    for row, result in zip(expected, results, strict=True):
        chosen = row[result.prompt_tokens - 1 + np.arange(3), result.tokens]
        assert_close(np.array([token.logprob for token in result.logprobs]), chosen)


def test_a_decode_step_sums_activations_and_never_gathers_weights_or_cache(folders):
    model = load(folders, make_mesh(EXPLICIT, data=2, model=4))
    cache = model.init_cache(1, 128, "int8").repeat(4)
    assert largest_share(cache.kv) == 1 / 8
    program = jax.jit(qj.decode_step).lower(model, TOKENS[:, 0], cache).compile().as_text()
    moved = re.findall(r"= \(?\w+\[([\d,]*)\][^=]* (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", program)
    assert moved
    assert max(np.prod(json.loads(f"[{shape}]")) for shape in moved) <= len(TOKENS) * CONFIG.vocab_size


@needs_mosaic
def test_the_sharded_step_lowers_for_cuda_with_each_operations_kernel(monkeypatch):
    monkeypatch.setattr("qwen3_jax.backends.choose.why_no_kernels", lambda model: None)
    config = dataclasses.replace(shapes.WIDE_HYBRID, mlp_size=128, experts=qj.ExpertsConfig(count=8, chosen=2))
    config = dataclasses.replace(config, num_layers=2, delta_net=dataclasses.replace(config.delta_net, layers=(0,)))
    config = dataclasses.replace(config, delta_net=dataclasses.replace(config.delta_net, value_heads=8))
    model = qj.random_model(config, dtype="bfloat16", mesh=make_mesh(EXPLICIT, data=4, model=2))
    with noting_choices() as choices:
        text = lower_for_cuda(qj.decode_step, model, np.ones(8, np.int32), model.init_cache(8, 64))
    assert set(choices) == {
        (name, None) for name in ("project", "attention_step", "delta_step", "route", "run_experts")
    }
    assert all(kernel in text for kernel in ("project", "decode_attention", "delta_step", "expert_matmul"))


def test_biases_edits_and_recordings_count_once():
    def edited(model):
        return model.edit(mlp=lambda value, layer, positions: value * value, attention=lambda value, *_: value + 1)

    alone = qj.random_model(shapes.CLASSIC, dtype="float32")
    model = qj.random_model(shapes.CLASSIC, dtype="float32", mesh=make_mesh(AUTO, data=4, model=2))
    assert np.abs(alone.params["layers"]["mlp"]["down"]["bias"]).max() > 0.01
    found, expected = (edited(m).activations(TOKENS, ["residual", "attention_weights"]) for m in (model, alone))
    jax.tree.map(assert_close, found, expected)
    assert_close(forward(model), forward(alone))


def test_in_a_users_jit_and_mesh_context_with_sharded_tokens(alone, folders):
    def loss(model, tokens):
        return (model(tokens) ** 2).mean()

    expected = jax.jit(jax.grad(loss))(alone, TOKENS)
    with jax.set_mesh(mesh := make_mesh(EXPLICIT, data=2, model=2)):
        model, tokens = load(folders, mesh), jax.device_put(TOKENS, NamedSharding(mesh, P("data")))
        gradient = jax.jit(jax.grad(loss))(model, tokens)
        result = jax.eval_shape(lambda model, tokens: qj.generate(model, tokens, max_new_tokens=2), model, tokens)
    jax.tree.map(assert_close, gradient.params, expected.params)
    assert largest_share(gradient.params["layers"]) == pytest.approx(1 / 2, rel=0.05)
    assert result.tokens.shape == (4, 2)


def test_each_byte_is_read_once_and_accelerators_get_the_same_parts(alone, folders, monkeypatch):
    read_rows, sizes = tensor_file.StoredTensor.read_rows, {}

    def counting(tensor, *arguments):
        rows = read_rows(tensor, *arguments)
        sizes.setdefault(tensor.name, []).append(rows.nbytes)
        return rows

    monkeypatch.setattr(tensor_file.StoredTensor, "read_rows", counting)
    mesh = make_mesh(EXPLICIT, data=2, model=2)
    load(folders, mesh)
    assert sizes["model.layers.0.mlp.up_proj.weight"] == [CONFIG.mlp_size * CONFIG.hidden_size * 4 // 2] * 2

    monkeypatch.setattr(placement, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(placement, "SLAB_BYTES", 35_000)
    assert same_weights(load(folders, mesh), alone)


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_what_four_devices_saved_loads_on_one(to, alone, tmp_path):
    model = qj.random_model(CONFIG, dtype="float32", mesh=make_mesh(EXPLICIT, model=4))
    assert largest_share(model.params["layers"]) == pytest.approx(1 / 4, rel=0.05)
    assert qj.Decoder(model.config, model.params).mesh == model.mesh
    loaded = qj.load_model(qj.save(model, tmp_path / "saved", to=to), "float32")
    assert loaded.mesh is None
    assert same_weights(loaded, model)
    jax.tree.map(assert_close, loaded.params, alone.params)


def test_the_command_line(alone, folders, tmp_path, capsys):
    def run(*flags):
        with pytest.raises(SystemExit):
            main(["generate", "Hi", "--model", str(folder), "--max-new-tokens=4", "--temperature=0", "--json", *flags])
        return capsys.readouterr()

    toy.write_tokenizer(support.copy(folders["orbax"], folder := tmp_path / "model"))
    result = json.loads(run("--raw", "--tensor-parallel=2").out)
    tokens = qj.load(folder).tokenizer.encode("Hi") + result["tokens"]
    logits = np.asarray(jax.jit(lambda model: model([tokens]))(alone))
    assert logits[0, 1:-1, : toy.VOCAB_SIZE].argmax(-1).tolist() == result["tokens"]
    assert "does not divide" in run("--tensor-parallel=3").err
    assert "--tensor-parallel: a mesh can have from 1 to the 8 cpu" in run("--tensor-parallel=9").err


def test_experts_and_linear_layers(tmp_path):
    alone = qj.random_model(TWO_LAYER_HYBRID, dtype="float32")
    folder = qj.save(alone, tmp_path / "model", to="safetensors")
    model = qj.load_model(folder, "float32", mesh=make_mesh(EXPLICIT, data=2, model=2))
    assert same_weights(model, alone)
    layers = model.params["layers"]
    assert largest_share((layers["mlp"]["experts"], layers["delta_net"]["inputs"])) == 0.5

    result = qj.generate(model, TOKENS, LENGTHS, max_new_tokens=2, logprobs=0)
    assert largest_share(result.cache.recurrent) == 0.25
    assert largest_share(result.cache.truncate(0).recurrent) == 0.25
    expected = np.asarray(jax.nn.log_softmax(forward(alone)))[np.arange(4), LENGTHS - 1]
    assert_close(np.asarray(result.logprobs)[:, 0], expected.max(-1))
    with pytest.raises(qj.Qwen3Error, match="2 linear key heads"):
        qj.random_model(dataclasses.replace(CONFIG, delta_net=ONE_LINEAR), mesh=make_mesh(AUTO, model=4))


def test_groups_that_a_shards_edge_cuts_are_split(tmp_path):
    alone = levels.random_levels(CONFIG, groups=2)
    model = qj.load_model(qj.save(alone, tmp_path / "model"), "float32", mesh=make_mesh(EXPLICIT, data=2, model=4))
    mlp = model.params["layers"]["mlp"]
    assert (mlp["up"]["weight"].groups, mlp["down"]["weight"].groups, largest_share(mlp)) == (2, 4, 1 / 4)
    assert levels.same_weights(model, alone)
    assert_close(forward(model), forward(levels.widened(alone)))


def test_quantizing_on_a_mesh_gives_the_levels_of_one_device():
    config = dataclasses.replace(CONFIG, hidden_size=32, mlp_size=32, num_heads=2, num_kv_heads=2, tied_head=True)
    mesh, alone = make_mesh(EXPLICIT, model=2), qj.random_model(config, quantize="int4")
    for model in (
        qj.quantize(qj.random_model(config, mesh=mesh), "int4"),
        qj.random_model(config, quantize="int4", mesh=mesh),
    ):
        assert largest_share(model.params["layers"]["mlp"]) == 1 / 2
        assert levels.same_weights(model, alone)
    assert largest_share(qj.dequantize(model).params["layers"]["mlp"]) == 1 / 2


@pytest.mark.parametrize(("kind", "quantize"), [(EXPLICIT, None), pytest.param(AUTO, "int8", marks=pytest.mark.slow)])
def test_an_adapter_on_a_mesh(folders, alone, kind, quantize, tmp_path):
    def loss(lora, model):
        return model.with_lora(lora).logprobs(TOKENS, LENGTHS).sum()

    lora = with_noise(qj.init_lora(alone, targets=["k_proj", "down_proj"]))
    lora = dataclasses.replace(lora, replaced={"lm_head.weight": alone.params["embedding"]})
    options = {"dtype": "float32", "quantize": quantize}
    one, mesh = qj.load_model(folders["orbax"], **options), make_mesh(kind, data=2, model=2)
    model = qj.load_model(folders["orbax"], mesh=mesh, **options)
    on_mesh = qj.load_lora(qj.save_lora(lora, tmp_path), model)
    gradient = jax.jit(jax.grad(loss))
    jax.tree.map(assert_close, gradient(on_mesh, model), gradient(lora, one))
    loaded = qj.load_model(folders["orbax"], mesh=mesh, adapter=tmp_path, **options)
    assert_close(forward(loaded), forward(one.with_lora(lora)))
    merged = qj.merge_lora(model, on_mesh).params
    assert largest_share([merged["head"], merged["layers"]["mlp"]]) == 1 / 2


def test_an_adapter_that_resizes_the_vocabulary_on_a_mesh():
    base, options = support.STORED / "qwen2-sliding", {"dtype": "float32", "adapter": ADAPTERS / "grown"}
    sharded = qj.load_model(base, mesh=make_mesh(EXPLICIT, data=1, model=2), **options)
    assert sharded.config.vocab_size == 99
    jax.tree.map(assert_close, sharded.params, qj.load_model(base, **options).params)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["quantized/stored/compressed-hybrid", "quantized/stored/compressed-fp4", "gguf/stored/qwen35.gguf"]
)
def test_mixed_stacks_and_an_adapted_head_on_a_mesh(source):
    path, tokens = support.ROOT / "tests/checkpoint" / source, TOKENS % 64
    one, model = (qj.load_model(path, "float32", mesh=mesh) for mesh in (None, make_mesh(EXPLICIT, model=2)))
    assert largest_share(model.params["layers"]["attention"]["qkv"]) == 1 / 2
    a, b = (np.zeros(shape, np.float32) for shape in ((1, 2, one.config.hidden_size), (1, one.config.vocab_size, 2)))
    lora = with_noise(qj.Lora(dict.fromkeys(("embed_tokens", "lm_head"), LoraFactors(a, b, (0,), (2,), (2.0,)))))
    run = jax.jit(lambda model: model.with_lora(lora)(tokens))
    assert_close(run(model), run(one))


def test_meshes_that_do_not_fit(folders):
    with pytest.raises(qj.Qwen3Error, match=r"3 devices, which does not divide .* 8 key/value heads.*1 or 2 or 4 or 8"):
        load(folders, make_mesh(AUTO, model=3))
    with pytest.raises(qj.Qwen3Error, match="MLP width of 98"):
        qj.random_model(dataclasses.replace(CONFIG, mlp_size=98), mesh=make_mesh(AUTO, model=4))
    with pytest.raises(qj.Qwen3Error, match=r"axes must be 'data', 'model' or both.*\('x',\)"):
        load(folders, make_mesh(AUTO, x=2))
