"""The one model definition. Start at `decoder.py`."""

from qwen3_jax.model.decoder import Decoder, vocab_size
from qwen3_jax.model.params import param_shapes
from qwen3_jax.model.quantize import dequantize, quantize
from qwen3_jax.model.random import random_model

__all__ = ["Decoder", "dequantize", "param_shapes", "quantize", "random_model", "vocab_size"]
