"""What the loop asks of a draft. Nothing that a draft does can change the output, only how soon it comes."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels import KeyValues
from pallas_kernels.common.recurrent import Recurrent
from qwen3_jax.backends import Backend
from qwen3_jax.generation.speculation.picker import Drafted, Picker
from qwen3_jax.model import Decoder


class DraftCache(NamedTuple):
    """What a draft keeps of each row's text."""

    kv: KeyValues | None = None
    """A token's slot is its position, so these may lie in the target's pages. A draft may use the slots ahead."""
    state: Any = None
    """A pytree of anything else, which takes the tokens in order as a hybrid's recurrent state does."""


class Text(NamedTuple):
    """Each row's prompt and new tokens. The target has read all but the last."""

    tokens: Int32[Array, "batch capacity"] | None
    """Only for a draft that `searches_text`."""
    lengths: Int32[Array, " batch"]
    last: Int32[Array, " batch"]

    def at(self, positions: Int32[Array, "batch count"]) -> Int32[Array, "batch count"]:
        assert self.tokens is not None
        return jnp.take_along_axis(self.tokens, positions.clip(0, self.tokens.shape[1] - 1), axis=1)


class Span(NamedTuple):
    """Consecutive tokens that have been through the target."""

    tokens: Int32[Array, "batch time+1"]
    """After a row's `counts` comes the token that follows them."""
    residuals: Float32[Array, "batch time features"] | None
    """The target's streams after the draft's `layers`, side by side."""
    firsts: Int32[Array, " batch"]
    """The position of each row's first."""
    counts: Int32[Array, " batch"]
    places: Int32[Array, " batch"] | None = None
    """Which of the cache's states each row has, as in `Recurrent`. Without these, each has its own."""


class Draft(abc.ABC):
    """Each kind is a pytree of its weights. `model` and `backend` are always the target's."""

    searches_text = False
    """If so, it is shown the whole text each time. If not, it is given each token once, by `extend`."""

    @property
    @abc.abstractmethod
    def usual_width(self) -> int:
        """The most tokens that it proposes in a round, unless the user says otherwise."""

    @property
    def most_width(self) -> int | None:
        """Whatever the user says."""
        return None

    @property
    def layers(self) -> tuple[int, ...]:
        """Those of the target whose residual streams it wants for `extend`."""
        return ()

    def check_target(self, model: Decoder) -> None:  # noqa: B027
        """Refuses one that it does not suit."""

    def cost(self, model: Decoder, batch: int, width: int) -> tuple[float, float]:
        """As `pass_cost` counts: of a round, and more for each token that it proposes."""
        return 0, 0

    def empty(self, batch: int, capacity: int) -> DraftCache:
        return DraftCache()

    def has_offer(self, text: Text) -> Bool[Array, " batch"]:
        return jnp.ones_like(text.lengths, bool)

    @abc.abstractmethod
    def propose(
        self,
        model: Decoder,
        backend: Backend,
        cache: DraftCache,
        text: Text,
        counts: Int32[Array, " batch"],
        pick: Picker,
        width: int,
    ) -> tuple[Drafted, DraftCache]:
        """Ids of the target's vocabulary, of which each row's first `counts` are checked.

        It has been given all that the target has read.
        """

    def extend(
        self, model: Decoder, backend: Backend, cache: DraftCache, span: Span, proposed: Array | None = None
    ) -> DraftCache:
        """After a round, the span is what was kept of it, and `proposed` are the `counts` that `propose` had."""
        return cache


def map_rows(function: Callable[..., Any], *trees: Any) -> Any:
    """`function(axis, *leaves)` for each array of these pytrees, with the axis on which it has its rows."""

    def is_stack(node: object) -> bool:
        return isinstance(node, KeyValues | Recurrent)

    def apply(*nodes: Any) -> Any:
        return jax.tree.map(lambda *leaves: function(int(is_stack(nodes[0])), *leaves), *nodes)

    return jax.tree.map(apply, *trees, is_leaf=is_stack)
