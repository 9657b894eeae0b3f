"""Running the model through a cache: `prefill`, `decode_step`, `generate` and `score`."""

from qwen3_jax.generation.decode_step import decode_step
from qwen3_jax.generation.generate import generate
from qwen3_jax.generation.prefill import prefill
from qwen3_jax.generation.results import FinishReason, Generation, TokenScores
from qwen3_jax.generation.scoring import score

__all__ = ["FinishReason", "Generation", "TokenScores", "decode_step", "generate", "prefill", "score"]
