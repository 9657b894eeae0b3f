"""Files in, a `Decoder` out, and back."""

from qwen3_jax.checkpoint.draft import load_draft
from qwen3_jax.checkpoint.load import load_model
from qwen3_jax.checkpoint.peft import load_lora, save_lora
from qwen3_jax.checkpoint.write import convert, save

__all__ = ["convert", "load_draft", "load_lora", "load_model", "save", "save_lora"]
