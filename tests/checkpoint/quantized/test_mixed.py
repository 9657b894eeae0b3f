"""Stacks whose layers or fused projections differ in format, wherever a `Matrix` can go."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from pallas_kernels import Mixed, project
from pallas_kernels.common.matrix import LowRank
from pallas_kernels.common.mixed import as_patterns
from qwen3_jax.checkpoint.folder import open_checkpoint
from qwen3_jax.model.parameters.paths import by_path, nested, tree_bytes
from qwen3_jax.text.chat.fingerprint import model_fingerprint, widened_fingerprints
from tests.checkpoint import support
from tests.checkpoint.quantized.cases import PROMPT, STORED
from tests.checkpoint.quantized.support import load, matrices, stored_model, tensors_in, weights
from tests.model.parity.cases import relative_error
from tests.weights.lora.cases import with_noise
from tests.weights.quantization.support import plain, random_matrix, temporary_bytes

HYBRID = "compressed-hybrid"
"""Its first layer is plain, as are `in_proj_a` and `in_proj_b` of all."""


def random_stack(seed, rows=12, columns=32):
    """Three layers. The middle one has two heads, each with a plain row between its 8-bit ones."""
    head = [("int8", rows // 2 - 2), (None, 1), ("int8", 1)]
    plain_rows = np.random.default_rng(seed).standard_normal((1, 2, columns), np.float32)
    parts = random_matrix((2, rows, columns), "fp4", 2, seed=seed), random_matrix((1, rows - 2, columns), "int8", 1)
    return Mixed((*parts, plain_rows), as_patterns([[("fp4", rows)], head * 2, [("fp4", rows)]]))


@pytest.mark.parametrize("terms", ["gain bias gate residual", "gain gate update gate_update", "update"])
def test_a_projection_is_that_by_the_same_weights_in_one_stack(terms):
    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    rng = np.random.default_rng(0)
    given = {"gain": normal(3, 32), "bias": normal(3, 12), "gate": random_stack(1), "residual": normal(5, 12)}
    given |= {name: LowRank(normal(3, 2, 32), normal(3, 12, 2)) for name in ("update", "gate_update")}
    given = {"x": normal(5, 32), "weights": random_stack(0)} | {name: given[name] for name in terms.split()}
    joined = {name: plain(each).astype(np.float32) for name, each in given.items() if isinstance(each, Mixed)}

    @jax.jit
    def by_layer(given):
        return jax.lax.map(lambda layer: project(**given, layer=layer, operand_dtype=jnp.float32), jnp.arange(3))

    assert relative_error(by_layer(given), by_layer(given | joined)) < 1e-5


def test_each_part_keeps_its_own_bits_and_info_knows_the_size():
    model = qj.load_model(STORED / HYBRID, "bfloat16")
    inputs = model.params["layers"]["delta_net"]["inputs"]["weight"]
    assert inputs.patterns == (((0, 1),), ((1, 48), (2, 4)))
    assert [(part.shape, getattr(part, "packing", None)) for part in inputs.parts] == [
        ((1, 104, 64), None),
        ((1, 96, 64), 2),
        ((1, 8, 64), None),
    ]
    assert tree_bytes(open_checkpoint(STORED / HYBRID, None).expected_params(model.dtype)) == tree_bytes(model.params)


@pytest.mark.parametrize("name", [HYBRID, "awq-experts", "compressed-fp4"])
def test_the_index_of_the_shards_gives_the_size_before_a_download(name, tmp_path):
    (tmp_path / "config.json").write_bytes((STORED / name / "config.json").read_bytes())
    index = dict.fromkeys(tensors_in(STORED / name), "model-00001-of-00002.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    absent, present = (open_checkpoint(folder, None) for folder in (tmp_path, STORED / name))
    assert (absent.is_estimated, present.is_estimated) == (True, False)
    assert len({tree_bytes(each.expected_params(np.dtype(jnp.bfloat16))) for each in (absent, present)}) == 1


def test_a_version_3_folder_opens():
    """The fixture is never written again. It was converted from that checkpoint."""
    assert support.same_weights(load(STORED.parents[1] / "fixtures/version-3"), stored_model("compressed-fp4"))


@pytest.mark.slow
def test_decoding_gives_the_tokens_of_a_forward_pass():
    model = stored_model(HYBRID)
    new = np.asarray(qj.generate(model, [PROMPT[:5]], max_new_tokens=6).tokens)[0].tolist()
    assert np.asarray(model([PROMPT[:5] + new]))[0, 4:-1].argmax(-1).tolist() == new


@pytest.mark.slow
def test_dequantizing_quantizing_and_merging():
    model = stored_model(HYBRID)
    np.testing.assert_equal(weights(widened := qj.dequantize(model)), weights(model))
    before, after = matrices(model), matrices(qj.quantize(model, "int4"))
    assert all(after[path].values is matrix.values for path, matrix in before.items())
    assert after["layers/delta_net/inputs/weight/2"].packing == 2
    assert matrices(load(STORED / HYBRID, quantize="int4")).keys() == after.keys()
    lora = jax.tree.map(lambda factor: factor + 0.01, qj.init_lora(model, targets="all-linear"))
    expected = widened.with_lora(lora)([PROMPT])
    assert relative_error(model.with_lora(lora)([PROMPT]), expected) < 1e-4
    assert relative_error(qj.merge_lora(model, lora)([PROMPT]), expected) < 1e-4


def test_a_gradient_keeps_no_copy_of_the_stack_for_each_layer():
    layers, size = 16, 256
    parts = tuple(random_matrix((layers // 2, size, size), levels, 2) for levels in ("int4", "int8"))
    stack = Mixed(parts, as_patterns([[("int4", size)], [("int8", size)]] * (layers // 2)))

    def total(x, stack):
        step = lambda x, layer: (jnp.tanh(project(x, stack, layer=layer, operand_dtype=jnp.float32)), None)  # noqa: E731
        return jax.lax.scan(step, x, jnp.arange(layers))[0].sum()

    assert temporary_bytes(jax.grad(total), np.ones((64, size), np.float32), stack) < layers * tree_bytes(stack) / 2


@pytest.mark.filterwarnings("ignore:transformers 5.27 may not load")
@pytest.mark.parametrize("name", [HYBRID, "compressed-fp4"])
def test_safetensors_keep_every_weight(name, tmp_path):
    saved = load(qj.save(stored_model(name), tmp_path / "saved", to="safetensors"))
    np.testing.assert_equal(weights(saved), weights(stored_model(name)))

    # compressed-tensors goes by the config, not by the tensors.
    fields = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    targets = [target for group in fields["config_groups"].values() for target in group["targets"]]
    tensors = tensors_in(tmp_path / "saved")
    for module in {name.rpartition(".")[0] for name in tensors}:
        is_named, is_ignored = (
            any(re.match(pattern.removeprefix("re:"), module) for pattern in patterns)
            for patterns in (targets, fields.get("ignore", []))
        )
        assert (is_named and not is_ignored) == (f"{module}.weight_scale" in tensors), module


@pytest.mark.parametrize("patterns", [[[[0, 1]], [[1, 47], [2, 5]]], [[[0, 1]], [[1, 48], [2, 0]]], [[[0, 1]], []]])
def test_patterns_that_do_not_fit_the_parts_are_refused(patterns):
    model, path = stored_model(HYBRID), "layers/delta_net/inputs/weight"
    params = by_path(model.params)
    params[path] = dataclasses.replace(params[path], patterns=tuple(tuple(map(tuple, each)) for each in patterns))
    with pytest.raises(qj.Qwen3Error, match=f"{path} has"):
        qj.Decoder(model.config, nested(params))


@pytest.mark.slow
def test_orbax_takes_version_3_only_for_what_needs_it(tmp_path):
    folder = qj.convert(STORED / "mlx-4-mixed", tmp_path / "mixed")
    assert json.loads((folder / "qwen3_jax.json").read_text())["format_version"] == 3
    support.change_json(folder / "qwen3_jax.json", forms={})
    with pytest.raises(qj.Qwen3Error, match="lacks the array layers/attention/qkv/weight"):
        load(folder)


@pytest.mark.parametrize("adapt", [qj.Decoder.with_lora, qj.merge_lora])
def test_a_chat_is_known_that_the_last_release_saved_over_fp8_and_an_adapter(adapt):
    """It dequantized FP8 as it loaded."""
    model = stored_model("compressed-fp8")
    lora = with_noise(qj.init_lora(model))
    assert model_fingerprint(adapt(qj.dequantize(model), lora)).unquantized in widened_fingerprints(adapt(model, lora))


@pytest.mark.slow
def test_the_fingerprints_in_chats_that_the_last_release_saved_are_known():
    """It dequantized a stack with a plain matrix in it, and gave one of 4 and 8 bits the wider levels."""
    assert "addcde0a434e6e88027064117709c01cbd765bdd89b7d8b4d4685bf34f23b960" in widened_fingerprints(
        stored_model(HYBRID)
    )
    assert (
        model_fingerprint(stored_model("mlx-4-mixed")).unquantized
        == "6cc3d9d328cc8fc837c98a04c8b4689998c91e68522b037979def6a0e68fcf94"
    )
