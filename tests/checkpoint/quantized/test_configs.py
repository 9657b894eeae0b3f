"""What a `quantization_config` may say, and what is refused before any tensor is looked at."""

import pytest

from qwen3_jax.config import Packing, quantization_fields, read_packings
from qwen3_jax.errors import Qwen3Error

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AUTO_ROUND = AWQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
ROUNDING = Packing("pack-quantized", 4, (1, 128), rounds_activations=True)
MLX = {"bits": 4, "group_size": 64}


def compressed(weights=None, group=None, **keys):
    groups = {"a": {"weights": {"num_bits": 4, "group_size": 128} | (weights or {})} | (group or {})}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | keys


@pytest.mark.parametrize(
    ("scheme", "packing"),
    [
        (AWQ | {"version": "GEMM", "zero_point": False}, Packing("awq", 4, (1, 128), zero_points=True)),
        (GPTQ | {"group_size": -1, "format": "gptq_v2"}, Packing("gptq_v2", 4, (1, None), zero_points=True)),
        (compressed({"actorder": "weight"}, sparsity_config={}), Packing("pack-quantized", 4, (1, 128))),
        (compressed({"actorder": "group"}), Packing("pack-quantized", 4, (1, 128), reordered=True)),
        (AUTO_ROUND | {"extra_config": {"gate": {"bits": 16}}}, Packing("awq", 4, (1, 128), zero_points=True)),
        (compressed(group={"input_activations": {"dynamic": False}}), ROUNDING),
        (compressed(kv_cache_scheme={"num_bits": 8}), ROUNDING),
        (
            {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "static"},
            Packing("fp8", 8, (8, 8), floats=True, rounds_activations=True),
        ),
        (MLX | {"lm_head": False, "model.embed_tokens": True}, Packing("mlx", 4, (1, 64))),
    ],
)
def test_spellings(scheme, packing):
    assert read_packings({"quantization_config": scheme}) == (packing,)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "hqq"}, "quantized with hqq, which is not implemented"),
        (AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}, 'packing_format is "auto_round:gptqmodel"'),
        (AUTO_ROUND | {"data_type": "mx_fp"}, 'data_type is "mx_fp"'),
        (AUTO_ROUND | {"extra_config": {"up": {"bits": 2}}}, "extra_config.up.bits is 2"),
        (AUTO_ROUND | {"bits": 8}, "AWQ's layout in 8 bits"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "ModelOpt's NVFP4_SVD"),
        ({"activation_scheme": "static"}, "no quant_method"),
        ("awq", "quantized with 'awq'"),
        (AWQ | {"version": "gemv"}, 'version is "gemv", which is not implemented'),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "bits is 8, which is not implemented"),
        (GPTQ | {"bits": 3}, "bits is 3, which is not implemented; it must be 4 or 8"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is true"),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype is "int16"'),
        (GPTQ | {"rotation": "hadamard"}, 'rotation is "hadamard", and this key is not implemented'),
        (GPTQ | {"dynamic": {"up": {"bits": 2}}}, "dynamic.up.bits is 2"),
        (MLX | {"mode": "mxfp4"}, 'mode is "mxfp4"'),
        (MLX | {"lm_head": {"bits": 6, "group_size": 64}}, "lm_head.bits is 6"),
        (compressed(format="nvfp4-pack-quantized"), "floats other than symmetric FP8, NVFP4 and MXFP4"),
        (compressed({"type": "float"}), "floats other than symmetric FP8"),
        (compressed({"strategy": "token"}), 'strategy is "token"'),
        (compressed(transform_config={"config_groups": {}}), "transform_config is"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_refusals(scheme, message):
    with pytest.raises(Qwen3Error, match=f"quantization_config.*{message}"):
        read_packings({"quantization_config": scheme})


def test_written_targets_name_layers_only_where_they_differ():
    four, eight = Packing("pack-quantized", 4, (1, 32)), Packing("naive-quantized", 8, (1, None), floats=True)
    modules = {f"model.layers.{layer}.mlp.experts.{expert}.w2": four for layer in (1, 10) for expert in (0, 1)}
    fields = quantization_fields(modules | {"model.layers.1.q": four, "model.layers.10.q": eight})
    assert read_packings({"quantization_config": fields}) == (four, eight)
    assert [group["targets"] for group in fields["config_groups"].values()] == [
        [r"re:(.*\.)?layers\.\d+\.mlp\.experts\.\d+\.w2$", r"re:(.*\.)?layers\.1\.q$"],
        [r"re:(.*\.)?layers\.10\.q$"],
    ]
