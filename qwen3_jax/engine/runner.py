"""The engine's work on the device. It holds the pool and the batches, and launches on a thread of its own.

A launch may hold its host thread for as long as its loop runs. So the engine's thread only prepares a launch's arrays
and queues it, and the next one starts as soon as the last has ended.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from pallas_kernels import KeyValues
from qwen3_jax.cache import pool
from qwen3_jax.engine import launch_inputs
from qwen3_jax.engine.grammars.launch import GrammarLaunch, GrammarState
from qwen3_jax.engine.launch_inputs import ByRow, Chunk
from qwen3_jax.engine.program_cache import DecodePrograms, program_for
from qwen3_jax.engine.programs import Rows
from qwen3_jax.engine.sequence import Sequence
from qwen3_jax.engine.served_model import RowState, ServedModel
from qwen3_jax.engine.shapes import DecodeShape, PrefillShape, Shape, in_larger_pool
from qwen3_jax.engine.sizes import Sizes, free_memory
from qwen3_jax.engine.threads import Workers
from qwen3_jax.generation.results import Output
from qwen3_jax.generation.sampling_params import SamplingBatch
from qwen3_jax.generation.speculation.draft_length import Acceptance
from qwen3_jax.sampling.penalties import has_penalty

Result = TypeVar("Result")


@dataclasses.dataclass(eq=False)
class Batch:
    """Sequences that decode together, until another joins or fewer rows will do. Their rows stay on the device."""

    shape: DecodeShape
    programs: DecodePrograms
    sequences: ByRow
    params: SamplingBatch
    grammars: GrammarState
    rows: Rows = dataclasses.field(init=False)
    """Only the device's thread touches it, and `grammars`."""
    catch_up: Callable[[], None] | None = None
    """Has the draft read what the last launch may have left of its backlog."""

    @property
    def members(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if sequence and not sequence.must_leave]

    def can_go_on(self, shape: DecodeShape, sequences: list[Sequence]) -> bool:
        """A `logits_fn` is shown each row's whole text, which only the host has. A draft may hold rows of text."""
        fits = shape.rows == self.shape.rows and (not shape.draft or shape.row_pages == self.shape.row_pages)
        return fits and not shape.logits_fn and {*sequences} == {*self.members}

    def can_hand_over(self, shape: DecodeShape, unread: Collection[Sequence]) -> bool:
        """Whether a batch of this shape can take its rows, although the host has not read these sequences' last tokens.

        Grammars, drafts and penalties start from the host's text, and sequences in lockstep may be about to pause.
        """
        if any(each.grammar or each.draft for each in (shape, self.shape)) or not {*unread} <= {*self.sequences}:
            return False
        return not any(sequence.lockstep or has_penalty(sequence.params.sampling) for sequence in unread)


class Launch(NamedTuple):
    shape: Shape
    sequences: ByRow
    steps: int
    """0 for a prefill."""
    result: Future
    """For decoding, its `Output`."""
    queued_at: float

    @property
    def most_tokens(self) -> int:
        """That it gives a row."""
        return self.steps + self.shape.draft_width if isinstance(self.shape, DecodeShape) else 0


