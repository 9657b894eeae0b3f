"""The adapters that PEFT and this package are compared on."""

from pathlib import Path

import jax
import numpy as np

STORED = Path(__file__).parent / "stored"
TOKENS = np.array([[(7 * i * i + 3 * i + 5) % 96 for i in range(24)]])

ADAPTERS = {
    "dense": (
        "qwen3-tied",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"layers.1.self_attn.q_proj": 5, "down_proj": 1},
            "alpha_pattern": {r"^model\.layers\.0\..*v_proj": 1.5},
        },
    ),
    "dense-whole-modules": (
        "qwen3-tied",
        {
            "target_modules": r".*\.1\.self_attn\.(q|k|o)_proj",
            "modules_to_save": ["lm_head", "norm", "0.input_layernorm", "k_proj"],
        },
    ),
    "hybrid": (
        "qwen3_5",
        {
            "target_modules": ["q_proj", "v_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "up_proj"],
            "layers_to_transform": [1, 3, 5],
            "exclude_modules": ["3.mlp.up_proj"],
        },
    ),
    "hybrid-experts": (
        "qwen3_next",
        {"target_modules": ["in_proj_qkvz", "in_proj_ba", "o_proj", "shared_expert.down_proj"]},
    ),
    "classic": ("starcoder2", {"target_modules": "all-linear", "modules_to_save": ["embed_tokens"]}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
}
"""For each, its base among the stored small models, and the keywords of its `LoraConfig`."""
_BOTH = ["embed_tokens", "lm_head"]
VOCABULARY_ADAPTERS = {
    "embedding-of-tied": ("qwen3-tied", {"target_modules": ["embed_tokens", "q_proj"]}, {}),
    "embedding-and-head": ("qwen2-sliding", {"target_modules": _BOTH}, {}),
    "head-of-tied": ("qwen3-tied", {"target_modules": ["lm_head"]}, {"save_embedding_layers": False}),
    "kept-tied": ("qwen3-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, {}),
    "saved-twice": ("qwen3-tied", {"modules_to_save": _BOTH}, {"save_embedding_layers": True}),
    "head-saved-twice": ("qwen3-tied", {"modules_to_save": ["lm_head"]}, {"save_embedding_layers": True}),
    "grown": ("qwen2-sliding", {"modules_to_save": _BOTH}, {"rows": 99}),
    "grown-and-adapted": ("qwen3-tied", {"target_modules": ["embed_tokens"]}, {"rows": 99}),
    "shrunk": ("qwen3-tied", {}, {"rows": 95, "save_embedding_layers": True}),
}
"""The same, with the keywords of `save_pretrained`, and the `rows` that the embedding is resized to."""


def last_ids(name):
    return np.arange(-6, 0)[None] + VOCABULARY_ADAPTERS[name][2].get("rows", 96)


def with_noise(lora, seed=0):
    """An adapter that changes the model."""
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: leaf + 0.1 * random.standard_normal(leaf.shape, np.float32), lora)
