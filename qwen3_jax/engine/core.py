"""What the engine's thread does, over and over: start sequences, queue a launch, and read the one before it."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax

from qwen3_jax.engine import shapes
from qwen3_jax.engine.launch_inputs import ByRow, Chunk
from qwen3_jax.engine.pacing import Pacing
from qwen3_jax.engine.program_cache import program_for, ready_shape
from qwen3_jax.engine.runner import Batch, Launch, Runner
from qwen3_jax.engine.scheduler import Room, Scheduler
from qwen3_jax.engine.sequence import Sequence
from qwen3_jax.engine.shapes import DecodeShape, PrefillShape
from qwen3_jax.engine.sizes import Sizes
from qwen3_jax.errors import CacheMemoryError
from qwen3_jax.generation.results import SCORE_FIELDS, FinishReason

_FEW_PROMPTS_SHARE = 1 / 4


class EngineCore:
    def __init__(self, sizes: Sizes, *, prefix_cache: bool, serving: bool):
        self.sizes, self.runner, self._pacing = sizes, Runner(sizes), Pacing(serving)
        self.scheduler = Scheduler(self.runner, sizes, prefix_cache=prefix_cache)
        self._in_flight: collections.deque[Launch] = collections.deque()
        self._last_was_prefill: dict[Hashable, bool] = {}
        """By group, in the order of their last launches."""
        self._has_just_made_room = False

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def step(self) -> bool:
        """False if all that there is to do waits for the compiler."""
        if self.runner.fault and not self._in_flight:
            self._recover([*self.scheduler.running], self.runner.fault)
        for sequence in [sequence for sequence in self.scheduler.running if sequence.must_leave]:
            if not any(sequence in launch.sequences for launch in self._in_flight):
                self._finish(sequence)
        if not self._has_just_made_room:  # Or a preempted sequence could take its pages back, for ever.
            self._start_sequences()
        self._has_just_made_room = False
        self._resume_paused()
        progressed = any(map(self._launch, self._groups()))
        if not progressed and self._in_flight:
            self._read_oldest()
            return True
        while len(self._in_flight) > 1 and not self._awaits_next_batch:
            self._read_oldest()
        return progressed

    def remove_waiting(self, cancelled: list[Sequence]) -> None:
        """Those that run leave once no launch has them."""
        for sequence in self.scheduler.remove_waiting(cancelled):
            sequence.leave()

    def reset(self) -> None:
        """Frees the pool. Sequences that were running go on in a new one."""
        self._drain()
        self.runner = Runner(self.sizes)
        self.scheduler.reset(self.runner)

    @property
    def _awaits_next_batch(self) -> bool:
        """Whether only some decoding and then a prefill are in flight. The prefill alone is often too short to cover
        the time that the host takes to prepare the batch after it."""
        return [bool(launch.steps) for launch in self._in_flight] == [True, False]

    def _start_sequences(self) -> None:
        if self.scheduler.fairness_victim():
            self._drain()
            if victim := self.scheduler.fairness_victim():
                self.scheduler.preempt(victim)
        while self._start_one():
            pass

    def _start_one(self) -> bool:
        for sequence in self.scheduler.candidates():
            try:
                room = self.scheduler.start(sequence)
            except Exception as error:
                sequence.error = error
                self.remove_waiting([sequence])
                return True
            if room is not Room.SOON:  # Smaller ones must not pass one that waits for pages.
                return room is Room.FOUND
        return False

    def _resume_paused(self) -> None:
        """Their rows have ended, so they join a batch again as new sequences do, with their pages and states."""
        if any(sequence.is_paused for sequence in self.scheduler.running):
            self._drain()
            for sequence in [sequence for sequence in self.scheduler.running if sequence.is_paused]:
                self.runner.vacate(sequence, keep_state=True)
                sequence.resume()

    def _groups(self) -> list[list[Sequence]]:
        """The sequences that can share a launch. The group that has waited longest comes first."""
        groups: dict[Hashable, list[Sequence]] = {}
        for sequence in self.scheduler.running:
            if not sequence.must_leave:
                groups.setdefault(sequence.group, []).append(sequence)
        known = {key: was_prefill for key, was_prefill in self._last_was_prefill.items() if key in groups}
        self._last_was_prefill = dict.fromkeys((key for key in groups if key not in known), False) | known
        return [groups[key] for key in self._last_was_prefill]

    def _launch(self, group: list[Sequence]) -> bool:
        """A call's prompts go before its own rows, which fills the batch soonest. Other rows decode between chunks.

        So do its own if they are streamed or the batch is nearly full: the host prepares a batch while a launch of
        the last one runs, and a chunk is often too short for that.
        """
        prompts, decoding = [each for each in group if each.pending], [each for each in group if not each.pending]
        if lockstep := group[0].lockstep:
            is_whole = len(group) == lockstep.unfinished
            decoding = decoding if is_whole and not prompts else []
            prompts = prompts if is_whole or not group[0].served.edits_by_row else []
        prefilling = {sequence.call for sequence in prompts}
        are_few = len(prompts) <= _FEW_PROMPTS_SHARE * len(decoding)
        is_due = any(
            each.call not in prefilling or (each.generated and (each.streaming or are_few)) for each in decoding
        )
        if is_due and self._last_was_prefill.get(group[0].group) and self._try(self._decode, decoding):
            return True
        if prompts and self._try(functools.partial(self._prefill, group=group), prompts):
            return True
        return is_due and self._try(self._decode, decoding)

    def _try(self, launch: Callable[[list[Sequence]], bool], sequences: list[Sequence]) -> bool:
        """Says whether anything has changed. A fault, as in compiling, is that of the sequences that were to join."""
        try:
            return launch(sequences)
        except Exception as error:
            batch = self.runner.batches.get(sequences[0].group)
            for sequence in {*sequences}.difference(batch.members if batch else ()) or sequences:
                sequence.error = error
            return True

    def _prefill(self, prompts: list[Sequence], group: list[Sequence]) -> bool:
        # With only one chunk of a prompt in flight, a prompt that arrives meanwhile is in the next.
        in_flight = {sequence for launch in self._in_flight for sequence in launch.sequences}
        served, free = group[0].served, [sequence for sequence in prompts if sequence not in in_flight]
        if not free:
            return False
        sizes = self._pacing.chunk_sizes(self.sizes, self.scheduler.running)
        if served.edits_by_row and (lockstep := group[0].lockstep):
            sizes = ((lockstep.rows, sizes[1 % len(sizes)][1]),)
        for rows, width in reversed(sizes):  # The largest that the prompts fill by half.
            chunks = self.scheduler.chunks(free, rows, width)
            if 2 * sum(end - start for _, start, end in chunks) >= rows * width or 2 * len(chunks) > rows > 1:
                break
        wanted = shapes.prefill_shape(served, free, rows, width, self.runner.pool_pages)
        if not program_for(served, wanted).done():  # What decodes them may as well compile meanwhile.
            program_for(served, self._decode_shape(group), group)
        # A prompt that joins rows under way does so when the clock decides, so its rounding may vary anyway.
        takes_any = self._is_shared or any(each.generated for each in group)
        if (found := ready_shape(wanted, free, sizes if takes_any and not group[0].lockstep else ())) is None:
            return False
        shape, free = found
        by_row = self._chunks_by_row(shape, free)
        self._queue(group[0], self.runner.prefill(shape, program_for(served, shape).result(), by_row))
        self.scheduler.prefilled([*filter(None, by_row)])
        return True

    def _chunks_by_row(self, shape: PrefillShape, prompts: list[Sequence]) -> list[Chunk | None]:
        if not prompts[0].served.edits_by_row:
            return [*self.scheduler.chunks(prompts, shape.rows, shape.width)]
        own = {sequence.row: self.scheduler.chunks([sequence], 1, shape.width)[0] for sequence in prompts}
        return [own.get(row) for row in range(shape.rows)]

    def _decode(self, sequences: list[Sequence]) -> bool:
        group, served = sequences[0].group, sequences[0].served
        batch = self.runner.batches.get(group)
        if (found := self._ready_to_decode(sequences, batch)) is None:
            return False
        shape, sequences = found

        ahead, giver = self._steps_in_flight(), None
        if not (batch and batch.can_go_on(shape, sequences)):
            if unread := ahead.keys() & {*sequences, *(batch.sequences if batch else ())}:
                if not (batch and batch.can_hand_over(shape, unread)):
                    return False
                giver = batch
            batch = None
        if all(sequence.remaining <= ahead[sequence] for sequence in sequences):
            return False

        steps = min(self._pacing.steps(shape, sequences, ahead, self.scheduler), shape.most_steps - shape.draft_width)
        if sequences[0].lockstep:  # No row may run on while another pauses.
            steps = min([steps, *(each.pause_at - each.generated - ahead[each] for each in sequences if each.pause_at)])
            if steps <= 0:
                return False
        for sequence in sequences:
            room = self.scheduler.reserve(sequence, ahead[sequence] + steps + shape.draft_width)
            if room is not Room.FOUND:
                return room is Room.NONE and (self._drain() or self._make_room(sequence))
        if self.runner.pool_pages != shape.pool_pages:  # It has grown, and needs other programs.
            return True

        programs = program_for(served, shape, sequences).result()
        if batch is None:
            in_rows = _in_rows(shape, sequences, self.runner.batches.get(group))
            batch = self.runner.new_batch(group, shape, programs, in_rows, giver)
        self._queue(sequences[0], self.runner.decode(batch, shape, programs, steps))
        return True

    def _ready_to_decode(
        self, sequences: list[Sequence], batch: Batch | None
    ) -> tuple[DecodeShape, list[Sequence]] | None:
        wanted = self._decode_shape(sequences)
        if sequences[0].lockstep:
            return ready_shape(wanted, sequences, ())
        sizes = [(rows, 1) for rows in self.sizes.rows] if self._is_shared else []
        return ready_shape(wanted, sequences, sizes, batch.shape if batch else None)

    def _decode_shape(self, sequences: list[Sequence]) -> DecodeShape:
        fitting = next((rows for rows in self.sizes.rows if rows >= len(sequences)), self.sizes.rows[-1])
        rows = lockstep.rows if (lockstep := sequences[0].lockstep) else fitting
        return shapes.decode_shape(sequences[0].served, sequences, rows, self.runner.pool_pages)

    @property
    def _is_shared(self) -> bool:
        """If not, a call waits for the programs that fit it, so that a lone request's rounding repeats."""
        running = self.scheduler.running
        return self._pacing.serving or any(sequence.call is not running[0].call for sequence in running)

    def _make_room(self, sequence: Sequence) -> bool:
        for group in list(self.runner.batches):  # A row's limit may change.
            self.runner.dissolve(group)
        try:
            self.scheduler.make_room(sequence)
        except CacheMemoryError as error:
            sequence.error = error
        self._has_just_made_room = True
        return True

    def _queue(self, member: Sequence, launch: Launch) -> None:
        self._in_flight.append(launch)
        self._last_was_prefill.pop(member.group, None)
        self._last_was_prefill[member.group] = not launch.steps

    def _steps_in_flight(self) -> collections.Counter[Sequence]:
        """The most tokens that each sequence may have on the device, and the host has not read."""
        ahead = collections.Counter[Sequence]()
        for launch in self._in_flight:
            ahead.update(dict.fromkeys(filter(None, launch.sequences) if launch.steps else (), launch.most_tokens))
        return ahead

    def _drain(self) -> bool:
        """Says whether there was anything to read."""
        had_any = bool(self._in_flight)
        while self._in_flight:
            self._read_oldest()
        return had_any

    def _read_oldest(self) -> None:
        launch = self._in_flight.popleft()
        rows = {row: each for row, each in enumerate(launch.sequences) if each and not each.has_left}
        try:
            output = launch.result.result()
            if launch.steps and all(sequence.params.logprobs is None for sequence in rows.values()):
                output = dataclasses.replace(output, **dict.fromkeys(SCORE_FIELDS))
            output = jax.device_get(output)
        except BaseException as error:
            self._recover(list(rows.values()), error)
            return
        self._pacing.note(launch, int(output.lengths.max()) if launch.steps else 0)
        for row, sequence in rows.items():
            if launch.steps:
                _append(sequence, output, row, launch.shape.backend.name)
            if sequence.finish_reason != FinishReason.RUNNING:
                self._finish(sequence)
            elif sequence.streaming or not launch.steps:
                sequence.notify()

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence, keep=not sequence.error and sequence.finish_reason != FinishReason.NAN)
        sequence.leave()

    def _recover(self, failed: list[Sequence], error: BaseException) -> None:
        """Only the sequences of a launch that failed get its error. But it may have cost the pool."""
        self._in_flight.clear()
        for sequence in dict.fromkeys(failed):
            sequence.error = error
            self._finish(sequence)
        self.reset()