class Runner:
    def __init__(self, sizes: Sizes):
        self.sizes, self.pool_pages = sizes, 0
        self.batches: dict[Hashable, Batch] = {}
        """By group."""
        self._too_large = math.inf
        self._device = Workers("launches", int(jax.process_count() == 1))
        self._pool: Any = None
        self.fault: BaseException | None = None
        """After one, nothing more is launched: the pool may be gone, or lack what was to be written."""

    def prefill(self, shape: PrefillShape, program: Callable[..., Any], chunks: list[Chunk | None]) -> Launch:
        sequences: ByRow = [chunk and chunk.sequence for chunk in chunks]
        served = _served(sequences)
        owners, places = launch_inputs.state_owners(served, shape, sequences)
        table, *inputs = served.place(
            (
                launch_inputs.page_table(shape, sequences),
                launch_inputs.adapters(served, shape, sequences),
                *launch_inputs.prompt_tokens(shape, chunks),
                places,
            )
        )
        before, after = launch_inputs.states(served, owners), _new_states(served, owners)

        def run() -> Any:
            pages = self._pool.with_table(table)
            self._pool, states, done = program(served.constants[0], pages, *inputs, _results(before))
            for place, future in after.items():
                future.set_result(states[place])
            return done

        return Launch(shape, sequences, 0, self._submit(run), time.perf_counter())

    def new_batch(
        self, group: Hashable, shape: DecodeShape, programs: DecodePrograms, sequences: ByRow, giver: Batch | None
    ) -> Batch:
        """No launch of the group, or with any of these, may be in flight, unless the `giver` hands its rows over."""
        served, old = _served(sequences), self.batches.get(group)
        places = giver and served.place(launch_inputs.next_rows(giver.shape, giver.sequences, sequences))
        if old and not (programs.states and old.shape.rows == shape.rows):
            old = None
        # The batch takes over the states of one of its size, in which those that stay in their rows are not moved.
        staying = {new for new, before in zip(sequences, old.sequences if old else (), strict=False) if new is before}
        for other in [key for key, batch in self.batches.items() if key == group or {*batch.members} & {*sequences}]:
            self.dissolve(other, staying)
        params = launch_inputs.params(served, shape, sequences)
        batch = self.batches[group] = Batch(shape, programs, sequences, params, GrammarState(served, shape))
        columns, texts = served.place(
            (launch_inputs.row_columns(shape, sequences), launch_inputs.texts(served, shape, sequences))
        )
        entries = served.place(list(launch_inputs.history_entries(sequences)))
        members = sequences.copy()
        joining = {row: each for row, each in enumerate(sequences) if each and each not in staying}
        own_states, rows = launch_inputs.states(served, [*joining.values()]), _row_numbers(served, joining)
        for sequence in joining.values():
            sequence.recurrent = None
        for sequence in filter(None, sequences):
            sequence.advance_matcher()  # The old batch's last outcome goes with it.

        def run() -> None:
            first = giver.programs.hand_over(giver.rows[:4], places, columns) if giver else columns
            states = RowState(None)
            if programs.states:
                states = old.rows.states if old else programs.states.empty(served.empty_state)
                for row, state in zip(rows, _results(own_states), strict=True):
                    states = programs.states.with_row(states, row, state)
            batch.rows = programs.first_rows(first, states, texts, launch_inputs.acceptance(shape, members))
            for some in entries:
                batch.rows = batch.rows._replace(history=programs.count_tokens(batch.rows.history, some))

        self._submit(run)
        return batch

    def decode(self, batch: Batch, shape: DecodeShape, programs: DecodePrograms, steps: int) -> Launch:
        batch.shape, served = shape, _served(batch.sequences)
        # One that must leave gets no pages, which ends its row.
        sequences = [None if each and each.must_leave else each for each in batch.sequences]
        if sequences != batch.sequences:
            self._catch_up(batch)
        pages = launch_inputs.page_table(shape, sequences)
        table, adapters, count = served.place(
            (pages, launch_inputs.adapters(served, shape, sequences), np.int32(steps))
        )
        constants = served.constants[0]
        empty = launch_inputs.empty_output(served, shape) if shape.grammar else None

        def run() -> Output:
            arguments = self._pool.with_table(table), batch.rows, adapters, batch.params, count
            self._pool, batch.rows, output = programs.step(constants, *arguments)
            return output

        def run_with_grammars() -> Output:
            assert empty
            constrained = {row: each for row, each in enumerate(sequences) if each and each.matcher}
            carried = self._pool.with_table(table), batch.rows, empty, batch.grammars
            launch = GrammarLaunch(shape, programs.step, constants, adapters, batch.params, constrained, *carried)
            launch.run(steps)
            self._pool, batch.rows = launch.pool, launch.rows
            return launch.output

        def catch_up() -> None:
            assert programs.catch_up
            self._pool, batch.rows = programs.catch_up(constants, self._pool.with_table(pages), batch.rows)

        batch.catch_up = catch_up if programs.catch_up else None
        result = self._submit(run_with_grammars if shape.grammar else run)
        return Launch(shape, sequences, steps, result, time.perf_counter())

    def dissolve(self, group: Hashable, staying: Collection[Sequence | None] = ()) -> None:
        batch = self.batches.pop(group)
        self._catch_up(batch)
        self._take_states(batch, batch.sequences, staying)

    def vacate(self, sequence: Sequence, *, keep_state: bool) -> None:
        for group, batch in list(self.batches.items()):
            if sequence in batch.sequences:
                self._catch_up(batch)
                if keep_state:
                    self._take_states(batch, [each if each is sequence else None for each in batch.sequences])
                batch.sequences[batch.sequences.index(sequence)] = None
                if not any(batch.sequences):
                    del self.batches[group]

    def grow(self, served: ServedModel, pages: int) -> int | None:
        """The pool's size, once it is as large as it may be up to `pages`. None while the batches' programs for that
        size compile, as each size has its own."""
        larger = [size for size in self.sizes.pools if self.pool_pages < size < self._too_large]
        if pages <= self.pool_pages or not larger:
            return self.pool_pages
        free = free_memory(served)
        if not (fitting := [size for size in larger if size * self.sizes.page_bytes <= free]):
            return self.pool_pages
        size = next((size for size in fitting if size >= pages), fitting[-1])
        programs = [
            program_for(members[0].served, in_larger_pool(batch.shape, members, size), members)
            for batch in self.batches.values()
            if (members := batch.members)
        ]
        if not all(program.done() for program in programs):
            return None
        for batch in self.batches.values():
            self._catch_up(batch)

        def run() -> Exception | None:
            try:
                self._pool = jax.block_until_ready(
                    (self._pool or served.empty_pool).each(lambda kv: pool.grown(kv, size))
                )
            except Exception as error:  # The old pool is still whole.
                return error
            return None

        if (growing := self._submit(run)).exception():  # The fault of an earlier launch, which is yet to be read.
            return None
        if error := growing.result():
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise error
            self._too_large = size  # Memory that is free may not be in one piece.
            return self.grow(served, pages)
        self.pool_pages = size
        return size

    def copy_page(self, source: int, target: int) -> None:
        self._update_pool(lambda: self._pool.each(lambda kv: pool.copy_page(kv, np.int32(source), np.int32(target))))

    def write_pages(self, row: KeyValues, pages: list[int]) -> None:
        self._update_pool(lambda: self._pool._replace(kv=pool.row_to_pages(self._pool.kv, row, pages)))

    def read_pages(self, pages: list[int]) -> Future[KeyValues]:
        return self._submit(lambda: pool.pages_to_row(self._pool.kv, pages))

    def _catch_up(self, batch: Batch) -> None:
        """Before any of its rows loses its pages, which others may then start from, and before the pool grows."""
        if batch.catch_up:
            self._submit(batch.catch_up)
            batch.catch_up = None

    def _take_states(self, batch: Batch, sequences: ByRow, staying: Collection[Sequence | None] = ()) -> None:
        """Those that are `staying` leave theirs where they are."""
        members = {row: sequence for row, sequence in enumerate(sequences) if sequence}

        def take_acceptance() -> None:
            assert batch.rows.drafting
            acceptance = jax.device_get(batch.rows.drafting.acceptance)
            for row, sequence in members.items():
                sequence.acceptance = Acceptance(*(part[row : row + 1] for part in acceptance))

        def take_states() -> None:
            assert batch.programs.states
            for row, future in zip(rows, futures.values(), strict=True):
                future.set_result(batch.programs.states.of_row(batch.rows.states, row))

        served = _served(sequences)
        futures = _new_states(served, [None if sequence in staying else sequence for sequence in sequences])
        if rows := _row_numbers(served, futures):
            self._submit(take_states)
        if batch.shape.draft_width:
            self._submit(take_acceptance)

    def _update_pool(self, update: Callable[[], pool.Pool]) -> None:
        def run() -> None:
            self._pool = update()

        self._submit(run)

    def _submit(self, work: Callable[[], Result]) -> Future[Result]:
        def unless_broken() -> Result:
            if self.fault is not None:
                raise self.fault
            try:
                return work()
            except BaseException as error:
                self.fault = error
                raise

        return self._device.submit(unless_broken)


def _served(sequences: ByRow) -> ServedModel:
    return next(filter(None, sequences)).served


def _new_states(served: ServedModel, sequences: ByRow) -> dict[int, Future[RowState]]:
    """By row. Each sequence that has a state gets the future of its next."""
    futures: dict[int, Future[RowState]] = {}
    for row, sequence in enumerate(sequences):
        if sequence and served.empty_state:
            sequence.recurrent = futures[row] = Future()
    return futures


def _row_numbers(served: ServedModel, rows: Iterable[int]) -> list[Any]:
    """For the programs that move states, if there are any."""
    return served.place([*map(np.int32, rows)]) if served.empty_state else []


def _results(states: list[Any]) -> list[RowState]:
    """On the device's thread, where all earlier work has been done."""
    return [state.result(timeout=0) if isinstance(state, Future) else state for state in states]
