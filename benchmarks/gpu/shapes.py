"""The `config.json` of each shape that the benchmarks run."""

import json
from pathlib import Path
from typing import Any

FAMILY = {
    "hybrid-9b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "max_position_embeddings": 262144,
        "hidden_size": 4096,
        "intermediate_size": 12288,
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
    """`size` is one of `FAMILY`, or the end of the name of a file in `configs/`."""
    if size in FAMILY:
        return FAMILY[size]
    [path] = (Path(__file__).parents[2] / "configs").glob(f"*-{size}.json")
    return json.loads(path.read_text())
