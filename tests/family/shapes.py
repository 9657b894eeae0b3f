"""Small models of each new kind, in sizes that the kernels take."""

import dataclasses

import qwen3_jax as qj

_SHAPE = {"vocab_size": 320, "hidden_size": 128, "mlp_size": 64, "num_heads": 4, "num_kv_heads": 2, "head_dim": 64}

EXPERTS = qj.ModelConfig(**_SHAPE, architecture="qwen3_moe", num_layers=2, experts=qj.ExpertsConfig(count=8, chosen=3))
HYBRID = qj.ModelConfig(
    **_SHAPE,
    architecture="qwen3_next",
    num_layers=4,
    norm="rms_plus_one",
    attention_gate=True,
    rope_dim=16,
    delta_net=qj.DeltaNetConfig(layers=(0, 2), key_heads=2, value_heads=4, key_dim=16, value_dim=32),
    experts=qj.ExpertsConfig(count=8, chosen=2, shared_size=96),
)
WIDE_HYBRID = dataclasses.replace(
    HYBRID, head_dim=256, rope_dim=64, delta_net=dataclasses.replace(HYBRID.delta_net, key_dim=128, value_dim=128)
)
"""With the published models' head sizes, which have kernels of their own."""
CLASSIC = qj.ModelConfig(
    **_SHAPE,
    architecture="starcoder2",
    num_layers=2,
    norm="layer",
    activation="gelu_tanh",
    qk_norm=False,
    qkv_bias=True,
    out_bias=True,
    mlp_bias=True,
    head_bias=True,
)
