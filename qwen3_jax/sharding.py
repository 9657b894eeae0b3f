"""How a model lies on a mesh: heads, MLP width and vocabulary over "model", and batches over "data"."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, Sharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from pallas_kernels import KeyValues
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed
from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error

DATA, MODEL = "data", "model"

AnyMesh = Mesh | AbstractMesh
Method = TypeVar("Method", bound=Callable[..., Any])

# The axis of each parameter that is split, from the end. The first matrix of a block is split by its outputs and the
# last by its inputs, so a block needs one sum over the devices. Whatever is not listed is on every device.
_SPLIT_AXIS = {
    "embedding": -2,
    "head": -2,
    "layers/attention/qkv/weight": -2,
    "layers/attention/qkv/bias": -1,
    "layers/attention/out/weight": -1,
    "layers/mlp/gate/weight": -2,
    "layers/mlp/gate/bias": -1,
    "layers/mlp/up/weight": -2,
    "layers/mlp/up/bias": -1,
    "layers/mlp/down/weight": -1,
    # Each device has a slice of every expert, so that all have the same work whichever experts are chosen.
    "layers/mlp/experts/gate/weight": -2,
    "layers/mlp/experts/up/weight": -2,
    "layers/mlp/experts/down/weight": -1,
    "layers/mlp/shared/gate/weight": -2,
    "layers/mlp/shared/up/weight": -2,
    "layers/mlp/shared/down/weight": -1,
    "layers/delta_net/inputs/weight": -2,
    "layers/delta_net/conv": -2,
    "layers/delta_net/log_rate": -1,
    "layers/delta_net/step_bias": -1,
    "layers/delta_net/out/weight": -1,
}


def split_axis(path: str) -> int | None:
    """The parts of a `Mixed` stack, whose paths end in their numbers, are split as it is."""
    return _SPLIT_AXIS.get(path.rstrip("/0123456789"))


def follows_sum(path: str) -> bool:
    """Whether this is the bias of a matrix whose products are summed over the devices."""
    return path.endswith("/bias") and split_axis(path.removesuffix("bias") + "weight") == -1


def default_device() -> jax.Device:
    """Where a new array goes."""
    default = jax.config.values["jax_default_device"]  # None, the name of a platform, or a device.
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default


def tensor_parallel_mesh(count: int) -> Mesh:
    """The first `count` devices, all on the "model" axis."""
    if not 1 <= count <= jax.device_count():
        raise Qwen3Error(
            f"a mesh can have from 1 to the {jax.device_count()} {jax.default_backend()} device(s) that JAX sees, "
            f"got {count}"
        )
    return jax.make_mesh((1, count), (DATA, MODEL), (AxisType.Auto,) * 2, devices=jax.devices()[:count])


def check_mesh(mesh: Mesh | None, config: ModelConfig) -> None:
    if mesh is None:
        return
    example = f'such as jax.make_mesh((1, 2), ("{DATA}", "{MODEL}"))'
    if not isinstance(mesh, Mesh):
        raise Qwen3Error(f"mesh must be a jax.sharding.Mesh, {example}, got {mesh!r}")
    if not mesh.axis_names or not set(mesh.axis_names) <= {DATA, MODEL}:
        raise Qwen3Error(f"the mesh's axes must be '{DATA}', '{MODEL}' or both, {example}, got {mesh.axis_names}")
    ways = mesh.shape.get(MODEL, 1)
    key_heads = config.delta_net.key_heads if config.delta_net else 0
    shared_size = config.experts.shared_size if config.experts else 0
    if (common := math.gcd(config.num_kv_heads, config.mlp_size, key_heads, shared_size)) % ways:
        fits = [n for n in range(1, common + 1) if not common % n]
        linear = f", {key_heads} linear key heads" if key_heads else ""
        linear += f", shared expert of {shared_size}" if shared_size % ways else ""
        raise Qwen3Error(
            f"the mesh's '{MODEL}' axis has {ways} devices, which does not divide the model's {config.num_kv_heads} "
            f"key/value heads{linear} and MLP width of {config.mlp_size}. Give it {' or '.join(map(str, fits))}, "
            f"and put other devices on the '{DATA}' axis"
        )


def param_sharding(mesh: Mesh | None, path: str, shape: tuple[int, ...]) -> Sharding:
    """With no mesh, the default device."""
    if mesh is None:
        return make_single_device_sharding(default_device())
    spec = (dividing(mesh, MODEL, shape[axis]) if axis == split_axis(path) else None for axis in range(-len(shape), 0))
    return NamedSharding(mesh, P(*spec))


def placed(mesh: Mesh | None, params: Mapping[str, Any]) -> dict[str, Any]:
    """Abstract parameters by path, with their shardings.

    Where a shard's edge would cut a group of a quantized matrix, all its groups are split into smaller ones.
    """

    def place(path: str, param: Any) -> Any:
        if isinstance(param, Mixed):
            return param.map(functools.partial(place, path))
        where = param_sharding(mesh, path, param.shape)
        if isinstance(param, Matrix):
            param = _in_whole_groups(path, param, ways=param.shape[-1] // where.shard_shape(param.shape)[-1])
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where), param)

    return {path: place(path, param) for path, param in params.items()}


def remade(mesh: Mesh | None, path: str, make: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """`make(*arrays, **options)`, jitted with static options: the parameter at this path, as `placed` has it."""
    return _remade(mesh, path, make, tuple(options.items()), *arrays)


# An array that is not read may be the only one that brings the mesh's devices.
@jax.jit(static_argnums=(0, 1, 2, 3), keep_unused=True)
def _remade(mesh: Mesh | None, path: str, make: Callable[..., Any], options: tuple, *arrays: Any) -> Any:
    if mesh is None:
        return make(*arrays, **dict(options))

    def made() -> Any:
        param = make(*map(_retyped, arrays), **dict(options))
        return param.split(placed(mesh, {path: param})[path].groups) if isinstance(param, Matrix) else param

    def specs(param: Any) -> Any:
        return jax.tree.map(lambda _: cast(NamedSharding, param_sharding(mesh, path, param.shape)).spec, param)

    return _with_auto_axes(mesh, made, specs)


def bytes_on_a_device(mesh: Mesh | None, params: Mapping[str, Any]) -> int:
    arrays = jax.tree.leaves(placed(mesh, params))
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


def _in_whole_groups(path: str, matrix: Matrix, ways: int) -> Matrix:
    if matrix.values.shape[-1] % ways:
        raise Qwen3Error(
            f"{ways} devices would each get an odd number of the {matrix.shape[-1]} columns of {path}, whose 4-bit "
            f"levels are stored in pairs. Give the mesh's '{MODEL}' axis fewer devices, or use 8 bits"
        )
    shapes = matrix.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype))
    return jax.eval_shape(lambda matrix: matrix.split(math.lcm(matrix.groups, ways)), shapes)


def batch_and_head_axes(mesh: AnyMesh, batch: int) -> tuple[str | None, str | None]:
    return dividing(mesh, DATA, batch), MODEL if MODEL in mesh.shape else None


def cache_ways(mesh: Mesh | None, batch: int) -> int:
    """Into how many parts a cache is split."""
    return math.prod(mesh.shape[axis] for axis in batch_and_head_axes(mesh, batch) if axis) if mesh else 1


def mesh_of(array: Any) -> Mesh | None:
    """The mesh of a parameter that was taken from a sharded model. A traced one does not know its devices."""
    if isinstance(array, jax.core.Tracer) or not isinstance(found := getattr(array, "sharding", None), NamedSharding):
        return None
    return found.mesh if isinstance(found.mesh, Mesh) and set(found.mesh.axis_names) <= {DATA, MODEL} else None


def without_explicit_axes(array: Any) -> Any:
    """Token ids and lengths are small, so every device gets them all, and no code outside the model needs a rule."""
    if not isinstance(array, jax.Array) or not any((place := jax.typeof(array).sharding).spec):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh_of(array) or place.mesh, P()))


def on_mesh(method: Method) -> Method:
    """For a function whose first argument is a model: runs it through `run_sharded` on the model's mesh."""

    @functools.wraps(method)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        return run_sharded(model.mesh, method, model, *args, **kwargs)

    return cast(Method, wrapper)


