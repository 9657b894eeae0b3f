"""From a shape to its compiled program; and while that compiles, to another that is ready."""

import functools
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from qwen3_jax import sharding
from qwen3_jax.backends import compiler
from qwen3_jax.cache.pool import NO_TABLE, Pool, with_table
from qwen3_jax.engine import compiling, launch_inputs, programs
from qwen3_jax.engine.compiling import abstract, compiled
from qwen3_jax.engine.grammars import programs as grammar_programs
from qwen3_jax.engine.grammars.programs import GrammarPrograms
from qwen3_jax.engine.programs import Rows
from qwen3_jax.engine.sequence import Sequence
from qwen3_jax.engine.served_model import RowState, ServedModel
from qwen3_jax.engine.shapes import DecodeShape, Shape, can_run
from qwen3_jax.generation.speculation.rounds import Masks
from qwen3_jax.model.decoder import has_edits

AnyShape = TypeVar("AnyShape", bound=Shape)


class StatePrograms(NamedTuple):
    empty: Any
    of_row: Callable[..., Any]
    with_row: Callable[..., Any]


class DecodePrograms(NamedTuple):
    first_rows: Callable[..., Any]
    hand_over: Callable[..., Any]
    count_tokens: Callable[..., Any]
    states: StatePrograms | None
    catch_up: Callable[..., Any] | None
    step: Any
    """`decode`, or with a grammar `GrammarPrograms`."""


def program_for(served: ServedModel, shape: Shape, sequences: Collection[Sequence] = ()) -> Future:
    """Starts to compile it, if that has not been done. Only a `logits_fn` needs the `sequences`."""
    prepare = _prepare_decode if isinstance(shape, DecodeShape) else _prepare_prefill
    future = compiling.request((_model_key(served), shape), functools.partial(prepare, served, shape, [*sequences]))
    if jax.process_count() > 1:  # Hosts must launch the same programs, whichever compiles faster.
        future.exception()
    return future


def ready_shape(
    wanted: AnyShape, sequences: list[Sequence], sizes: Collection[tuple[int, int]], present: AnyShape | None = None
) -> tuple[AnyShape, list[Sequence]] | None:
    """The wanted shape if its program is ready, with the sequences that it takes.

    Or else whichever takes the most, of the batch's `present` shape and of those with these rows and widths.
    """
    served = sequences[0].served

    def taken(shape: Shape) -> list[Sequence]:
        runnable = sequences if shape is wanted else [sequence for sequence in sequences if can_run(shape, sequence)]
        return runnable[: shape.rows if isinstance(shape, DecodeShape) else None]

    def is_alike(shape: Any) -> bool:
        if type(shape) is not type(wanted) or (shape.rows, shape.width) not in sizes:
            return False
        if isinstance(shape, DecodeShape):
            return not shape.logits_fn and shape.backend == served.backend_for(shape.rows, shape.adapters)
        return shape.backend == served.backend_for(1, shape.adapters)

    if (program := program_for(served, wanted, sequences)).done():
        compiling.result(program)
        return wanted, taken(wanted)
    ready = (shape for model, shape in compiling.ready_keys() if model == _model_key(served))
    others = [each for each in ready if each.pool_pages == wanted.pool_pages and (each == present or is_alike(each))]
    others.sort(
        key=lambda each: (each != present, getattr(each, "grammar", False), each.adapters, each.rows * each.width)
    )
    best = max(others, key=lambda shape: len(taken(shape)), default=None)
    return (best, taken(best)) if best and taken(best) else None


def _model_key(served: ServedModel) -> Hashable:
    return served.signature, served.jax_settings


def _prepare_prefill(served: ServedModel, shape: Any, _: list[Sequence]) -> Callable[[], Any]:
    owners, places = launch_inputs.state_owners(served, shape, [])
    inputs = served.place((launch_inputs.adapters(served, shape, []), *launch_inputs.prompt_tokens(shape, []), places))
    arguments = abstract((_pool(served, shape), *inputs, launch_inputs.states(served, owners)))
    with_model = _model_compiler(served, shape, shape.rows * shape.width)
    return functools.partial(with_model, programs.prefill, *arguments, donated=[1])


