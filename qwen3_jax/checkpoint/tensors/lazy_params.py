"""What the writers of both formats are given."""

import dataclasses
from collections.abc import Callable, Set
from typing import Any

import jax
import numpy as np

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.parameters.paths import Abstract, tree_bytes
from qwen3_jax.quantization.parts import from_parts, in_parts


@dataclasses.dataclass(frozen=True)
class LazyParams:
    """Parameters that are fetched a part at a time, so that the host never holds them all."""

    config: ModelConfig
    params: dict[str, Abstract]
    fetch: Callable[[str, int | None], Any]
    """One of `stacks` by its path: one layer of it, or for None the whole. On the host, unless it spans processes.

    It is an array, or if it is quantized a `Matrix` of arrays.
    """
    repeats_tied_head: bool = False
    two_level: Set[str] = frozenset()
    """As in `Reader`."""
    mtp_head: "LazyParams | None" = None
    """Its paths are those of `mtp_shapes`."""

    @property
    def parts(self) -> list["LazyParams"]:
        return [self, self.mtp_head] if self.mtp_head else [self]

    @property
    def stacks(self) -> dict[str, Any]:
        return in_parts(self.params)

    @property
    def sizes(self) -> dict[str, int]:
        """Bytes, by path."""
        return {path: tree_bytes(param) for path, param in self.stacks.items()}

    def dequantized(self, dtype: np.dtype) -> "LazyParams":
        """With each quantized matrix as a plain array of this type."""
        matrices = {path: param for path, param in self.stacks.items() if isinstance(param, Matrix)}
        plain = {path: jax.ShapeDtypeStruct(matrix.shape, dtype) for path, matrix in matrices.items()}

        def fetch(path: str, layer: int | None) -> Any:
            param = self.fetch(path, layer)
            return np.asarray(param.weights().astype(dtype)) if path in matrices else param

        return dataclasses.replace(self, params=from_parts(self.params, plain), fetch=fetch, two_level=frozenset())
