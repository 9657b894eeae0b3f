import jax
import numpy as np

from qwen3_jax import ModelConfig

CONFIG = ModelConfig(
    vocab_size=320,
    hidden_size=64,
    mlp_size=96,
    num_layers=2,
    num_heads=16,
    num_kv_heads=8,
    head_dim=16,
    qkv_bias=True,
    out_bias=True,
    max_context=256,
)
TOKENS = np.random.default_rng(0).integers(0, CONFIG.vocab_size, (4, 9))
LENGTHS = np.array([9, 3, 5, 1])


def largest_share(tree):
    """The most that one device of this process holds of these arrays, as a share of them all."""
    held = {}
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return max(held.values()) / sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
