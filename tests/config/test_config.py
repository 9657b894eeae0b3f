import dataclasses
import json
import math
from pathlib import Path

import pytest

from qwen3_jax.config import (
    RopeScaling,
    config_fields,
    config_names,
    named_config,
    parse_config,
    read_config,
    read_packings,
)
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters.paths import shapes_by_path

REAL = Path(__file__).parents[3] / "shared/data"
needs_real_configs = pytest.mark.skipif(not REAL.is_dir(), reason="needs published configs in ../shared/data")

FIELDS = {
    "model_type": "qwen3",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 40960,
}
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
HYBRID = {"model_type": "qwen3_5_text", "full_attention_interval": 2}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}


def test_named_sizes_have_the_parameters_that_their_names_say():
    billions = {name: sum(map(math.prod, shapes_by_path(named_config(name)).values())) / 1e9 for name in config_names()}
    expected = {"3-0.6b": 0.6, "3-1.7b": 1.7, "3-4b": 4.0, "3-8b": 8.2, "3-14b": 14.8, "3.5-27b": 26.9}
    expected |= {"3-30b-a3b": 30.5, "3-32b": 32.8, "3.5-35b-a3b": 34.7}
    assert [(name, round(size, 1)) for name, size in billions.items()] == [(f"qwen{n}", s) for n, s in expected.items()]
    assert named_config("Qwen3-8B") == named_config("qwen3-8b")
    with pytest.raises(Qwen3Error, match=r"no config named 'qwen3-7b'.*qwen3-8b"):
        named_config("qwen3-7b")


