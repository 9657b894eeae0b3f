"""A line that says why a call is slow to start."""

from typing import Self

import tqdm

from qwen3_jax.engine import Engine
from qwen3_jax.progress import progress_bar

_PATIENCE_SECONDS = 0.5


class CompilingLine:
    """Around a wait for news, after which the line is gone, so that it never mixes with what the caller prints."""

    def __init__(self, engine: Engine, *, enabled: bool):
        self.timeout = _PATIENCE_SECONDS if enabled else None
        """How long to wait between calls of `update`."""
        self._engine = engine
        self._line: tqdm.tqdm | None = None

    def update(self) -> None:
        if self._line is not None:
            self._line.refresh()
        elif self._engine.is_compiling:
            self._line = progress_bar("Compiling for this model and batch size", 0, bar_format="{desc} [{elapsed}]")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._line is not None:
            self._line.close()
