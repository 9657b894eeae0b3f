"""An attention kernel that has only a backward pass, under every transformation of JAX.

`jax.custom_vjp` would forbid `jvp`. So here a derivative is an operation of its own, which is linear in the tangents.
A gradient transposes that into the kernel's backward pass, and all else is left to the plain form.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Attend = Callable[..., Array]
"""Of `q`, `k`, `v` and any integer arrays, which all start with the batch. The result is like `q`."""

_Part = Literal["value", "tangent", "cotangents"]
"""Its operands are those of an `Attend`, after as many further ones as `_LINEAR_OPERANDS` says."""
_LINEAR_OPERANDS = {"value": 0, "tangent": 3, "cotangents": 1}

_attention = Primitive("fused_attention")
_attention.multiple_results = True


def with_every_derivative(fused: Attend, plain: Attend, *operands: Array) -> Array:
    """`plain(*operands)`. On an NVIDIA GPU, its value and its gradient are those of `fused`."""
    return _attention.bind(*operands, part="value", fused=fused, plain=plain)[0]


def _compute(attend: Attend, part: _Part, *operands: Array) -> Sequence[Array]:
    linear, (q, k, v, *integers) = operands[: _LINEAR_OPERANDS[part]], operands[_LINEAR_OPERANDS[part] :]

    def of_floats(*floats: Array) -> Array:
        return attend(*floats, *integers)

    if part == "value":
        return [of_floats(q, k, v)]
    if part == "tangent":
        return [jax.jvp(of_floats, (q, k, v), linear)[1]]
    return list(jax.vjp(of_floats, q, k, v)[1](*linear))


def _on_a_gpu(*operands: Array, part: _Part, fused: Attend, plain: Attend) -> Sequence[Array]:
    return _compute(plain if part == "tangent" else fused, part, *operands)


def _elsewhere(*operands: Array, part: _Part, fused: Attend, plain: Attend) -> Sequence[Array]:
    return _compute(plain, part, *operands)


def _results(*operands: Any, part: _Part, **_: Attend) -> Sequence[Any]:
    q, k, v, *_integers = operands[_LINEAR_OPERANDS[part] :]
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in ([q, k, v] if part == "cotangents" else [q])]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, part: _Part, **forms: Attend) -> tuple[Any, Any]:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    if part != "value":
        return jax.jvp(functools.partial(_elsewhere, part=part, **forms), list(primals), tangents)
    value = _attention.bind(*primals, part="value", **forms)
    return value, _attention.bind(*tangents[:3], *primals, part="tangent", **forms)


def _transpose(cotangents: Sequence[Any], *operands: Any, part: _Part, **forms: Attend) -> list[Array | None]:
    assert part == "tangent"
    tangents, primals = operands[:3], operands[3:]
    found = _attention.bind(ad.instantiate_zeros(cotangents[0]), *primals, part="cotangents", **forms)
    wanted = [each if ad.is_undefined_primal(tangent) else None for each, tangent in zip(found, tangents, strict=True)]
    return wanted + [None] * len(primals)


def _as_more_rows(operands: Sequence[Array], axes: Sequence[int | None], **options: Any) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    mapped = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
    results = _attention.bind(*(x.reshape(-1, *x.shape[2:]) for x in mapped), **options)
    return [x.reshape(size, -1, *x.shape[1:]) for x in results], [0] * len(results)


_attention.def_impl(jax.jit(_attention.bind, static_argnames=("part", "fused", "plain")))
_attention.def_abstract_eval(_results)
mlir.register_lowering(_attention, mlir.lower_fun(_elsewhere))
mlir.register_lowering(_attention, mlir.lower_fun(_on_a_gpu), platform="cuda")
ad.primitive_jvps[_attention] = _jvp
ad.primitive_transposes[_attention] = _transpose
batching.primitive_batchers[_attention] = _as_more_rows
