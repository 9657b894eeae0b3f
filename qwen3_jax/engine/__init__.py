"""Continuous batching, on the host: which requests run in which rows and pages. Start reading at `engine.py`."""

from qwen3_jax.engine.engine import Engine
from qwen3_jax.engine.job import Job, NewTokens
from qwen3_jax.engine.served import ServedModel, WeightsWatch

__all__ = ["Engine", "Job", "NewTokens", "ServedModel", "WeightsWatch"]
