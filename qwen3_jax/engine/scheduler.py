"""Which sequences run, and which pages each has. It launches nothing but what `Storage` offers."""

import collections
import enum
import itertools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import jax

from pallas_kernels import KeyValues
from qwen3_jax.cache.pool import PAGE_SIZE, pages_for
from qwen3_jax.engine.launch_inputs import Chunk
from qwen3_jax.engine.pages import Pages
from qwen3_jax.engine.prefix_cache import PrefixCache, common_length
from qwen3_jax.engine.sequence import CachedPrefix, Sequence
from qwen3_jax.engine.served_model import ServedModel
from qwen3_jax.engine.sizes import MOST_HYBRID_PROMPTS, Sizes
from qwen3_jax.errors import CacheMemoryError

CHAT_SNAPSHOTS = 4
"""A template may rewrite every reply since the user last spoke, which with tools is several turns back."""
_WORTH_SHARING = 16
"""For fewer tokens, no sequence waits until another has prefilled them, and no hybrid takes a snapshot."""
_MOST_PASSED_OVER = 8
_MOST_LOCKSTEPS = 8
"""At a time, as each may need a program of its own."""
_LIKELY_NEW_TOKENS = 1024
_HELD_TOKENS, _HELD_SHARE = 512, 0.4


class Storage(Protocol):
    def grow(self, served: ServedModel, pages: int) -> int | None: ...
    def copy_page(self, source: int, target: int) -> None: ...
    def write_pages(self, row: KeyValues, pages: list[int]) -> None: ...
    def vacate(self, sequence: Sequence, *, keep_state: bool) -> None: ...


class Room(enum.Enum):
    FOUND = enum.auto()
    SOON = enum.auto()
    """It will be there without anyone giving way."""
    NONE = enum.auto()


class _Hit(NamedTuple):
    """The beginning of a sequence that needs no prefill."""

    tokens: int
    pages: list[int]
    recurrent: Any = None
    prefix: CachedPrefix | None = None
    """The chat's own, if it comes from there."""


