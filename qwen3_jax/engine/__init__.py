"""Continuous batching, on the host: which requests run in which rows and pages. Start reading at `engine.py`."""

from qwen3_jax.engine.engine import Engine, Usage
from qwen3_jax.engine.job import Job, NewTokens
from qwen3_jax.engine.served import ServedModel
from qwen3_jax.engine.weights_watch import WeightsWatch

__all__ = ["Engine", "Job", "NewTokens", "ServedModel", "Usage", "WeightsWatch"]
