"""What suits a CPU, a GPU and a TPU. All floors read it here. What differs between GPUs is in `gpu/card.py`."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Profile:
    """The defaults are an accelerator's, which needs many tokens at a time to be busy."""

    platform: str
    dtype: str = "bfloat16"
    few_tokens: int = 128
    """Up to this many, in all rows together, a step reads each matrix just once and where it lies."""
    decode_tile: int = 2048
    """Slots in each turn of the reference attention's loop. A turn costs more than reading many unused slots does."""
    prefill_tile: int = 1024
    """The reference attention holds the scores of one square of this many tokens and slots at a time."""
    expert_blocks: int | None = 64
    """How many blocks of tokens go through the reference experts together, at the price of a copy of their weights."""
    logit_tokens: int = 1024
    """Log-probabilities hold the logits of this many tokens at a time."""
    scored_tokens: int = 512
    """Scoring gives the head this many tokens in each launch."""
    packed_width: int = 4096
    """Texts that are scored or embedded lie side by side in rows this wide. Wider ones waste more attention."""
    prefill_widths: tuple[int, ...] = (16, 64, 256, 512, 1024, 2048, 4096)
    prefill_tokens: int = 16384
    """The most in one chunk of `prefill`, over all rows."""
    batch_sizes: tuple[int, ...] = (1, 8, 32, 64, 128, 192, 256)
    """The engine's, of which each compiles a program."""
    chunk_sizes: tuple[tuple[int, int], ...] = ((1, 128), (8, 128), (32, 128))
    """The rows and width of the engine's chunks of prompts, likewise."""
    several_tokens_cost: float = 0.4
    """What a step of several tokens takes for each weight beyond reading it, in bytes that it could read instead."""
    token_cost: float = 0.01
    """And what each of its tokens adds. `benchmarks/step_costs.py` measures both. These two fit the 8B's steps of 1 to
    16 tokens on Hopper, in 16 bits and in 4, as docs/performance.md gives them."""
    waits_at_branches: bool = False
    """Whether the device waits for the host at each branch and at each test of a loop's condition."""

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


PROFILES = {
    "gpu": Profile("gpu", waits_at_branches=True),
    "tpu": Profile("tpu"),
    # A CPU pays for each idle row and each token of padding, and its tiles must fit the processor's cache.
    "cpu": Profile(
        "cpu",
        dtype="float32",
        few_tokens=32,
        decode_tile=128,
        prefill_tile=128,
        expert_blocks=None,
        logit_tokens=256,
        scored_tokens=64,
        packed_width=512,
        prefill_widths=(8, 16, 64, 256),
        prefill_tokens=1024,
        batch_sizes=(1, 4, 16, 32),
        chunk_sizes=((1, 16), (1, 64), (4, 64)),
        several_tokens_cost=1.0,
        token_cost=0.15,
    ),
}


def profile() -> Profile:
    """That of JAX's default device. An unknown accelerator counts as a TPU, for which nothing special is done."""
    return PROFILES.get(jax.default_backend(), PROFILES["tpu"])


def lacks_bfloat16() -> bool:
    """Whether JAX's first device is an NVIDIA GPU from before Ampere, such as a T4. AMD's give a name like "gfx942"."""
    major, _, _ = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")
    return major.isdigit() and int(major) < 8
