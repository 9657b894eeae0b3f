"""`python -m qwen3_jax` is the `qwen3-jax` command."""

from qwen3_jax.cli import main

main()
