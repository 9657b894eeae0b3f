"""Fast, readable Qwen3 inference in JAX. Start with `load` for text, or `load_model` for tokens."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "Cache",
    "Chat",
    "Completion",
    "Decoder",
    "DeltaNetConfig",
    "ExpertsConfig",
    "FinishReason",
    "Generation",
    "GenerationError",
    "InvalidAnswerError",
    "Lora",
    "ModelConfig",
    "Qwen3Error",
    "Reply",
    "Request",
    "RopeScaling",
    "Sampling",
    "Score",
    "Snapshot",
    "Stream",
    "TokenLogprob",
    "TokenScores",
    "Tokenizer",
    "convert",
    "decode_step",
    "dequantize",
    "generate",
    "init_lora",
    "load",
    "load_draft",
    "load_lora",
    "load_model",
    "merge_lora",
    "named_config",
    "prefill",
    "quantize",
    "random_model",
    "save",
    "save_lora",
    "score",
]

if TYPE_CHECKING:
    from qwen3_jax.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """JAX takes seconds to import, so it comes with the first name that is used, and `--help` does without."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        public = importlib.import_module("qwen3_jax.public")
        globals().update({each: getattr(public, each) for each in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
