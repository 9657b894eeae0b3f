"""The model: embed, a scan over the layers, unembed."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float32

from pallas_kernels.common.dispatch import Implementation
from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.common.multiply import product
from qwen3_jax import inputs, sharding
from qwen3_jax.cache import Cache, empty_cache, int8_keys
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.interrupts import interruptible
from qwen3_jax.model.blocks.block import Residual
from qwen3_jax.model.context import Compute, Context, LayerIndex
from qwen3_jax.model.hooks import Activations, Edit, Hooks, as_pytree, checked_sites, no_streams, with_stream
from qwen3_jax.model.layer import Layer
from qwen3_jax.model.linear import Linear
from qwen3_jax.model.logprobs import over_logits, token_logprob
from qwen3_jax.model.norm import Norm
from qwen3_jax.model.parameters.frozen import refuse_gradients
from qwen3_jax.model.parameters.lora import Lora, check_lora, low_rank_updates, replace_tensors
from qwen3_jax.model.parameters.paths import Params, by_path, check_params, is_quantized, narrow_matrices, nested
from qwen3_jax.model.sequences import Sequences, checked_sequences
from qwen3_jax.model.sharded import run_head
from qwen3_jax.model.stack import scan_layers

_FEW_TOKENS = 32


class Decoder(nnx.Module):
    """A decoder-only transformer, and a pytree of its parameters: pass it to `jax.jit` or `jax.grad` as an argument."""

    quantized = False
    """Whether any matrix is quantized. It is stored, since each `decode_step` asks, and the search is slow."""

    def __call__(
        self,
        tokens: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        remat: bool = False,
    ) -> Float32[Array, "batch time vocab"]:
        """Logits for every position. The keywords are those of `hidden`."""
        tokens, lengths = inputs.prompt(tokens, lengths, self.config.vocab_size)
        x = self.embed(tokens)
        x = self.hidden(x, lengths=lengths, positions=positions, segment_ids=segment_ids, remat=remat)
        return self.unembed(x)

    @sharding.on_mesh
    def embed(self, tokens: ArrayLike) -> Float32[Array, "*tokens hidden"]:
        """The tokens' embeddings. A traced id outside the vocabulary cannot raise, so it gives NaN."""
        self._refuse_training_narrow_matrices()
        ids = inputs.token_ids("tokens", tokens, self.config.vocab_size)
        x, update = Matrix.of(self.embedding.get_value()).lookup(ids), self.updates.get("embedding")
        return x if update is None else x + product("...r,rh->...h", update.b[ids], update.a, x.dtype)

    @sharding.on_mesh
    def run_layers(
        self,
        x: Residual,
        context: Context,
        cache: Cache | None,
        *,
        record: tuple[str, ...] = (),
        streams_after: tuple[int, ...] = (),
        remat: bool = False,
    ) -> tuple[Residual, Any, Activations]:
        """What training, prefill and decoding share. The cache is in the carry, so that it changes in place."""

        def step(carry: tuple, layer: Layer, index: LayerIndex) -> tuple[tuple, Activations]:
            (x, cache, streams), hooks = carry, Hooks(index.number, context.token_positions, self.edits, record)
            x, cache = layer(x, cache, context, index, hooks)
            return (x, cache, with_stream(streams, streams_after, index.number, x)), hooks.recorded

        if self.row_adapters is not None:
            row_adapters = jnp.broadcast_to(self.row_adapters, (len(x), self.row_adapters.shape[1]))
            context = dataclasses.replace(
                context, compute=dataclasses.replace(context.compute, row_adapters=row_adapters)
            )
        self._refuse_training_narrow_matrices()
        run = jax.checkpoint(step, prevent_cse=False) if remat else step
        first, in_place = (x, cache, no_streams(streams_after, x)), self._in_place(context, cache)
        (x, cache, streams), recorded = scan_layers(
            self.config, self.layers_for(cache), run, first, context, in_place=in_place
        )
        return x, cache, recorded | streams

    @sharding.on_mesh
    def unembed(
        self, x: Float32[Array, "*tokens hidden"], *, implementation: Implementation = "xla"
    ) -> Float32[Array, "*tokens vocab"]:
        """The final norm and the head."""
        if (shape := np.shape(x))[-1:] != (self.config.hidden_size,):
            raise Qwen3Error(f"x must be [..., {self.config.hidden_size}], as hidden gives it, got shape {shape}")
        self._refuse_training_narrow_matrices()
        return run_head(self.lm_head, self.final_norm, jnp.asarray(x, jnp.float32), self.compute(implementation))

    def __init__(self, config: ModelConfig, params: Params, mesh: Mesh | None = None):
        """`params` are nested dicts as in `model.params`. They are used as they are, not copied."""
        check_params(config, params)
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, params)
        self.config = config
        self.quantized = is_quantized(params)
        self.mesh = sharding.mesh_of(Matrix.of(params["embedding"]).values) if mesh is None else mesh
        sharding.check_mesh(self.mesh, config)
        self.embedding = nnx.Param(params["embedding"])
        self.layers = Layer(config, params["layers"])
        self.final_norm = Norm(config.norm, config.norm_eps, **params["final_norm"])
        self.head = nnx.Param(params["head"]) if "head" in params else None
        self.head_bias = nnx.Param(params["head_bias"]) if config.head_bias else None
        self.edits: dict[str, tuple[Edit, ...]] = nnx.data({})
        self.updates: dict[str, LowRank] = nnx.data({})
        """What an adapter adds to weights, by their paths."""
        self.row_adapters: Bool[Array, "#batch adapters"] | None = nnx.data(None)
        """As in `Compute`."""

    @property
    def params(self) -> Params:
        """The parameters as nested plain dicts; `Decoder(model.config, params)` is the way back.

        Edits and an adapter's factors are not among them.
        """
        return nnx.to_pure_dict(nnx.state(self, nnx.Param))

    @property
    def dtype(self) -> np.dtype:
        """That of the activations."""
        return self.final_norm.gain.dtype

    def hidden(
        self,
        x: Residual,
        *,
        lengths: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        remat: bool = False,
    ) -> Residual:
        """The residual stream after the last layer, from the one before the first.

        Tokens from a row's `lengths` on are padding. A token attends only to those with its own `segment_ids`, and
        `positions` count from each segment's start unless given. With `remat`, a gradient computes each layer's
        activations again instead of keeping them. A NaN at a real token spoils its whole row, whatever the segments.
        """
        sequences = checked_sequences(x, self.config, lengths, positions, segment_ids)
        return _run_whole(self, x, sequences, record=(), remat=remat)[0]

    def logprobs(
        self,
        tokens: ArrayLike,
        lengths: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        remat: bool = False,
        temperature: ArrayLike = 1.0,
    ) -> Float32[Array, "batch time-1"]:
        """Entry `t` is the log-probability of token `t + 1`; 0 for padding and for the first token of a segment.

        Neither this nor its gradient holds the logits of all tokens. The logits are divided by `temperature`, as a
        sampler's are. The other arguments are those of `hidden`.
        """
        tokens, lengths = inputs.prompt(tokens, lengths, self.config.vocab_size)
        if tokens.shape[1] < 2:
            raise Qwen3Error("tokens must be at least 2 wide, as the first token is only context and gets no score")
        inputs.check_positive("temperature", temperature)
        x = self.embed(tokens)
        sequences = checked_sequences(x, self.config, lengths, None, segment_ids)
        return _logprobs(self, x, tokens, sequences, temperature, remat=remat)

    def activations(
        self,
        tokens: ArrayLike,
        names: str | Iterable[str] = "residual",
        *,
        lengths: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> Activations:
        """The named activations of a forward pass, after any edits, each stacked by layer.

        "attention" and "mlp" are what those blocks add to the residual stream, and "residual" is the stream after the
        layer: `[layers, batch, time, hidden]`. "attention_weights" is `[layers, batch, heads, time, time]`; in a
        hybrid model, only the full-attention layers have it.
        """
        tokens, lengths = inputs.prompt(tokens, lengths, self.config.vocab_size)
        x = self.embed(tokens)
        sequences = checked_sequences(x, self.config, lengths, positions, segment_ids)
        return _run_whole(self, x, sequences, record=checked_sites(names), remat=False)[1]

    def edit(self, **edits: Edit) -> "Decoder":
        """A model with the same weights, in which each named activation is replaced by `edit(value, layer, positions)`.

        The names are those of `activations`. Edits that this model already has come first.
        """
        edited = self.with_params(self.params)
        parameters = ("value", "layer", "positions")
        added = {site: (as_pytree(site, edits[site], parameters),) for site in checked_sites(edits)}
        edited.edits = nnx.data({site: self.edits.get(site, ()) + added.get(site, ()) for site in self.edits | added})
        return edited

    @interruptible()
    def with_lora(self, lora: Lora) -> "Decoder":
        """A model that shares these weights and applies the adapter beside them. It is differentiable in `lora`."""
        check_lora(lora, self.config)
        if self.updates:
            raise Qwen3Error("this model already has an adapter. Call with_lora on its base, or merge the first one")
        params = by_path(self.params)
        config = replace_tensors(params, lora, self.config, self.mesh)
        return self.with_params(nested(params), config).with_updates(
            low_rank_updates(lora.factors, lora.rslora, self.config)
        )

    def with_updates(self, updates: dict[str, LowRank], row_adapters: Any = None) -> "Decoder":
        adapted = self.with_params(self.params)
        adapted.updates, adapted.row_adapters = nnx.data(updates), nnx.data(row_adapters)
        return adapted

    def with_params(self, params: Params, config: ModelConfig | None = None) -> "Decoder":
        """A model of these parameters that keeps the mesh, the edits and any adapter."""
        other = Decoder(config or self.config, params, self.mesh)
        other.edits, other.updates = nnx.data(self.edits), nnx.data(self.updates)
        other.row_adapters = nnx.data(self.row_adapters)
        return other

    def init_cache(
        self,
        batch: int = 1,
        capacity: int | None = None,
        kv_dtype: DTypeLike | None = None,
        *,
        window: int | None = None,
        keep_first: int = 0,
    ) -> Cache:
        """An empty cache for `capacity` tokens a row, in the model's type unless `kv_dtype` (such as "int8") is given.

        With `window` and no `capacity` it never fills: it keeps the last `window` tokens and the first `keep_first`.
        """
        k_norm, bias = self.layers.attention.k_norm, self.layers.attention.qkv.bias
        gains = self.final_norm.gain.get_value(), None if k_norm is None else k_norm.gain.get_value()
        cache = empty_cache(
            self.config,
            self.mesh,
            *gains,
            kv_dtype=kv_dtype,
            batch=batch,
            capacity=capacity,
            window=window,
            keep_first=keep_first,
        )
        if cache.kv.quantized and bias is not None:
            int8_keys.warn_of_large_key_bias(self.config, bias.get_value())
        return cache

    def _refuse_tabulate(self, _: int) -> None:
        raise Qwen3Error(
            "nnx.tabulate cannot trace this model, whose layers are one stack under a scan. print(model) and "
            "nnx.display(model) show its modules with their shapes and sizes"
        )

    # `nnx.tabulate` sets this first. It then puts `jit` around each method of the classes, and a fault leaves that so.
    _nnx_tabulate_id = property(fset=_refuse_tabulate)

    def _refuse_training_narrow_matrices(self) -> None:
        if narrow := narrow_matrices(self.params):
            refuse_gradients(narrow)

    def _in_place(self, context: Context, cache: Cache | None) -> bool:
        """Whether layers read their weights in the stack. Many tokens, and above all gradients, do better on slices."""
        is_few = context.token_positions.size <= _FEW_TOKENS or self.config.experts is not None
        widens = self.quantized or bool(narrow_matrices(self.params))
        return widens or context.compute.implementation != "xla" or (cache is not None and is_few)

    def compute(self, implementation: Implementation = "xla") -> Compute:
        return Compute(self.dtype, implementation, sharded=self.mesh is not None)

    def layers_for(self, cache: Cache | None) -> Layer:
        """The layers as a pass runs them: with any adapter's factors, and with keys balanced as an int8 cache asks."""
        updates = {path.removesuffix("weight") + "update": update for path, update in self.updates.items()}
        layers = Layer(self.config, nested(by_path(self.params) | updates)["layers"])
        if cache is not None and cache.key_balance is not None:
            layers.attention.balance_keys(cache.key_balance)
        return layers

    @property
    def lm_head(self) -> Linear:
        if not self.config.has_head:
            raise Qwen3Error(
                "this checkpoint has no lm_head.weight, as embedding models often have none, so it can embed texts but "
                "not predict tokens. If its head is its embedding, set tie_word_embeddings to true in config.json"
            )
        weight = self.embedding if self.head is None else self.head
        bias = None if self.head_bias is None else self.head_bias.get_value()
        return Linear(weight.get_value(), bias, self.updates.get("head"))


def check_model(model: Decoder) -> None:
    if not isinstance(model, Decoder):
        raise Qwen3Error(f"model must be a Decoder, such as llm.model, got {type(model).__name__}")


def vocab_size(model: Decoder) -> int:
    """Of a user's argument, which is refused if it is no model."""
    check_model(model)
    return model.config.vocab_size


@interruptible()
@jax.jit(static_argnames=("record", "remat"))
def _run_whole(
    model: Decoder, x: Residual, sequences: Sequences, *, record: tuple[str, ...], remat: bool
) -> tuple[Residual, Activations]:
    x = jnp.where(sequences.real[..., None], x.astype(jnp.float32), 0)
    positions, real, segment_ids = sequences
    context = Context.at(
        model.config, positions, real.sum(1, dtype=jnp.int32), model.compute(), segment_ids=segment_ids
    )
    x, _, recorded = model.run_layers(x, context, None, record=record, remat=remat)
    return x, recorded


@interruptible()
@jax.jit(static_argnames="remat")
@sharding.on_mesh
def _logprobs(
    model: Decoder, x: Residual, tokens: Array, sequences: Sequences, temperature: ArrayLike, *, remat: bool
) -> Float32[Array, "batch time-1"]:
    x, _ = _run_whole(model, x, sequences, record=(), remat=remat)
    # The last token stays in, with a target that is dropped, so that round sizes stay round.
    found = over_logits(lambda x: model.unembed(x) / temperature, token_logprob, x, jnp.roll(tokens, -1, axis=1))
    return jnp.where(sequences.predicted, found[:, :-1], 0)


def has_edits(tree: Any) -> bool:
    """Whether any model in it has, such as a smaller one that drafts."""
    models = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Decoder))
    return any(isinstance(model, Decoder) and model.edits for model in models)
