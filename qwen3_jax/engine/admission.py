"""What is settled for a call's sequences before the engine takes them, in their caller's thread."""

from qwen3_jax.cache.pool import PAGE_SIZE
from qwen3_jax.engine.sequence import Lockstep, Sequence
from qwen3_jax.engine.served_model import ServedModel
from qwen3_jax.engine.sizes import Sizes
from qwen3_jax.errors import ContextLengthError
from qwen3_jax.generation.edits_by_row import refuse_edits_by_row
from qwen3_jax.generation.sampling_params import checked_logits_fn
from qwen3_jax.generation.speculation.choosing import declines


def admit(served: ServedModel, sequences: list[Sequence], sizes: Sizes, cache_memory: float) -> None:
    if served.draft is not None:
        declines(logits_fn=any(each.logits_fn for each in sequences))
    for together in _together(served, sequences):
        for sequence in together:
            sequence.served = served
            if not served.window:
                sequence.end_within(sizes.pools[-1] // len(together) * PAGE_SIZE)
        if sum(served.pages_for(len(each.tokens) + each.remaining) for each in together) > sizes.pools[-1]:
            raise _too_long(together, sizes, cache_memory)


def _together(served: ServedModel, sequences: list[Sequence]) -> list[list[Sequence]]:
    """Those that must run at the same time: all rows of a `logits_fn`, or of an edit that tells rows apart."""
    by_function: dict[int, list[Sequence]] = {}
    for sequence in sequences:
        by_function.setdefault(id(sequence.logits_fn), []).append(sequence)
    if served.edits_by_row and len(by_function) > 1:
        refuse_edits_by_row(served.model, "each logits_fn has a batch of its own", "Give all prompts the same one")
    if served.edits_by_row and len({id(sequence.prompt) for sequence in sequences}) < len(sequences):
        refuse_edits_by_row(served.model, "n gives a prompt several rows", "Repeat each prompt instead")
    free = [] if served.edits_by_row else by_function.pop(id(None), [])
    for number, members in enumerate(by_function.values()):
        lockstep, function = Lockstep(number, len(members), len(members)), checked_logits_fn(members[0].logits_fn)
        for row, sequence in enumerate(members):
            sequence.lockstep, sequence.row, sequence.logits_fn = lockstep, row, function
    return [*by_function.values(), *([sequence] for sequence in free)]


def _too_long(together: list[Sequence], sizes: Sizes, cache_memory: float) -> ContextLengthError:
    first = together[0]
    new = "a new one" if first.limit_is_default else f"max_new_tokens={first.remaining}"
    what = f"A prompt's {len(first.tokens):,} tokens plus {new}"
    if len(together) > 1:
        what = f"The {len(together):,} texts that must run together, for their logits_fn or an edit,"
    return ContextLengthError(
        f"{what} could never fit the cache, which holds {sizes.most_tokens:,} tokens with "
        f"cache_memory={cache_memory:g}. Use fewer, raise that share, or load the model with kv_dtype='int8'."
    )
