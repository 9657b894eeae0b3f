"""One sample of one request, from its arrival to its result."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import field
from typing import Protocol

import numpy as np
from jaxtyping import UInt32

from pallas_kernels import KeyValues
from qwen3_jax.cache.pool import PAGE_SIZE
from qwen3_jax.engine.served_model import RowState, ServedModel
from qwen3_jax.generation import FinishReason
from qwen3_jax.generation.sampling_params import LogitsFn, SamplingParams
from qwen3_jax.generation.speculation.draft_length import Acceptance

Snapshots = dict[int, Future[RowState]]
"""A hybrid's recurrent states, by the count of tokens that each has taken in. The device may still be making them."""


class GrammarMatcher(Protocol):
    @property
    def is_slow(self) -> bool:
        """Whether its masks take so long that other rows should not wait for them."""

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        """The ids that may come next, as `as_bits` gives them. With none, the row ends as at NaN logits."""

    def allowed_along(self, tokens: list[int]) -> list[UInt32[np.ndarray, " words"]]:
        """`allowed` now, and as it would be after each of these, for as far as they can follow. It takes none."""

    def take(self, token: int) -> None:
        """Hears of each token after which the row goes on, at the latest before its next mask."""


@dataclasses.dataclass(eq=False)
class CachedPrefix:
    """What a chat's last turn has left in the pool. It lasts while the chat refers to it, or until the pool is full."""

    tokens: list[int]
    namespace: bytes
    snapshots: Snapshots
    pages: list[int] = field(default_factory=list)
    """The engine empties this, and replaces `snapshots`, when it evicts them."""
    stored: KeyValues | None = None
    """In the place of pages, for a chat that was opened from a file: one row, on the host."""
    is_trusted: bool = True
    """What a file has brought is never offered to other requests."""


@dataclasses.dataclass(eq=False)
class Lockstep:
    """Sequences that keep their rows and take each step together, as a `logits_fn` and some edits need."""

    number: int
    """Among those of its call."""
    rows: int
    unfinished: int


