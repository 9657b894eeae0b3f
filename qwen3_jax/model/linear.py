"""A weight matrix, its bias, and what an adapter adds to it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels import project
from pallas_kernels.common.matrix import LowRank
from pallas_kernels.common.mixed import Stack, stack_of
from pallas_kernels.common.multiply import product
from pallas_kernels.common.operands import of_layer
from pallas_kernels.gpu import limits
from qwen3_jax.model.context import Compute, Context, Index
from qwen3_jax.model.norm import Norm


class Linear(nnx.Module):
    def __init__(
        self,
        weight: Float[Array, "*stack out in"] | Stack,
        bias: Float[Array, "*stack out"] | None = None,
        update: LowRank | None = None,
    ):
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)
        self.update = None if update is None else nnx.data(update)

    def __call__(
        self,
        x: Float[Array, "*tokens in"],
        layer: Index,
        compute: Compute,
        *,
        norm: Norm | None = None,
        gate: "Linear | None" = None,
        residual: Float32[Array, "*tokens out"] | None = None,
        out_dtype: DTypeLike = jnp.float32,
    ) -> Float[Array, "*tokens out"]:
        """`silu(gate(h)) * self(h)` or `residual + self(h)`, where `h` is `norm(x)`: one operation, if it can be."""
        by_row = compute.row_adapters is not None
        if gate is not None and (by_row or gate.bias is not None or limits.unsupported_pair(self.matrix, gate.matrix)):
            gated = jax.nn.silu(gate(x, layer, compute, norm=norm)) * self(x, layer, compute, norm=norm)
            return gated.astype(out_dtype)

        rows = x.reshape(-1, x.shape[-1])
        added = None if residual is None else residual.reshape(len(rows), -1)
        if by_row and self.update is not None:
            terms = _adapters_terms(rows if norm is None else norm(rows, layer), of_layer(self.update, layer), compute)
            added = terms if added is None else added + terms
        rows, fused_norm = (rows, {}) if norm is None else norm.fused(rows, layer)
        y = project(
            rows,
            self.matrix,
            layer=layer,
            **fused_norm,
            bias=None if self.bias is None else self.bias[...],
            gate=None if gate is None else gate.matrix,
            residual=added,
            update=None if by_row else self.update,
            gate_update=None if gate is None else gate.update,
            operand_dtype=compute.dtype,
            out_dtype=out_dtype,
            implementation=compute.implementation,
        )
        return y.reshape(*x.shape[:-1], -1)

    @property
    def matrix(self) -> Stack:
        return stack_of(self.weight.get_value())

    def input_dtype(self, context: Context) -> DTypeLike:
        """In which an operation should hand its result over. The kernel for one plain token multiplies in float32."""
        return jnp.float32 if context.token_positions.size == 1 and self.update is None else context.compute.dtype


def _adapters_terms(h: Float[Array, "tokens in"], update: LowRank, compute: Compute) -> Float32[Array, "tokens out"]:
    """Each token's own `b @ (a @ h)`. All adapters together are small beside the matrix, so all are multiplied."""
    assert compute.row_adapters is not None
    batch, adapters = compute.row_adapters.shape
    shrunk = product("ti,ri->tr", h, update.a, compute.dtype).reshape(batch, len(h) // batch, adapters, -1)
    own = jnp.where(compute.row_adapters[:, None, :, None], shrunk, 0).reshape(len(h), -1)
    return product("tr,or->to", own, update.b, compute.dtype)