def _prepare_decode(served: ServedModel, shape: Any, sequences: list[Sequence]) -> Callable[[], DecodePrograms]:
    with_model = _model_compiler(served, shape, shape.rows * (shape.draft_width + 1))
    mesh, config, pool, draft = served.model.mesh, served.model.config, _pool(served, shape), abstract(served.draft)
    entries = np.zeros((3, launch_inputs.HISTORY_ENTRIES), np.int32)
    block = shape.rows, shape.draft_width + 1, -(-config.vocab_size // 32)
    masks = np.zeros(block[::2], np.uint32), Masks(np.zeros(block, np.uint32), np.zeros(shape.rows, np.int32))
    small = entries, masks if shape.grammar else None, np.int32(0), launch_inputs.adapters(served, shape, [])
    entries, masks, number, adapters = abstract(served.place(small))
    params = abstract(launch_inputs.params(served, shape, [*sequences] if shape.logits_fn else []))
    output = abstract(launch_inputs.empty_output(served, shape)) if shape.grammar else None
    state = abstract(served.empty_state)
    by_row = (
        launch_inputs.row_columns(shape, []),
        launch_inputs.texts(served, shape, []),
        launch_inputs.acceptance(shape, []),
        launch_inputs.next_rows(shape, [], []),
    )
    columns, texts, acceptance, places = abstract(served.place(by_row))

    def without_model(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        program = functools.partial(sharding.run_sharded, mesh, function)
        return compiled(program, *arguments, compiler_options=compiler.beside_launches(shape.backend), **options)

    def with_grammars(rows: Rows) -> GrammarPrograms:
        forward = with_model(grammar_programs.forward, pool, rows, adapters, donated=[1, 2])
        choose = with_model(
            grammar_programs.choose, rows, output, params, forward.out_info[2], masks[0], donated=[1, 2]
        )
        if not shape.draft_width:
            return GrammarPrograms(forward, choose)
        propose = with_model(grammar_programs.propose, pool, rows, params, donated=[1, 2])
        check = with_model(grammar_programs.check, pool, rows, adapters, propose.out_info[2], donated=[1])
        arguments = pool, rows, adapters, output, params, propose.out_info[2], check.out_info[1], masks[1]
        return GrammarPrograms(
            forward, choose, propose, check, with_model(grammar_programs.conclude, *arguments, donated=[1, 2, 4])
        )

    def for_states() -> StatePrograms:
        empty = without_model(functools.partial(programs.empty_states, rows=shape.rows), state)
        with_row = without_model(programs.with_row, empty.out_info, number, state, donate_argnums=0)
        return StatePrograms(empty, without_model(programs.state_of_row, empty.out_info, number), with_row)

    def compile_all() -> DecodePrograms:
        states = for_states() if state else None
        arguments = columns, states.empty.out_info if states else RowState(None), texts, acceptance
        of_columns = functools.partial(programs.first_rows, config, draft, shape.rows)
        first_rows = without_model(of_columns, *arguments, donate_argnums=1)
        rows = first_rows.out_info
        hand_over = without_model(programs.hand_over, rows[:4], places, columns)
        if shape.grammar:
            step = with_grammars(rows)
        else:
            step = with_model(programs.decode, pool, rows, adapters, params, number, donated=[1, 2])
        count_tokens = without_model(programs.count_tokens, rows.history, entries, donate_argnums=0)
        catch_up = with_model(programs.catch_up, pool, rows, donated=[1, 2]) if pool.draft else None
        return DecodePrograms(first_rows, hand_over, count_tokens, states, catch_up, step)

    return compile_all


def _model_compiler(served: ServedModel, shape: Shape, token_count: int) -> Callable[..., Any]:
    """Its programs take the leaves of `served.constants` first. It holds no weights, as it may outlast a call."""
    leaves, structure, mesh = abstract(served.constants[0]), served.constants[1], served.model.mesh
    runs_user_code = bool(has_edits((served.model, served.draft)) or getattr(shape, "logits_fn", None))
    options = compiler.options_for(token_count) | compiler.beside_launches(shape.backend, runs_user_code=runs_user_code)

    def compile_one(function: Callable[..., Any], *arguments: Any, donated: list[int]) -> Any:
        def program(leaves: list[Any], *arguments: Any) -> Any:
            return sharding.run_sharded(
                mesh, functools.partial(function, shape), structure.unflatten(leaves), *arguments
            )

        return compiled(program, leaves, *arguments, donate_argnums=donated, compiler_options=options)

    return compile_one


def _pool(served: ServedModel, shape: Shape) -> Pool:
    def grown(part: Any) -> Any:
        return part.update(shape=(part.shape[0], shape.pool_pages, *part.shape[2:]))

    table, placeholder = abstract(served.place((launch_inputs.page_table(shape, []), NO_TABLE)))
    return abstract(served.empty_pool).each(lambda kv: with_table(kv.map(grown), placeholder)).with_table(table)