@needs_real_configs
def test_each_published_config_is_read():
    same_as = {f"Qwen{name[4:].upper()}": name for name in config_names()} | {
        "Qwen3-0.6B-FP8": "qwen3-0.6b",
        "Qwen3-32B-FP8": "qwen3-32b",
        "transformers4.57-1.7B-merged": "qwen3-1.7b",
        "transformers5-4B-merged": "qwen3-4b",
    }
    has = {
        "Qwen3-4B-Instruct-2507": {"rope_theta": 5e6, "max_context": 262144},
        "Qwen2.5-0.5B": {"head_dim": 64, "qkv_bias": True, "out_bias": False, "qk_norm": False, "sliding_window": None},
    }
    quantized = {"awq-Qwen3-4B": ("awq", 4, 128), "gptq-int8-Qwen3-0.6B": ("gptq", 8, 128)}
    quantized |= {"mlx-4bit-zen-eco": ("mlx", 4, 64), "mlx-q8-zen-nano": ("mlx", 8, 64)}
    # The text models' parameters, in billions.
    sizes = {"Qwen3-30B-A3B": 30.5, "Qwen3-Next-80B-A3B": 79.7, "Qwen3.5-27B": 26.9, "Qwen3.5-35B-A3B": 34.7}
    sizes["nvfp4-Qwen3.6-27B"] = 26.9
    refused = {"dspark-Qwen3-8B": "DSparkDraftModel"}
    paths = list(REAL.glob("*/*/config.json"))
    assert len(paths) >= 19
    for path in paths:
        name = path.parent.name
        if name in same_as:
            assert read_config(path) == named_config(same_as[name])
        if name in has:
            assert has[name].items() <= dataclasses.asdict(read_config(path)).items()
        elif name in refused:
            with pytest.raises(Qwen3Error, match=refused[name]):
                read_config(path)
        elif name in sizes:
            config = read_config(path)
            assert round(sum(map(math.prod, shapes_by_path(config).values())) / 1e9, 1) == sizes[name]
            assert (config.layer_group, config.rope_dim) in (((False,), None), ((True, True, True, False), 64))
            assert parse_config(config_fields(config, "bfloat16", json.loads(path.read_text()))) == config
        elif name not in same_as:
            (packing,) = read_packings(json.loads(path.read_text()))
            assert (packing.format, packing.bits, packing.block[1]) == quantized[name]
            assert read_config(path).architecture == "qwen3"


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "yarn"} | YARN},
        {"rope_theta": 500000, "rope_scaling": {"type": "yarn"} | YARN},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5e5} | YARN},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5e5} | YARN, "rope_scaling": {}},
        # Qwen's instructions, followed on a config that transformers 5 wrote.
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": {"rope_type": "yarn"} | YARN},
    ],
)
def test_yarn_in_each_spelling_and_as_an_argument(spelling):
    config = parse_config(FIELDS | spelling)
    assert config.rope_scaling == RopeScaling(kind="yarn", factor=4, original_context=32768)
    assert (config.rope_theta, config.max_context) == (5e5, 131072)
    assert config == parse_config(FIELDS | {"rope_theta": 5e5}).with_rope_scaling({"rope_type": "yarn"} | YARN)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"head_dim": 128, "qk_norm": True, "tied_head": False, "rope_theta": 1e4}),
        ({"model_type": "llama", "num_key_value_heads": None}, {"head_dim": 16, "num_kv_heads": 4, "qk_norm": False}),
        (MOE | {"use_sliding_window": True}, {"mlp_size": 8, "head_dim": 16, "sliding_layers": (0, 1, 2)}),
        (
            {"model_type": "starcoder2", "use_bias": False, "hidden_act": "gelu"},
            {"mlp_bias": False, "activation": "gelu"},
        ),
        ({"model_type": "phi3", "sliding_window": 9}, {"sliding_layers": (0, 1, 2), "norm_eps": 1e-5}),
        (HYBRID, {"layer_group": (True, False, True)}),
        ({"attention_bias": True}, {"qkv_bias": True, "out_bias": True}),
        ({"sliding_window": 8, "max_window_layers": 0}, {"sliding_window": None}),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3}, {"sliding_window": None}),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, {"sliding_layers": (1, 2)}),
        (
            {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention", "full_attention"]},
            {"sliding_window": 4096, "sliding_layers": (0,)},
        ),
    ],
)
def test_options_are_read_and_written_back(changes, expected):
    config = parse_config(FIELDS | changes)
    assert {name: getattr(config, name) for name in expected} == expected
    again = parse_config(json.loads(json.dumps(config_fields(config, "float32"))))
    assert (again, hash(again)) == (config, hash(config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma', which is not implemented"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "architectures is"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, 'rope_scaling.rope_type is "dynamic"'),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "alpha": 1}}, "rope_parameters.alpha .* not impl"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
        ({"rope_scaling": {"type": "yarn"}}, "no factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 0.5}}, "factor must be"),
        ({"rope_scaling": "yarn"}, "rope_scaling .* should be a dict"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types has linear_attention"),
        (MOE | {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (MOE | {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        (MOE | {"num_experts_per_tok": 5}, "cannot choose 5 experts out of 4"),
        ({"model_type": "qwen3_5"}, "text_config must be a dict"),
        ({"model_type": "qwen3_5", "text_config": FIELDS | {"hidden_act": "gelu"}}, "text_config.hidden_act"),
        ({"model_type": "qwen3_5_text"}, "some, but not all"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
        (HYBRID | {"output_gate_type": "sigmoid"}, 'output_gate_type is "sigmoid"'),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ({"model_type": "qwen3_5", "text_config": FIELDS | HYBRID, "is_causal": False}, "is_causal is false"),
        ({"rope_parameters": {"mrope_section": [2, 2, 2]}}, "mrope_section"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"model_type": "phi3", "rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling is not implemented"),
        ({"model_type": "starcoder2", "hidden_act": "silu"}, "hidden_act"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"layer_types": ["sliding_attention"] * 3}, "needs use_sliding_window"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes.*Use an AWQ"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config.weight_block_size is missing"),
        ({"num_key_value_heads": 3}, r"heads \(4\) must be a multiple"),
        ({"head_dim": 7}, "head_dim must be even"),
        ({"hidden_size": -1}, "hidden_size is -1"),
        ({"hidden_size": 6.5}, "hidden_size is 6.5"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps is NaN"),
    ],
)
def test_refusals_name_the_file_and_the_key(changes, message, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(FIELDS | changes))
    with pytest.raises(Qwen3Error, match=rf"config\.json: .*{message}"):
        read_config(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(FIELDS, indent=2), encoding, newline="\r\n")
    assert read_config(path) == parse_config(FIELDS)


@pytest.mark.parametrize(("text", "message"), [("", "not valid JSON"), ('{"a": 1,}', "line 1"), ("[]", "JSON object")])
def test_a_file_that_is_no_json_object(text, message, tmp_path):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(Qwen3Error, match=rf"config\.json.*{message}"):
        read_config(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda config: dataclasses.replace(config, rope_scaling=YARN), "use config.with_rope_scaling"),
        (lambda config: dataclasses.replace(config, rope_theta=0), "rope_theta must be a number above 0, got 0"),
        (lambda config: dataclasses.replace(config, norm_eps=math.nan), "norm_eps must be .* got nan"),
        (lambda config: RopeScaling(kind="yarn", factor="2", original_context=8), "factor must be .* got '2'"),
        (lambda config: RopeScaling(kind="yarn", factor=2, original_context=0), "original_context must be"),
        (lambda config: named_config(config), "no config named ModelConfig"),
    ],
)
def test_mistakes_in_a_config_made_in_python(make, message):
    with pytest.raises(Qwen3Error, match=message):
        make(parse_config(FIELDS))


def test_a_scaled_context_ends_where_positions_do():
    assert parse_config(FIELDS).with_rope_scaling({"type": "yarn", "factor": 1e308}).max_context == 2**31 - 1


def test_a_config_that_no_file_can_describe_is_not_written():
    with pytest.raises(Qwen3Error, match="no way to say mlp_bias=True"):
        config_fields(dataclasses.replace(parse_config(FIELDS), mlp_bias=True), "float32")
