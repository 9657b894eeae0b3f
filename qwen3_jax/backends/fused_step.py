"""A decode step as fused kernels, which read the module's parameters in place."""

from jaxtyping import Array, Float32, Int32

from pallas_kernels import Position
from pallas_kernels.common.recurrent import Recurrent
from pallas_kernels.decode import Implementation, decode_with_state
from pallas_kernels.delta_step import DeltaState
from qwen3_jax.backends.choice import Choice
from qwen3_jax.backends.fused_weights import kernel_weights, with_balanced_keys
from qwen3_jax.model import Decoder
from qwen3_jax.model.layer import Held
from qwen3_jax.model.rope import rotation_at
from qwen3_jax.model.spans import Step


def decode(
    model: Decoder, choice: Choice, token: Int32[Array, " batch"], span: Step, held: Held
) -> tuple[Float32[Array, "batch vocab"], Held]:
    assert held.kv is not None
    weights = with_balanced_keys(kernel_weights(model), span.key_balance)
    cos, sin = rotation_at(span.positions[:, 0], model.config)
    position = Position(span.slots, span.lengths, cos, sin, model.config.rope_dim)
    state = None if held.recurrent is None else DeltaState(held.recurrent.conv, held.recurrent.state)
    implementation: Implementation = "megakernel" if choice.name == "megakernel" else choice.attention
    logits, kv, state = decode_with_state(weights, token, held.kv, state, position, implementation)
    return logits, Held(kv, None if state is None else Recurrent(*state))
