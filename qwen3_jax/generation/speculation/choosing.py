"""From what a user passes as a draft to a `Speculation`, or to the reason against it."""

import warnings
from typing import Literal

import jax
import numpy as np

from pallas_kernels.common.device import profile
from qwen3_jax import inputs
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation.speculation.costs import pass_cost
from qwen3_jax.generation.speculation.draft import Draft
from qwen3_jax.generation.speculation.draft_length import Costs
from qwen3_jax.generation.speculation.kinds.lookup import LookupDraft
from qwen3_jax.generation.speculation.kinds.small_model import ModelDraft
from qwen3_jax.generation.speculation.rounds import Speculation
from qwen3_jax.model import Decoder

AnyDraft = Literal["lookup"] | Decoder | Draft

MOST_DRAFT_TOKENS = 63
_MOST_TOKEN_COST = 0.2
"""In plain steps. A draft that costs more counts as this, so that it is still asked: its user has chosen it."""
_GOOD_RATE = np.float32([0.8])
"""The share of a good draft's tokens that are right. A batch for which that does not pay compiles no round."""


def as_draft(given: AnyDraft) -> Draft:
    if isinstance(given, Draft):
        return given
    if isinstance(given, Decoder):
        return ModelDraft(given)
    if isinstance(given, str) and given == "lookup":
        return LookupDraft()
    raise Qwen3Error(
        f"draft must be 'lookup', a Decoder, or what qj.load_draft gives, got {given!r:.80}"
        + ". For a checkpoint's own head, pass qj.load(source, draft='mtp').draft" * (str(given) == "mtp")
    )


def check_draft(model: Decoder, draft: AnyDraft | None, draft_tokens: object) -> None:
    if draft_tokens is not None:
        inputs.whole_number("draft_tokens", draft_tokens, most=MOST_DRAFT_TOKENS)
        if draft is None:
            raise Qwen3Error("draft_tokens needs a draft, such as draft='lookup'")
    if draft is not None:
        as_draft(draft).check_target(model)


def declines(*, window: object = None, record: object = None, logits_fn: object = None) -> bool:
    """Whether a call with these must do without its draft, in which case a warning says why."""
    reasons = {
        "a cache with a window cannot take tokens back": window,
        "record keeps the activations of one token at a time": record,
        "a logits_fn is given one token at a time": logits_fn,
        "speculation runs on one host": jax.process_count() > 1,
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        warnings.warn(f"the draft is not used, as {reason}", stacklevel=2)
    return reason is not None


def speculation_for(
    model: Decoder, draft: Draft, draft_tokens: int | None, batch: int, *, narrows: bool = True
) -> Speculation:
    """While a round's tokens are few, it has as many as are asked for. Beyond that it `narrows` to what gains most."""
    config, params, few = model.config, model.params, profile().few_tokens
    plain, most = pass_cost(config, params, batch), int(draft_tokens or draft.usual_width)
    most = min(most, draft.most_width or most)

    def of_width(width: int) -> Speculation:
        once, for_each = (cost / plain for cost in draft.cost(model, batch, width))
        fixed = pass_cost(config, params, batch * (width + 1)) / plain + min(once, _MOST_TOKEN_COST * width)
        return Speculation(draft, Costs(np.float32(fixed), np.float32(min(for_each, _MOST_TOKEN_COST))), width)

    def speed(speculation: Speculation) -> float:
        return speculation.costs.speeds(_GOOD_RATE, speculation.width).max() if speculation.width else 1

    if batch == 1 or batch * (most + 1) <= few or not narrows:
        return of_width(most)
    halved = (most >> times for times in range(most.bit_length()))
    return max(map(of_width, [0, *(width for width in halved if batch * (width + 1) <= 2 * few)]), key=speed)
