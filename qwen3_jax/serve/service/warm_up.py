"""Compiles the programs that requests will need: a few before the server is ready, and the others while it serves."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import Future

from qwen3_jax.serve.service.service import Service
from qwen3_jax.text.grammar.vocabulary import grammar_vocabulary
from qwen3_jax.text.running.call import Call

_BEFORE_READY, _AT_ONCE = 2, 4


async def warm_up(service: Service, on_ready: Callable[[], object]) -> None:
    runtime = service.runtime
    if not runtime.model.config.has_head:
        embedder = service.embedder(None)
        await service.embed(embedder, embedder.tokenize([[0]], "input"))
        on_ready()
        return
    service.metrics.compiling.set(1)
    programs = await asyncio.to_thread(lambda: runtime.engine.usual_programs(runtime.served()))
    # Making a grammar's vocabulary holds Python's lock, which would later stop every stream for a quarter of a second.
    vocabulary = asyncio.to_thread(grammar_vocabulary, service.parser.tokenizer, service.parser.vocab_size)
    await asyncio.gather(_compile(programs[:_BEFORE_READY]), vocabulary)
    await Call(runtime, service.parser.parse([[0, 0]], {"max_new_tokens": 2})).afinish()
    on_ready()
    # A few at a time, so that one which a request needs meanwhile does not queue behind all.
    for first in range(_BEFORE_READY, len(programs), _AT_ONCE):
        await _compile(programs[first : first + _AT_ONCE])
    service.metrics.compiling.set(0)


async def _compile(programs: list[Callable[[], Future]]) -> None:
    await asyncio.gather(*[asyncio.wrap_future(await asyncio.to_thread(start)) for start in programs])
    gc.freeze()  # A search for cycles among all that tracing has made would hold every thread up.
