"""The inputs that transformers and this package are compared on."""

from pathlib import Path

import numpy as np

STORED = Path(__file__).parent / "stored"

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
# Stored logits cover every position, but only every so many ids; the live comparison covers all.
STORED_ID_STRIDE = 251

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "17 + 25 = 42, 130 - 7 =",
    "Il était une fois, à Zürich,",
    "北京是中国的 🙂",
    "A",
    '{"name": "Ada", "languages": [',
    [{"role": "user", "content": "Why is the sky blue?"}],
    [{"role": "system", "content": "Answer in verse."}, {"role": "user", "content": "What is a cache?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "List ten rivers."},
    ],
]

_SHAPE = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
# Both prompts reach past the window and the original context, and so does what is generated after them.
_STRETCH = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}

SMALL_MODELS = {
    "qwen3-tied": ("qwen3", _SHAPE | {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3-untied-yarn": (
        "qwen3",
        _SHAPE | {"head_dim": 16, "attention_bias": True, "rope_parameters": {"rope_type": "yarn"} | _STRETCH},
    ),
    "qwen2-sliding": ("qwen2", _SHAPE | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "llama-biases-llama3": (
        "llama",
        _SHAPE
        | {"attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _STRETCH},
    ),
    "llama-linear": (
        "llama",
        _SHAPE | {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}},
    ),
}
SMALL_PROMPTS = [[(7 * i * i + 3 * i + length) % 96 for i in range(length)] for length in (40, 33)]


def padded(rows):
    """Tokens padded on the right, and lengths."""
    width = max(map(len, rows))
    return np.array([[*row, *[0] * (width - len(row))] for row in rows]), np.array([len(row) for row in rows])


def relative_error(found, expected):
    """The largest error at any position, against the largest logit at that position."""
    return (np.abs(found - expected).max(-1) / np.abs(expected).max(-1)).max()