class Scheduler:
    """When pages run out, the sequences that started last are preempted. The first thus ends, and each gets there."""

    def __init__(self, storage: Storage, sizes: Sizes, *, prefix_cache: bool):
        self._sizes, self._prefix_cache = sizes, prefix_cache
        self.waiting: dict[Hashable, collections.deque[Sequence]] = {}
        """By call."""
        self.running: list[Sequence] = []
        """In the order in which they started."""
        self._chats: list[tuple[weakref.ref[CachedPrefix], list[int]]] = []
        """With their pages, the oldest first."""
        self._prefills = 0
        self.reset(storage)

    def reset(self, storage: Storage) -> None:
        """For a new pool, in which the running sequences start again."""
        while self.running:
            self.preempt(self.running[-1])
        while self._chats:
            self._evict_chat(0)
        self._storage, self.pages = storage, Pages(PrefixCache(self._sizes.snapshots))

    def abort(self, error: BaseException) -> None:
        """Ends every sequence, with no trust in what is known of the pages. The scheduler is of no use afterwards."""
        for _, pages in self._chats:
            pages.clear()
        for sequence in {*self.running, *(each for queue in self.waiting.values() for each in queue)}:
            sequence.error, sequence.prefix = error, None
            sequence.leave()

    def add(self, sequences: list[Sequence]) -> None:
        self._forget_ended_chats()
        # With the longest first, a list does not end on a few rows that have far to go.
        in_order = sorted(sequences, key=lambda each: (each.lockstep.number if each.lockstep else -1, -each.remaining))
        self.waiting.setdefault(sequences[0].call, collections.deque()).extend(in_order)

    def candidates(self) -> list[Sequence]:
        """Those that may start next. The calls with the fewest rows come first, and among those the earliest."""
        locksteps = {sequence.lockstep: sequence.call for sequence in self.running if sequence.lockstep}
        for lockstep, call in locksteps.items():  # Two halves would wait for each other's pages.
            if call in self.waiting and self.waiting[call][0].lockstep is lockstep:
                return [self.waiting[call][0]]
        rows, heads = self._shared_rows(), (queue[0] for queue in self.waiting.values())
        has_row, has_place = rows.total() < self._sizes.rows[-1], len(locksteps) < _MOST_LOCKSTEPS
        earliest = itertools.islice(heads, len(rows) + _MOST_PASSED_OVER)
        fitting = (head for head in earliest if (has_place if head.lockstep else has_row))
        return sorted(fitting, key=lambda head: rows[head.call])[:_MOST_PASSED_OVER]

    def fairness_victim(self) -> Sequence | None:
        """If all rows are taken and a call has none: the newest sequence of the call that has the most."""
        if (rows := self._shared_rows()).total() < self._sizes.rows[-1]:
            return None
        call, most = rows.most_common(1)[0]
        if most < 2 or all(other in rows or queue[0].lockstep for other, queue in self.waiting.items()):
            return None
        return next(each for each in reversed(self.running) if each.call == call and not each.lockstep)

    def start(self, sequence: Sequence) -> Room:
        """Gives a candidate pages for its tokens, if it can have them now."""
        hit, agreeing = self._longest_hit(sequence)
        if self._is_being_prefilled(
            sequence, hit.tokens + (PAGE_SIZE if sequence.served.whole_pages else _WORTH_SHARING)
        ):
            return Room.SOON

        # A page that the sequence will write to is copied: the last one, or all of a window's.
        whole = 0 if sequence.served.window else min(hit.tokens // PAGE_SIZE, len(hit.pages))
        shared, copied = hit.pages[:whole], hit.pages[whole : pages_for(hit.tokens)]
        needed = sequence.served.pages_for(len(sequence.tokens)) - len(shared)
        others = [other for other in self.running if not _together(sequence, other)]
        if any(other.call == sequence.call for other in others) and self._would_crowd(others, needed):
            return Room.NONE
        # A page to spare for each other row keeps a sequence from being preempted as soon as it has started.
        spare = len(others)
        self.pages.share(shared)
        if (room := self._find_room(sequence, needed + spare)) is not Room.FOUND:
            self.pages.free(shared)
            if room is Room.NONE and not spare:
                raise _out_of_memory(sequence)
            return room
        if hit.prefix and not (hit.prefix.pages or hit.prefix.stored):  # It has just been evicted.
            self.pages.free(shared)
            return self.start(sequence)

        self._dequeue(sequence.call, {sequence})
        self.running.append(sequence)
        own = self.pages.allocate(needed)
        sequence.pages, sequence.computed, sequence.recurrent = shared + own, hit.tokens, hit.recurrent
        for source, target in zip(copied, own, strict=False):
            self._storage.copy_page(source, target)
        if hit.prefix and hit.prefix.stored:
            self._storage.write_pages(hit.prefix.stored, own[: pages_for(hit.tokens)])
        sequence.is_trusted = not hit.prefix or hit.prefix.is_trusted
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit.tokens
        self._plan_snapshots(sequence, agreeing)
        return Room.FOUND

    def chunks(self, sequences: list[Sequence], rows: int, width: int) -> list[Chunk]:
        """What to prefill next. Prompts take turns, and one that has just started is next.

        A sequence may have several rows, since each layer writes the keys of all rows before any of them attends,
        and passes a recurrent state from row to row.
        """
        chunks: list[Chunk] = []
        most = MOST_HYBRID_PROMPTS if sequences and sequences[0].served.empty_state else None
        for sequence in sorted(sequences, key=lambda each: (each.last_prefill, each.pending))[:most]:
            pauses = (point for point in sequence.snapshot_points if point > sequence.computed)
            end = min([sequence.computed + sequence.pending, *pauses])
            starts = range(sequence.computed, end, width)[: rows - len(chunks)]
            chunks += [Chunk(sequence, start, min(start + width, end)) for start in starts]
            if len(chunks) == rows:
                break
        return chunks

    def prefilled(self, chunks: list[Chunk]) -> None:
        """As soon as they are launched, since whatever uses their pages is launched later."""
        self._prefills += 1
        for sequence, end in {chunk.sequence: chunk.end for chunk in chunks}.items():
            sequence.computed, sequence.last_prefill = end, self._prefills
            self._publish(sequence)
            if end in sequence.snapshot_points and self._publishes(sequence):
                self.pages.prefixes.insert_snapshot(sequence.namespace, sequence.tokens[:end], sequence.recurrent)
            if end == sequence.snapshot_at and sequence.in_chat and sequence.recurrent:
                sequence.snapshots[end] = sequence.recurrent

    def reserve(self, sequence: Sequence, steps: int) -> Room:
        """Gives a sequence pages for that many more steps."""
        # The loop ends a row that fills its last slot, so one that is to go on has a slot to spare.
        needed = sequence.served.pages_for(sequence.computed + min(steps + 1, sequence.remaining)) - len(sequence.pages)
        if needed <= 0:
            return Room.FOUND
        if (room := self._find_room(sequence, needed)) is Room.FOUND:
            sequence.pages += self.pages.allocate(needed)
        return room

    def make_room(self, sequence: Sequence) -> None:
        """For one that `reserve` found none for. That may preempt the sequence itself. No launch may be in flight."""
        if self.running == [sequence] and sequence.limit_is_default and not sequence.served.window:
            sequence.pages += self.pages.allocate(self.pages.available)
            sequence.end_within(len(sequence.pages) * PAGE_SIZE + 1)  # The last token takes no slot.
        elif all(_together(sequence, other) for other in self.running):
            raise _out_of_memory(sequence)
        else:
            self._preempt_last()
            # The device waits while a batch is made anew, so each row that stays gets room for another page.
            while self.pages.available < self._growing_beside_the_oldest():
                self._preempt_last()

    def preempt(self, sequence: Sequence) -> None:
        """It will prefill its tokens again, but for those whose pages are still there by then."""
        self._release(sequence, keep=False)
        queue = self.waiting.pop(sequence.call, collections.deque())
        queue.appendleft(sequence)
        self.waiting = {sequence.call: queue} | self.waiting

    def remove(self, sequence: Sequence, *, keep: bool) -> None:
        """With `keep`, a chat's pages stay in use for its next turn."""
        self._release(sequence, keep=keep and sequence.in_chat and sequence.computed > 0)
        if sequence.lockstep:
            sequence.lockstep.unfinished -= 1

    def remove_waiting(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those of one call's that have no row."""
        call = sequences[0].call
        gone = {sequence for sequence in sequences if not (sequence.pages or sequence.has_left)}
        gone = gone and gone.intersection(self.waiting.get(call, ()))
        self._dequeue(call, gone)
        for lockstep in filter(None, (sequence.lockstep for sequence in gone)):
            lockstep.unfinished -= 1
        return list(gone)

    def _preempt_last(self) -> None:
        last = self.running[-1]
        for other in [other for other in reversed(self.running) if _together(last, other)]:
            self.preempt(other)

    def _growing_beside_the_oldest(self) -> int:
        """The oldest is left out, since one sequence must go on however few pages there are."""
        return sum(_pages_to_come(each) > 0 for each in self.running if not _together(self.running[0], each))

    def _would_crowd(self, running: list[Sequence], pages: int) -> bool:
        """Whether taking these pages of a pool that cannot grow would leave too few for the tokens that the running
        sequences have asked for. They may end long before their limits, so only a share of the pool is held."""
        if self.pages.total < self._sizes.pools[-1]:
            return False
        left = self.pages.available + sum(len(own) for _, own in self._chats) - pages
        asked = (_pages_to_come(each) for each in running if not each.limit_is_default)
        return left < int(_HELD_SHARE * self.pages.total) and left < sum(asked)

    def _shared_rows(self) -> collections.Counter[Hashable]:
        """By call. Sequences in lockstep have a batch of their own."""
        return collections.Counter(sequence.call for sequence in self.running if not sequence.lockstep)

    def _release(self, sequence: Sequence, *, keep: bool) -> None:
        self._storage.vacate(sequence, keep_state=keep)
        self._publish(sequence)
        if keep:
            snapshots = dict(sorted(sequence.snapshots.items())[-CHAT_SNAPSHOTS:])
            snapshots |= {sequence.computed: sequence.recurrent} if sequence.recurrent else {}
            pages, tokens = sequence.pages[: pages_for(sequence.computed)], sequence.tokens[: sequence.computed]
            sequence.prefix = CachedPrefix(tokens, sequence.namespace, snapshots, pages, None, sequence.is_trusted)
            self.pages.share(pages)
            while snapshots and self._idle_chat_states() > self._sizes.chat_states:
                self._evict_chat(0)
            self._chats.append((weakref.ref(sequence.prefix), pages))
        self.running.remove(sequence)
        self.pages.free(sequence.pages)
        sequence.pages, sequence.computed, sequence.recurrent, sequence.snapshots = [], 0, None, {}

    def _dequeue(self, call: Hashable, gone: set[Sequence]) -> None:
        if not gone:
            return
        queue = self.waiting[call]
        if gone == {queue[0]}:
            queue.popleft()
        else:
            queue = self.waiting[call] = collections.deque(each for each in queue if each not in gone)
        if not queue:
            del self.waiting[call]

    def _longest_hit(self, sequence: Sequence) -> tuple[_Hit, int]:
        """Also says how many tokens agree with another text, which for a hybrid may be more."""
        is_hybrid, known = sequence.served.model.config.delta_net is not None, sequence.tokens[:-1]
        pages, agreeing = self.pages.prefixes.find(sequence.namespace, known)
        shared = _Hit(agreeing := sequence.shareable(agreeing), pages)
        if is_hybrid:
            recurrent, length = self.pages.prefixes.find_snapshot(sequence.namespace, known[:agreeing])
            shared = _Hit(length, pages, recurrent)

        prefix = sequence.prefix
        if not (prefix and prefix.namespace == sequence.namespace and (prefix.pages or prefix.stored)):
            return shared, agreeing
        length, window = common_length(prefix.tokens, known), sequence.served.window
        if is_hybrid:
            length = max((point for point in prefix.snapshots if point <= length), default=0)
        if window and window.capacity < len(prefix.tokens) > length:  # A window that has wrapped cannot go back.
            length = 0
        own = _Hit(length, prefix.pages.copy(), prefix.snapshots.get(length), prefix)
        return own if own.tokens >= max(shared.tokens, 1) else shared, agreeing

    def _plan_snapshots(self, sequence: Sequence, agreeing: int) -> None:
        if sequence.served.model.config.delta_net is None:
            return
        # For others: where this text leaves another, where its own next turn will, and where its samples do.
        points = (agreeing, sequence.snapshot_at, len(sequence.tokens) - 1) if self._publishes(sequence) else ()
        useful = (point for point in map(sequence.shareable, points) if point >= sequence.computed + _WORTH_SHARING)
        sequence.snapshot_points = {*useful, *[sequence.snapshot_at] * sequence.in_chat}
        if (prefix := sequence.prefix) and prefix.namespace == sequence.namespace:
            valid = min(common_length(prefix.tokens[:-1], sequence.tokens), sequence.computed)
            sequence.snapshots = {point: state for point, state in prefix.snapshots.items() if point <= valid}
        if sequence.in_chat and sequence.recurrent and sequence.computed == sequence.snapshot_at:
            sequence.snapshots[sequence.computed] = sequence.recurrent

    def _publishes(self, sequence: Sequence) -> bool:
        """A window overwrites its pages, and what an edit by row leaves depends on the row."""
        served = sequence.served
        return self._prefix_cache and sequence.is_trusted and not served.window and not served.edits_by_row

    def _publish(self, sequence: Sequence) -> None:
        if self._publishes(sequence):
            self.pages.prefixes.insert(sequence.namespace, sequence.tokens[: sequence.computed], sequence.pages)

    def _is_being_prefilled(self, sequence: Sequence, count: int) -> bool:
        """Whether a running sequence is about to publish the first `count` tokens of this one."""
        others = (other for other in self.running if other.pending and other.namespace == sequence.namespace)
        return count < len(sequence.tokens) and any(
            other.tokens[:count] == sequence.tokens[:count] and self._publishes(other) for other in others
        )

    def _find_room(self, sequence: Sequence, pages: int) -> Room:
        """The pool grows before chats lose their pages."""
        if pages > self.pages.available:
            self._forget_ended_chats()
        if pages > self.pages.available:
            # Each size compiles programs of its own, so it grows by the tokens that were asked for too.
            limits = (each.remaining for each in [*self.running, sequence] if not each.limit_is_default)
            coming = sum(sequence.served.pages_for(min(limit, _LIKELY_NEW_TOKENS)) for limit in limits)
            if (size := self._storage.grow(sequence.served, self.pages.in_use + pages + coming)) is None:
                return Room.SOON
            self.pages.grow(size)
        while pages > self.pages.available and self._chats:
            self._evict_chat(0)
        return Room.FOUND if pages <= self.pages.available else Room.NONE

    def _idle_chat_states(self) -> int:
        self._forget_ended_chats()
        return sum(len(prefix.snapshots) for reference, _ in self._chats if (prefix := reference()))

    def _forget_ended_chats(self) -> None:
        if jax.process_count() > 1:  # Each host's garbage collector runs at other times.
            return
        for index in reversed(range(len(self._chats))):
            if self._chats[index][0]() is None:
                self._evict_chat(index)

    def _evict_chat(self, index: int) -> None:
        reference, pages = self._chats.pop(index)
        if prefix := reference():
            prefix.snapshots = {}
        self.pages.free(pages)
        pages.clear()


def _pages_to_come(sequence: Sequence) -> int:
    tokens = len(sequence.tokens) + min(sequence.remaining, _HELD_TOKENS)
    return max(sequence.served.pages_for(tokens) - len(sequence.pages), 0)


def _together(sequence: Sequence, other: Sequence) -> bool:
    return other is sequence or (sequence.lockstep is not None and other.lockstep is sequence.lockstep)


def _out_of_memory(sequence: Sequence) -> CacheMemoryError:
    return CacheMemoryError(
        f"The cache cannot grow to hold {len(sequence.tokens):,} tokens and more, as something else has taken the "
        "device's memory. Free that, or use a shorter text."
    )