@dataclasses.dataclass(eq=False, kw_only=True)
class Sequence:
    prompt: list[int]
    params: SamplingParams
    limit_is_default: bool = False
    """If so, a cache that is too small for the limit ends the text, and is no error."""
    logits_fn: LogitsFn | None = None
    matcher: GrammarMatcher | None = None
    adapter_name: str | None = None
    cache_salt: str = ""
    snapshot_at: int = 0
    """For a hybrid, the count of tokens up to which the conversation's next prompt is sure to agree with this one."""
    pause_at: int | None = None
    """The count of new tokens at which the engine asks `tokens_to_force`."""

    # The call that submits it sets these.
    served: ServedModel = field(init=False, repr=False)
    call: Hashable = None
    """Calls get equal shares of the rows."""
    notify: Callable[[], object] = field(default=lambda: None, repr=False)
    """Is called in the engine's thread when there is news, so it must return at once."""
    streaming: bool = False
    """Whether its tokens are wanted as they come."""
    in_chat: bool = False
    prefix: CachedPrefix | None = None
    """A chat's. The engine replaces it when the sequence leaves."""
    cancelled: bool = False

    # From here on only the engine writes, and it only appends to the lists that others read.
    tokens: list[int] = field(init=False, repr=False)
    """The prompt, and then the new ones."""
    scores: list[tuple[float, np.ndarray, np.ndarray]] = field(init=False, default_factory=list, repr=False)
    """If asked for: each new token's log-probability, the likeliest tokens in its place, and theirs."""
    finish_reason: FinishReason = FinishReason.RUNNING
    error: BaseException | None = None
    submitted: bool = False
    has_left: bool = False
    """Each submitted sequence comes to this, and it is its last news."""
    cached_tokens: int | None = None
    """How many of the prompt's tokens needed no prefill. None until it first runs."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    backend: str = ""
    first_tokens: int = 0
    first_token_time: float = 0.0
    last_token_time: float = 0.0

    lockstep: Lockstep | None = None
    row: int = 0
    """Its place in the lockstep."""
    pages: list[int] = field(init=False, default_factory=list)
    computed: int = 0
    """How many of `tokens` are in its pages, once the chunks that have been launched have run."""
    last_prefill: int = 0
    """The number of the last prefill that it was in."""
    matched: int = 0
    """How many new tokens the matcher has taken. While the sequence has a row, the device's thread counts them."""
    is_trusted: bool = True
    forced: dict[int, int] = field(init=False, default_factory=dict)
    """As in `SamplingParams`, up to the next pause."""
    recurrent: Future[RowState] | None = None
    """Its state while it has no row in a batch."""
    acceptance: Acceptance = field(default_factory=lambda: Acceptance.first(1), repr=False)
    """Of its draft, as its last batch left it. Only the device's thread touches it."""
    snapshot_points: set[int] = field(init=False, default_factory=set)
    snapshots: Snapshots = field(init=False, default_factory=dict)
    """For a chat."""

    def __post_init__(self) -> None:
        self.tokens = self.prompt.copy()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def remaining(self) -> int:
        return self.params.max_new_tokens - self.generated

    @property
    def is_paused(self) -> bool:
        return self.generated == self.pause_at and self.remaining > 0

    @property
    def row_params(self) -> SamplingParams:
        """To the device, a pause is the row's limit."""
        if self.pause_at is None:
            return self.params
        limit, biases = min(self.pause_at, self.params.max_new_tokens), self.params.bias_before_penalties
        return dataclasses.replace(
            self.params, max_new_tokens=limit, forced=self.forced, bias_before_penalties={} if self.forced else biases
        )

    @property
    def pending(self) -> int:
        """Tokens that still need a prefill. The newest is left to a decoding step, which gets logits from it."""
        return len(self.tokens) - 1 - self.computed

    @property
    def must_leave(self) -> bool:
        return self.cancelled or self.error is not None

    @property
    def group(self) -> Hashable:
        """Sequences share launches only if this is the same."""
        is_slow = self.matcher is not None and self.matcher.is_slow and self.lockstep is None
        return self.served.version, self.lockstep or self.params.table_widths, is_slow

    @functools.cached_property
    def namespace(self) -> bytes:
        """Sequences share pages only if this is the same."""
        return namespace_of(self.served, self.adapter_name, self.cache_salt)

    def shareable(self, tokens: int) -> int:
        """How many it may reuse, of this many tokens that it has in common with another sequence."""
        return tokens - tokens % PAGE_SIZE if self.served.whole_pages else tokens

    def end_within(self, slots: int) -> None:
        """Lowers a default limit, so that the whole text has at most this many tokens."""
        if self.limit_is_default and 0 < (room := slots - len(self.tokens)) < self.remaining:
            self.params = dataclasses.replace(self.params, max_new_tokens=self.generated + room)

    def advance_matcher(self, tokens: list[int] | None = None) -> None:
        """By default, over all of `tokens` that it has not taken."""
        if self.matcher:
            for token in self.tokens[len(self.prompt) + self.matched :] if tokens is None else tokens:
                self.matcher.take(token)
                self.matched += 1

    def tokens_to_force(self) -> list[int] | None:
        """At a pause, in the engine's thread. The next pause comes after them, or after one free token if there are
        none. With None, there is no further pause."""
        return None

    def resume(self) -> None:
        """No launch may have it."""
        tokens = self.tokens_to_force()
        self.forced = dict(enumerate(tokens or (), self.generated))
        self.pause_at = None if tokens is None else self.generated + max(len(tokens), 1)

    def leave(self) -> None:
        """A result that is kept must not keep weights alive."""
        del self.served
        self.has_left = True
        self.notify()


def namespace_of(served: ServedModel, adapter_name: str | None, salt: str) -> bytes:
    """It is another hash function than the one that chains pages, so no salt can stand in for a page's tokens."""
    return hashlib.blake2b(ascii((adapter_name, salt)).encode(), key=served.version, digest_size=32).digest()
