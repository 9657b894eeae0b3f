"""Reading and changing what flows through a layer."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Int32

from qwen3_jax.errors import Qwen3Error

SITES = ("attention_weights", "attention", "mlp", "residual")
DELTA_INPUTS = "delta_inputs"
"""A site that users do not see: a linear layer's projections, from which its state can be computed again."""
STREAMS = "streams"
"""Another: the residual stream after only some layers, for a draft. All of a chunk's would take gigabytes."""

Edit = Callable[[Array, Int32[Array, ""], Int32[Array, "batch time"]], Array]
"""`edit(value, layer, positions)` gives the value to go on with."""

Activations = dict[str, Array]


@dataclasses.dataclass
class Hooks:
    """What a layer passes each activation through. With nothing to record or edit, it adds nothing to the program."""

    layer: Int32[Array, ""]
    positions: Int32[Array, "batch time"]
    edits: Mapping[str, tuple[Edit, ...]]
    record: tuple[str, ...]
    recorded: Activations = dataclasses.field(default_factory=dict)

    def wants(self, site: str) -> bool:
        return site in self.record or site in self.edits

    def __call__(self, site: str, value: Array) -> Array:
        for edit in self.edits.get(site, ()):
            value = apply_to(value, f"the edit of {site}", edit, self.layer, self.positions)
        if site in self.record:
            self.recorded[site] = value
        return value


def no_streams(layers: tuple[int, ...], x: Array) -> Activations:
    return {STREAMS: jnp.zeros((len(layers) + 1, *x.shape), x.dtype)} if layers else {}


def with_stream(streams: Activations, layers: tuple[int, ...], layer: Int32[Array, ""], x: Array) -> Activations:
    """Each layer writes to the place of the next of the rising `layers`, which so has the last word."""
    return jax.tree.map(
        lambda kept: lax.dynamic_update_index_in_dim(kept, x, (layer > jnp.array(layers)).sum(), 0), streams
    )


def checked_sites(sites: str | Iterable[str]) -> tuple[str, ...]:
    sites = tuple(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else (sites,)
    for site in sites:
        if site not in SITES:
            raise Qwen3Error(f"there is no activation named {site!r}; the names are {', '.join(SITES)}")
    return sites


def as_pytree(name: str, function: Callable[..., Array], parameters: tuple[str, ...]) -> jax.tree_util.Partial:
    """A user's function as an argument of `jit`. Arrays that a `Partial` binds are traced, so they can change."""
    if not callable(function):
        raise Qwen3Error(f"{name} must be a function, got {function!r}")
    try:
        inspect.signature(function).bind(*parameters)
    except ValueError:
        raise Qwen3Error(f"{name} must take ({', '.join(parameters)}), got {function!r}") from None
    except TypeError:
        raise Qwen3Error(f"{name} must take ({', '.join(parameters)}), got {inspect.signature(function)}") from None
    for bound in jax.tree.leaves(function) if isinstance(function, jax.tree_util.Partial) else ():
        # On jax 0.10 a tracer is no instance of the union.
        if not isinstance(bound, (jax.core.Tracer, ArrayLike)):
            raise Qwen3Error(
                f"{name} binds {bound!r:.80}, but a Partial's values are traced. Bind only arrays and numbers"
            )
    return function if isinstance(function, jax.tree_util.Partial) else jax.tree_util.Partial(function)


def apply_to(value: Array, name: str, function: Callable[..., Array], *args: Array) -> Array:
    """A user's function, which must keep the value's shape."""
    advice = f"If it holds a row for each prompt, the batch must have just those prompts; this one has {len(value)}"
    try:
        returned = function(value, *args)
    except (TypeError, ValueError) as error:
        if "incompatible shapes" not in str(error).lower():
            raise
        raise Qwen3Error(f"{name} does not fit its input of shape {value.shape}: {error}\n{advice}") from error
    if (found := getattr(returned, "shape", type(returned).__name__)) != value.shape:
        raise Qwen3Error(f"{name} must return an array of shape {value.shape}, got {found}. {advice}")
    return jnp.asarray(returned, value.dtype)
