"""Checkpoints that each format's own package wrote: see `makers.py`."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.checkpoint.folder import open_checkpoint
from qwen3_jax.checkpoint.tensors import tensor_file
from qwen3_jax.checkpoint.tensors.reader import read_region
from tests.checkpoint import support
from tests.checkpoint.quantized.cases import PROMPT, STORED
from tests.checkpoint.quantized.support import UP, load, matrices, stored_model, tensors_in, weights
from tests.model.parity.cases import relative_error

FP8 = "float8_e4m3fn"
# The types of the levels, scales and offsets of the first q, their group size, and the count of quantized stacks.
EXPECTED = {
    "awq": (("uint8", "float16", "float32"), 32, 5),
    "awq-experts": (("uint8", "float16", "float32"), 32, 5),
    "gptq-4": (("uint8", "float16", "float32"), 32, 5),
    "gptq-4-v2": (("uint8", "float16", "float32"), 32, 5),
    "gptq-8": (("int8", "float16"), 32, 5),
    "auto-round-gptq": (("uint8", "float16", "float16"), 32, 7),
    "auto-round-awq": (("uint8", "float16", "float32"), 32, 5),
    "modelopt-fp8": ((FP8, "float32"), 64, 5),
    "compressed-4": (("uint8", "bfloat16", "float32"), 32, 5),
    "compressed-4-experts": (("uint8", "bfloat16", "bfloat16"), 32, 5),
    "compressed-fp8": ((FP8, "bfloat16"), 64, 5),
    "compressed-mixed": (("int8", "bfloat16", "float32"), 64, 7),
    "compressed-hybrid": (("uint8", "bfloat16", "bfloat16"), 32, 10),
    "compressed-fp4": (("uint8", "float32"), 16, 6),
    "modelopt-nvfp4": (("uint8", "float32"), 16, 5),
    "modelopt-mxfp4": (("uint8", "bfloat16"), 32, 5),
    "mlx-4-mixed": (("uint8", "bfloat16", "bfloat16"), 32, 9),
    "mlx-4-experts": (("uint8", "bfloat16", "bfloat16"), 32, 7),
    "mlx-8": (("int8", "bfloat16", "float32"), 32, 6),
}


def sample(*always):
    return [pytest.param(name, marks=[] if name in always else [pytest.mark.slow]) for name in EXPECTED]


@pytest.mark.parametrize("name", [*EXPECTED, "gptq-4-desc-act"])
def test_logits_are_those_of_the_dequantized_weights_in_transformers(name):
    expected = np.load(STORED / f"{name}.npz")["logits"]
    assert relative_error(np.asarray(stored_model(name)([PROMPT]))[0], expected) < 1e-4


@pytest.mark.parametrize("name", EXPECTED)
def test_matrices_stay_quantized_in_the_narrowest_types_that_hold_them(name):
    found = matrices(stored_model(name))
    qkv = next(matrix for path, matrix in found.items() if "qkv" in path)
    assert (tuple(array.dtype.name for array in qkv.arrays.values()), qkv.group_size, len(found)) == EXPECTED[name]


@pytest.mark.parametrize("name", sample("awq", "compressed-fp8", "compressed-fp4", "mlx-4-mixed"))
@pytest.mark.filterwarnings("ignore:config.json asks to quantize")
def test_orbax_keeps_every_bit(name, tmp_path):
    assert support.same_weights(load(qj.convert(STORED / name, tmp_path / "orbax")), stored_model(name))
    assert support.same_weights(*(qj.load_model(source, "bfloat16") for source in (tmp_path / "orbax", STORED / name)))


@pytest.mark.parametrize("name", ["awq", "gptq-4", "gptq-8", "compressed-4", "compressed-fp8"])
def test_rows_that_start_inside_a_word_or_a_block(name, monkeypatch):
    """Slabs on their way to an accelerator, and shards, may start anywhere."""
    monkeypatch.setattr(tensor_file, "_BLOCK_BYTES", 1000)
    reader, path = open_checkpoint(STORED / name, None).open_weights(progress=False), "layers/mlp/up/weight"
    found = read_region(reader, path, np.s_[1:2, 13:43, 0:64], reader.stored_params()[path])
    expected = matrices(stored_model(name))[path].map(lambda array: np.asarray(array)[1:2, 13:43])
    assert support.bits(found.arrays) == support.bits(expected.arrays)


def test_desc_act_loads_dequantized():
    with pytest.warns(UserWarning, match=r"dequantized.*layers/mlp/up/weight, as .*up_proj.qweight.*desc_act"):
        assert not matrices(load(STORED / "gptq-4-desc-act"))


def test_a_plain_layer_leaves_the_others_quantized(changed):
    expected = weights(stored_model("awq"))

    def unpack_one(tensors):
        for suffix in ("qweight", "qzeros", "scales"):
            del tensors[f"{UP}.{suffix}"]
        tensors[f"{UP}.weight"] = expected["layers/mlp/up/weight"][1]

    model = load(changed("awq", unpack_one))
    quantized, plain = model.params["layers"]["mlp"]["up"]["weight"].parts
    assert (quantized.values.dtype, quantized.shape, plain.shape) == (np.uint8, (1, 96, 64), (1, 96, 64))
    np.testing.assert_equal(weights(model), expected)


def test_fp8_beside_8_bit_integers(changed):
    down = "model.layers.1.mlp.down_proj"
    levels = np.random.default_rng(0).standard_normal((64, 96)).astype(jnp.float8_e4m3fn)

    def to_fp8(tensors):
        tensors |= {f"{down}.weight": levels, f"{down}.weight_scale": np.full((64, 1), 2, np.float32)}
        del tensors[f"{down}.weight_zero_point"]

    found = weights(load(changed("compressed-mixed", to_fp8)))["layers/mlp/down/weight"]
    expected = weights(stored_model("compressed-mixed"))["layers/mlp/down/weight"]
    np.testing.assert_array_equal(found, [expected[0], 2 * levels.astype(np.float32)])


def test_a_module_with_bits_of_its_own(changed):
    def from_8_bits(tensors):
        tensors |= {name: each for name, each in tensors_in(STORED / "gptq-8").items() if UP in name}

    model = load(changed("gptq-4", from_8_bits, dynamic={r"+:.*\.1\.mlp\.up_proj": {"bits": 8}, "-:lm_head": {}}))
    four, eight = (weights(stored_model(name))["layers/mlp/up/weight"] for name in ("gptq-4", "gptq-8"))
    assert [part.values.dtype for part in model.params["layers"]["mlp"]["up"]["weight"].parts] == [np.uint8, np.int8]
    np.testing.assert_array_equal(weights(model)["layers/mlp/up/weight"], [four[0], eight[1]])


def test_experts_of_one_layer_take_the_widest_of_their_formats(changed):
    expert, original = "model.layers.1.mlp.experts.2.up_proj", weights(stored_model("compressed-4-experts"))
    levels = np.random.default_rng(0).integers(-127, 128, (32, 64), np.int8)

    def to_8_bits(tensors):
        del tensors[f"{expert}.weight_packed"], tensors[f"{expert}.weight_shape"]
        tensors |= {f"{expert}.weight": levels, f"{expert}.weight_scale": np.full((32, 1), 2, np.float32)}

    groups = {"4": {"weights": {"num_bits": 4, "group_size": 32}}, "8": {"format": "int-quantized", "weights": {}}}
    model = load(changed("compressed-4-experts", to_8_bits, config_groups=groups))
    original["layers/mlp/experts/up/weight"][1, 2] = 2.0 * levels
    np.testing.assert_equal(weights(model), original)
    found = {name: stack["weight"].parts for name, stack in model.params["layers"]["mlp"]["experts"].items()}
    assert {name: [part.packing for part in parts] for name, parts in found.items()} == {
        "gate": [2, 2],
        "up": [2, 1],
        "down": [2, 2],
    }


@pytest.mark.filterwarnings("ignore:config.json asks to quantize")
def test_a_16_bit_model_rounds_nvfp4s_scales_to_float16():
    exact = matrices(stored_model("modelopt-nvfp4"))
    for path, matrix in matrices(qj.load_model(STORED / "modelopt-nvfp4", "bfloat16")).items():
        assert support.bits(matrix.arrays) == support.bits(
            {"values": exact[path].values, "scales": np.asarray(exact[path].scales).astype(np.float16)}
        )


@pytest.mark.filterwarnings("ignore:config.json asks to quantize")
def test_modelopts_settings_in_a_file_of_their_own(tmp_path):
    support.change_json(
        (folder := support.copy(STORED / "modelopt-nvfp4", tmp_path / "copy")) / "config.json", quantization_config=None
    )
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert support.same_weights(load(folder), stored_model("modelopt-nvfp4"))


def test_autogptqs_biases_of_zeros(changed):
    folder = changed("gptq-4", lambda tensors: tensors.update({f"{UP}.bias": np.zeros(96, np.float16)}))
    assert support.same_weights(load(folder), stored_model("gptq-4"))


def test_activations_are_not_quantized(changed):
    group = {"weights": {"num_bits": 4, "group_size": 32, "symmetric": False}, "input_activations": {"dynamic": True}}
    with pytest.warns(UserWarning, match="quantize activations or the cache, and neither"):
        model = load(changed("compressed-4", config_groups={"all": group}))
    assert support.same_weights(model, stored_model("compressed-4"))


@pytest.mark.parametrize(
    "name", ["awq", "gptq-4-desc-act", "compressed-4", "compressed-fp8", "compressed-fp4", "mlx-8"]
)
def test_each_tensor_that_is_missing_or_misshapen_is_named(name, changed):
    folder = changed(name)
    tensors = tensors_in(folder)
    own = [name for name in tensors if name.startswith(UP)]
    assert len(own) >= 2
    for tensor in own:
        support.replace_tensors(folder, tensors | {tensor: tensors[tensor][:-1]})
        with pytest.raises(qj.Qwen3Error, match=rf"model\.safetensors: the tensor {tensor} has the shape"):
            load(folder)
        if not tensor.endswith("weight_shape"):  # The config says the same.
            support.replace_tensors(folder, {name: each for name, each in tensors.items() if name != tensor})
            with pytest.raises(qj.Qwen3Error, match=rf"model\.safetensors lacks the tensor {tensor},"):
                load(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "tensor", "message"),
    [
        ("awq", "qweight", np.ones((64, 12), np.float32), "has the type F32, but config.json calls for I32"),
        ("awq", "weight", np.ones((96, 64), np.float16), "has no place"),
        ("awq", "g_idx", np.zeros(64, np.int32), "has no place"),
        ("gptq-4", "g_idx", np.full(64, 2, np.int32), "names groups other than 0 to 1"),
        ("gptq-4", "g_idx", np.full(64, -1, np.int32), "names groups other than 0 to 1"),
        ("gptq-4", "bias", np.ones(96, np.float16), "has no place"),
        ("compressed-4", "weight_shape", np.array([96, 60]), "says [96, 60]"),
        ("compressed-4", "input_scale", np.ones(1, np.float32), "has no place"),
    ],
)
def test_a_wrong_tensor_is_named(name, suffix, tensor, message, changed):
    with pytest.raises(qj.Qwen3Error, match=re.escape(f"{UP}.{suffix} {message}")):
        load(changed(name, lambda tensors: tensors.update({f"{UP}.{suffix}": tensor})))


def test_quantized_tensors_need_their_config(changed):
    support.change_json((folder := changed("awq")) / "config.json", quantization_config=None)
    with pytest.raises(qj.Qwen3Error, match=r"qweight, which is quantized. Give config\.json the quantization_config"):
        load(folder)