def _in_rows(shape: DecodeShape, sequences: list[Sequence], before: Batch | None) -> ByRow:
    if sequences[0].lockstep:
        by_row = {sequence.row: sequence for sequence in sequences}
        return [by_row.get(row) for row in range(shape.rows)]
    if before and before.shape.rows == shape.rows and sequences[0].served.empty_state:  # A state stays in its row.
        staying = {*sequences} & {*before.sequences}
        joining = (sequence for sequence in sequences if sequence not in staying)
        rows = before.sequences + [None] * (shape.rows - len(before.sequences))
        return [sequence if sequence in staying else next(joining, None) for sequence in rows]
    # A GPU starts on the rows in order, and should not be left with a long one at the end.
    return [*sorted(sequences, key=lambda sequence: -sequence.computed)]


def _append(sequence: Sequence, output: Any, row: int, backend: str) -> None:
    """Another thread may be reading, so scores come before their tokens, and the reason for the end last."""
    count, reason = int(output.lengths[row]), FinishReason(output.finish_reasons[row])
    sequence.backend, sequence.last_token_time = backend, time.perf_counter()
    if not sequence.generated:
        sequence.first_token_time, sequence.first_tokens = sequence.last_token_time, count
    if output.drafted_tokens is not None:
        sequence.drafted_tokens += int(output.drafted_tokens[row])
        sequence.accepted_tokens += int(output.accepted_tokens[row])
    if (alternatives := sequence.params.logprobs) is not None:  # Copies, which do not keep a whole batch's alive.
        tops = (part[row, :count, :alternatives].copy() for part in (output.top_tokens, output.top_logprobs))
        sequence.scores += zip(output.logprobs[row, :count].tolist(), *tops, strict=True)
    sequence.tokens += output.tokens[row, :count].tolist()
    sequence.computed += count
    if reason == FinishReason.LENGTH and sequence.is_paused:
        return
    if not sequence.must_leave or reason == FinishReason.NAN:
        sequence.finish_reason = reason
