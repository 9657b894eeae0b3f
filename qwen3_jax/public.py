"""The names that `import qwen3_jax` offers."""

from qwen3_jax.cache import Cache, Snapshot
from qwen3_jax.checkpoint import convert, load_draft, load_lora, load_model, save, save_lora
from qwen3_jax.config import DeltaNetConfig, ExpertsConfig, ModelConfig, RopeScaling, named_config
from qwen3_jax.errors import GenerationError, InvalidAnswerError, Qwen3Error
from qwen3_jax.generation import FinishReason, Generation, TokenScores, decode_step, generate, prefill, score
from qwen3_jax.model import Decoder, Lora
from qwen3_jax.sampling import Sampling
from qwen3_jax.text.chat.chat import Chat
from qwen3_jax.text.llm import LLM
from qwen3_jax.text.loading import load
from qwen3_jax.text.request import Request
from qwen3_jax.text.results.types import Completion, Reply, Score, TokenLogprob
from qwen3_jax.text.running.stream import Stream
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer
from qwen3_jax.weights import dequantize, init_lora, merge_lora, quantize, random_model
