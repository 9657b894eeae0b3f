"""The one model definition. Start at `decoder.py`."""

from qwen3_jax.model.adapt import init_lora, merge_lora
from qwen3_jax.model.decoder import Decoder, vocab_size
from qwen3_jax.model.lora import Lora
from qwen3_jax.model.params import param_shapes
from qwen3_jax.model.quantize import dequantize, quantize
from qwen3_jax.model.random import random_model

__all__ = [
    "Decoder",
    "Lora",
    "dequantize",
    "init_lora",
    "merge_lora",
    "param_shapes",
    "quantize",
    "random_model",
    "vocab_size",
]
