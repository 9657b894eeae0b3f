"""Drafts for tiny targets, and a way to say how often they are right."""

import dataclasses
import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

import qwen3_jax as qj
from benchmarks.random_drafts import Scripted, random_dflash, random_mtp_head
from qwen3_jax.backends import Backend
from qwen3_jax.config.drafts import DFlash2Config, DFlashConfig, DSparkConfig
from qwen3_jax.generation.speculation.draft import Span
from qwen3_jax.generation.speculation.draft_length import Costs
from qwen3_jax.generation.step import residuals_of
from tests.generation.speculation import reference

FREE = Costs(np.float32(0.5), np.float32(0))
"""With these, every round drafts all that it may."""


_BLOCKS = {
    "dflash": DFlashConfig,
    "dspark": functools.partial(DSparkConfig, markov_rank=64),
    "dflash2": functools.partial(DFlash2Config, conv_width=2, conv_group_size=16, selector_rank=64, candidates=8),
}


def dflash_for(model, block_size=8, kind="dflash"):
    target = model.config
    sizes = {name: getattr(target, name) for name in ("vocab_size", "hidden_size")}
    layers = qj.ModelConfig(**sizes, mlp_size=64, num_layers=1, num_heads=4, num_kv_heads=2, head_dim=64)
    read = (0, target.num_layers - 1)
    config = _BLOCKS[kind](
        layers=layers, target_depth=target.num_layers, target_layers=read, mask_token=1, block_size=block_size
    )
    return random_dflash(config, model)


def with_mtp_head(name, folder):
    """A stored head in a copy of its target. It has a file of its own, as some quantizers leave it."""
    shutil.copytree(reference.TARGET.parent / reference.HEADS[name], folder)
    shutil.copyfile(reference.STORED / f"{name}.safetensors", folder / "model_mtp.safetensors")
    index = {tensor: file.name for file in folder.glob("*.safetensors") for tensor in load_file(file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def draft_of(kind, model):
    if kind in _BLOCKS:
        return dflash_for(model, kind=kind)
    return random_mtp_head(model) if kind == "mtp" else {"lookup": "lookup", "model": model}[kind]


def with_head(model, change):
    head = np.asarray(model.params["head"], np.float32)
    return model.with_params(model.params | {"head": jnp.asarray(change(head), model.dtype)})


def blurred(model):
    """As a draft of `model`, it is sometimes right."""
    return with_head(model, lambda head: head + np.random.default_rng(0).normal(0, head.std() / 2, head.shape))


class NotingPicker:
    """Greedy, and keeps what it chooses from."""

    def __init__(self):
        self.seen = []

    def adjusted(self, logits, ids=None):
        return logits

    with_noise = adjusted

    def best(self, scores, *_):
        self.seen.append(scores.reshape(-1, scores.shape[-1]))
        return scores.argmax(-1).astype(jnp.int32)

    next = best


def script_of(tokens, lengths, answer, wrong, vocab_size):
    """The answer after each prompt, with that share of it changed."""
    is_wrong = np.random.default_rng(0).random(answer.shape) < wrong
    script = np.zeros((len(tokens), tokens.shape[1] + answer.shape[1]), np.int32)
    for row, length in enumerate(lengths):
        script[row, length : length + answer.shape[1]] = (np.asarray(answer[row]) + is_wrong[row]) % vocab_size
    return script


def prompted(run, script, costs=FREE):
    """The rest of a run that `loop.start` began with a draft."""
    draft = Scripted(run.speculation.draft, script)
    speculation = dataclasses.replace(run.speculation, draft=draft, costs=costs or run.speculation.costs)
    return dataclasses.replace(run, speculation=speculation)


def assert_has_read(cache, model, draft, tokens):
    """A row's `DraftCache` is what one pass gives, over all but the last of these."""
    tokens, count = np.int32([tokens]), len(tokens) - 1
    streams = model.activations(tokens[:, :-1])["residual"] if draft.layers else None
    span = Span(tokens, draft.layers and residuals_of(model, streams, draft.layers), *np.int32([[0], [count]]))
    want = jax.jit(lambda: draft.extend(model, Backend("xla"), draft.empty(1, count), span))()
    for ours, theirs in zip(cache.kv.stored, want.kv.stored, strict=True):
        np.testing.assert_allclose(np.asarray(ours)[..., :count, :], theirs, atol=1e-4)
    if cache.state is not None:
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), cache.state, want.state)


def assert_same_run(got, want, tolerance=1e-4):
    """The outputs, and all of the caches that a later step would read."""
    for name in ("tokens", "lengths", "finish_reasons", "top_tokens"):
        np.testing.assert_array_equal(getattr(got.output, name), getattr(want.output, name), name)
    np.testing.assert_array_equal(got.state.history, want.state.history)
    np.testing.assert_array_equal(got.cache.lengths, want.cache.lengths)

    def numbers(run):
        cache = jax.device_get(run.cache)
        used = np.arange(cache.capacity) < cache.lengths[:, None]
        scales = [cache.kv.key_scales, cache.kv.value_scales]
        vectors = [
            part * (1 if s is None else s[..., None].astype(np.float32))
            for part, s in zip(cache.kv.stored, scales, strict=False)
        ]
        in_use = [np.moveaxis(part, (1, 3), (0, 1))[used] for part in vectors]
        return jax.tree.leaves((in_use, cache.recurrent, run.output.logprobs, run.output.top_logprobs))

    for ours, theirs in zip(numbers(got), numbers(want), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * max(1, np.abs(theirs).max()))
