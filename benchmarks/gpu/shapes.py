"""The `config.json` of each shape that the benchmarks run."""

import json
from pathlib import Path
from typing import Any

FAMILY = {
    "30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "hybrid-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
        "hidden_size": 1024,
        "intermediate_size": 3584,
    },
}


def config_json(size: str) -> dict[str, Any]:
    return FAMILY.get(size) or json.loads((Path(__file__).parents[2] / f"configs/qwen3-{size}.json").read_text())
