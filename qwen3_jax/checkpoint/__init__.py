"""Files in, a `Decoder` out, and back."""

from qwen3_jax.checkpoint.load import load_model
from qwen3_jax.checkpoint.source import locate
from qwen3_jax.checkpoint.write import convert, save

__all__ = ["convert", "load_model", "locate", "save"]