def run_sharded(mesh: AnyMesh | None, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with every axis Auto, so that the compiler shards it and one definition serves every mesh.

    Of the results, a cache stays sharded and all else is on every device. So sampling and a user's own code need
    no sharding rules even with Explicit axes, and every host can read the logits.
    """
    if mesh is None or mesh.empty:
        return function(*args, **kwargs)

    def run() -> Any:
        return function(*_retyped(args), **_retyped(kwargs))

    return _with_auto_axes(mesh, run, functools.partial(cache_specs, mesh))


def _retyped(tree: Any) -> Any:
    """Inside `_with_auto_axes`: arrays from outside it."""

    def retyped(leaf: Any) -> Any:
        is_explicit = isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.mesh.explicit_axes
        return jax.sharding.reshard(leaf, P()) if is_explicit else leaf

    return jax.tree.map(retyped, tree)


def _with_auto_axes(mesh: AnyMesh, run: Callable[[], Any], specs_of: Callable[[Any], Any]) -> Any:
    given = mesh.abstract_mesh
    automatic = given.update(axis_types=(AxisType.Auto,) * len(given.axis_names))
    with jax.sharding.use_abstract_mesh(automatic):
        results = run()
        specs = specs_of(results)
        results = jax.tree.map(jax.lax.with_sharding_constraint, results, specs)
    if not given.explicit_axes or jax.sharding.get_abstract_mesh() == automatic:  # The latter: a nested call.
        return results

    def typed(result: jax.Array, spec: P) -> jax.Array:
        return jax.sharding.reshard(result, P(*(axis if axis in given.explicit_axes else None for axis in spec)))

    with jax.sharding.use_abstract_mesh(given):
        return jax.tree.map(typed, results, specs)


def cache_specs(mesh: AnyMesh, tree: Any) -> Any:
    """Whatever in `tree` is no part of a cache is on every device."""

    def specs(part: Any) -> Any:
        if not isinstance(part, KeyValues | Recurrent):
            return P()
        # Each array starts `[layers, batch, heads]`. Any row may use any page, so a pool is split only by heads.
        if isinstance(part, KeyValues) and part.page_table is not None:
            by_heads = part.map(lambda _: P(None, *batch_and_head_axes(mesh, 1)))
            return dataclasses.replace(by_heads, page_table=cast(Any, P()))
        if isinstance(part, Recurrent) and part.places is not None:
            return Recurrent(*cast(Any, [P(None, *batch_and_head_axes(mesh, 1))] * 2 + [P()]))
        return jax.tree.map(lambda leaf: P(None, *batch_and_head_axes(mesh, leaf.shape[1])), part)

    return jax.tree.map(specs, tree, is_leaf=lambda part: isinstance(part, KeyValues | Recurrent))


def dividing(mesh: AnyMesh, axis: str, size: int) -> str | None:
    """A batch or a vocabulary that the axis does not divide stays whole."""
    return axis if axis in mesh.shape and size % mesh.shape[axis] == 0 else None
