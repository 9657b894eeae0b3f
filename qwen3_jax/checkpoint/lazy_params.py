"""What the writers of both formats are given."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from qwen3_jax.config import ModelConfig
from qwen3_jax.model.params import shapes_by_path


@dataclasses.dataclass(frozen=True)
class LazyParams:
    """Parameters that are fetched a part at a time, so that the host never holds them all."""

    config: ModelConfig
    dtypes: dict[str, np.dtype]
    fetch: Callable[[str, int | None], np.ndarray | jax.Array]
    """A parameter by its path: one layer of it, or for None the whole. On the host, unless it spans processes."""
    repeats_tied_head: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        """Bytes, by path."""
        shapes = shapes_by_path(self.config)
        return {path: math.prod(shape) * self.dtypes[path].itemsize for path, shape in shapes.items()}
