"""The scheduler under random traffic, over a pool that holds, for each slot, the text that led up to it."""

import random
import types

import pytest

from qwen3_jax.cache.pool import PAGE_SIZE, pages_for
from qwen3_jax.engine import Sequence, ServedModel
from qwen3_jax.engine.scheduler import Room, Scheduler
from qwen3_jax.engine.sizes import Sizes
from qwen3_jax.generation.sampling_params import SamplingParams

POOLS = (4, 9, 14)
ROWS = 5


class Simulation:
    def __init__(self, seed, *, shares=True, hybrid=False, whole_pages=False):
        self.random, self.hybrid = random.Random(seed), hybrid
        self.scheduler = Scheduler(self, Sizes((ROWS,), (), POOLS, 0), prefix_cache=shares)
        self.slots, self.size = {}, 0
        config, cache = types.SimpleNamespace(delta_net=hybrid or None), types.SimpleNamespace(recurrent=hybrid or None)
        model = types.SimpleNamespace(config=config, edits={}, init_cache=lambda *_: cache)
        self.models = [ServedModel(model=model, version=bytes([number]), whole_pages=whole_pages) for number in (0, 1)]
        self.texts = [self.random.choices(range(3), k=300) for _ in range(3)]
        self.ended, self.tokens_prefilled, self.preempted = [], 0, 0

    def grow(self, served, pages):
        self.size = max(self.size, next((size for size in POOLS if size >= pages), POOLS[-1]))
        return self.size

    def copy_page(self, source, target):
        self.slots |= {(target, place): self.slots.get((source, place)) for place in range(PAGE_SIZE)}

    def sequence(self, tokens, limit, model=0, **options):
        sequence = Sequence(prompt=tokens, params=SamplingParams(max_new_tokens=limit), **options)
        sequence.served = self.models[model]
        return sequence

    def vacate(self, sequence, keep_state):
        pass

    def add(self, call):
        for sequence in call:
            sequence.call = call[0]
        self.scheduler.add(call)

    def start_next(self):
        for candidate in self.scheduler.candidates():
            if (room := self.scheduler.start(candidate)) is not Room.SOON:
                return room is Room.FOUND
        return False

    def alive(self):
        return [*self.scheduler.running, *(each for queue in self.scheduler.waiting.values() for each in queue)]

    def cached_tokens(self, tokens, **options):
        self.size = POOLS[-1]  # So that nothing is evicted.
        self.add([sequence := self.sequence(tokens.copy(), 1, **options)])
        self.run_to_the_end()
        return sequence.cached_tokens

    def random_sequence(self):
        draw = self.random
        tokens = draw.choice(self.texts)[: draw.randint(1, 300)] + draw.choices(range(3), k=draw.choice([0, 5, 80]))
        return self.sequence(tokens, draw.choice([1, 20, 300]), draw.randrange(2), cache_salt=draw.choice(["", "a"]))

    def contents(self, sequence, count):
        """What the first `count` slots of the sequence must hold."""
        contents = [(sequence.served.version, sequence.cache_salt)]
        for token in sequence.tokens[:count]:
            contents.append(hash((contents[-1], token)))
        return contents[1:]

    def write(self, sequence, first, end):
        contents = self.contents(sequence, end)
        assert not self.hybrid or sequence.recurrent == (contents[first - 1] if first else None)
        for slot in range(first, end):
            page = sequence.pages[slot // PAGE_SIZE]
            assert [other for other in self.scheduler.running if page in other.pages] == [sequence]
            self.slots[page, slot % PAGE_SIZE] = contents[slot]
        sequence.recurrent = contents[-1] if self.hybrid else None

    def end(self, sequence):
        self.scheduler.remove(sequence, keep=False) if sequence.pages else self.scheduler.remove_waiting([sequence])
        self.ended.append(sequence)

    def round(self):
        scheduler = self.scheduler
        if victim := scheduler.fairness_victim():
            scheduler.preempt(victim)
        while self.start_next():
            pass
        for model in self.models:
            prompts = [sequence for sequence in scheduler.running if sequence.pending and sequence.served is model]
            chunks = scheduler.chunks(prompts, 4, 48)
            for sequence, first, end in chunks:
                self.write(sequence, first, end)
                self.tokens_prefilled += end - first
            scheduler.prefilled(chunks)
        decoding, steps = (
            [sequence for sequence in scheduler.running if not sequence.pending],
            self.random.choice([1, 30, 100]),
        )
        before = len(scheduler.running)
        for sequence in decoding:
            while sequence.pages and scheduler.reserve(sequence, steps) is Room.NONE:
                scheduler.make_room(sequence)
        self.preempted += before - len(scheduler.running)
        for sequence in [sequence for sequence in decoding if sequence.pages]:
            count = min(steps, sequence.remaining)
            sequence.tokens += self.random.choices(range(3), k=count)
            self.write(sequence, sequence.computed, sequence.computed + count)
            sequence.computed += count
            if not sequence.remaining:
                self.end(sequence)
        self.check()

    def check(self):
        running, pages = self.scheduler.running, self.scheduler.pages
        assert len(running) <= ROWS
        assert pages.in_use == len({page for sequence in running for page in sequence.pages})
        for sequence in running:
            found = [
                self.slots.get((sequence.pages[slot // PAGE_SIZE], slot % PAGE_SIZE))
                for slot in range(sequence.computed)
            ]
            assert found == self.contents(sequence, sequence.computed)

    def run_to_the_end(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.round()
        raise AssertionError("some sequence never ends")


@pytest.mark.parametrize("options", [{}, {"hybrid": True}, {"shares": False}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_every_sequence_reads_its_own_text_and_ends_and_no_page_is_lost(seed, options):
    simulation, sequences = Simulation(seed, **options), []
    draw, scheduler = simulation.random, simulation.scheduler
    for _ in range(150):
        if draw.random() < 0.3:
            simulation.add(call := [simulation.random_sequence() for _ in range(draw.choice([1, 1, 6]))])
            sequences += call
        if draw.random() < 0.1 and (alive := simulation.alive()):
            simulation.end(draw.choice(alive))
        if draw.random() < 0.01:
            scheduler.reset(simulation)
            simulation.slots, simulation.size = {}, 0
        simulation.round()
    simulation.run_to_the_end()
    assert sorted(map(id, simulation.ended)) == sorted(map(id, sequences))
    assert sorted(scheduler.pages.allocate(simulation.size)) == list(range(simulation.size))
    assert simulation.preempted
    assert any(sequence.cached_tokens for sequence in sequences) == options.get("shares", True)


def test_neither_a_long_list_nor_a_flood_of_small_sequences_keeps_a_large_one_waiting():
    simulation = Simulation(0)
    simulation.add([simulation.sequence([1] * 10, 50) for _ in range(200)])
    simulation.round()
    simulation.add([large := simulation.sequence([2] * (POOLS[-1] * PAGE_SIZE - 200), 200)])
    for _ in range(60):
        simulation.add([simulation.sequence([1] * 10, 50)])
        simulation.round()
    assert large in simulation.ended
    assert simulation.scheduler.waiting


@pytest.mark.parametrize(("limit", "staying"), [(300, 3), (20, 4)])
def test_one_preemption_leaves_a_page_for_each_row_that_will_need_one(limit, staying):
    """Each row has one page, which also holds 20 new tokens, and no page is free."""
    simulation = Simulation(0, shares=False)
    scheduler, simulation.size = simulation.scheduler, 14
    simulation.add([first := simulation.sequence([0] * 60, 300)])
    simulation.add([simulation.sequence([n], limit) for n in range(1, ROWS)])
    while simulation.start_next():
        pass
    assert len(scheduler.running) == ROWS
    scheduler.pages.allocate(scheduler.pages.available)
    scheduler.make_room(first)
    assert len(scheduler.running) == staying
    assert scheduler.running[0] is first


@pytest.mark.parametrize(("limit", "is_default", "started"), [(10, False, 5), (800, False, 4), (800, True, 5)])
def test_a_sequence_leaves_the_others_room_for_the_tokens_that_they_asked_for(limit, is_default, started):
    """Each prompt takes 3 of the 21 pages, of which 8 may be held, but not against a call that has no row."""
    simulation = Simulation(0)
    simulation.size = 21
    simulation.add([simulation.sequence([n] * 150, limit, limit_is_default=is_default) for n in range(ROWS)])
    while simulation.start_next():
        pass
    assert len(simulation.scheduler.running) == started
    simulation.add([simulation.sequence([9] * 150, 5)])
    simulation.start_next()
    assert len(simulation.scheduler.running) == ROWS


@pytest.mark.parametrize(("hybrid", "readings"), [(False, 1), (True, 2)])
def test_a_common_beginning_is_prefilled_once_or_until_it_has_a_snapshot(hybrid, readings):
    simulation = Simulation(0, hybrid=hybrid)
    simulation.add([simulation.sequence([*simulation.texts[0], 10 + end, 0], 1) for end in range(6)])
    simulation.round()
    assert simulation.scheduler.pages.in_use == pages_for(302)
    simulation.run_to_the_end()
    assert simulation.tokens_prefilled == readings * 300 + 6


@pytest.mark.parametrize("hybrid", [False, True])
def test_only_sequences_with_the_same_salt_share_pages_and_snapshots(hybrid):
    simulation = Simulation(0, hybrid=hybrid)
    salts = ["a", "b", "", "\ud800", "a", "b", ""]
    assert [simulation.cached_tokens([1] * 100, cache_salt=salt) for salt in salts] == [0, 0, 0, 0, 99, 99, 99]


def test_a_sequence_does_not_wait_for_the_prefill_of_another_salt():
    simulation = Simulation(0)
    simulation.add([simulation.sequence([1] * 100, 1, cache_salt=salt) for salt in "aba"])
    assert [simulation.start_next() for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("hybrid", [False, True])
def test_with_whole_pages_a_better_guess_of_a_prompt_shows_nothing(hybrid):
    simulation, secret = Simulation(0, hybrid=hybrid, whole_pages=True), list(range(100))
    simulation.cached_tokens(secret)
    guesses = [secret[:right] + [-right] * 5 for right in (28, 29, 63, 64, 65, 99)]
    assert [simulation.cached_tokens(guess) for guess in guesses] == [0, 0, 0, 64, 64, 64]
