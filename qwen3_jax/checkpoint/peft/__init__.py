"""LoRA adapters in PEFT's files: `adapter_config.json` and `adapter_model.safetensors`."""

from qwen3_jax.checkpoint.peft.reading import Adapter, find_adapter, load_lora, open_adapter
from qwen3_jax.checkpoint.peft.writing import save_lora

__all__ = ["Adapter", "find_adapter", "load_lora", "open_adapter", "save_lora"]
