"""The parameters of a multi-token prediction (MTP) head: the layer that a hybrid's checkpoint brings as its draft."""

import dataclasses

from qwen3_jax.config import ModelConfig
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.paths import layer_shapes

_OWN_TENSORS = {
    "embedding_norm/gain": "pre_fc_norm_embedding.weight",
    "hidden_norm/gain": "pre_fc_norm_hidden.weight",
    "join/weight": "fc.weight",
}


def mtp_config(model: ModelConfig) -> ModelConfig:
    """One of the model's layers with full attention. The embedding and the output head are the model's own."""
    return dataclasses.replace(model, num_layers=1, delta_net=None, sliding_window=None, sliding_layers=())


def mtp_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """By path, for an `mtp_config`."""
    hidden = config.hidden_size
    own = {"embedding_norm/gain": (hidden,), "hidden_norm/gain": (hidden,), "join/weight": (hidden, 2 * hidden)}
    return layer_shapes(config) | own


def mtp_pieces(config: ModelConfig) -> dict[str, list[names.Piece]]:
    def renamed(piece: names.Piece) -> names.Piece:
        return dataclasses.replace(piece, tensor=names.MTP + piece.tensor.removeprefix("model."))

    pieces = names.draft_pieces(config, mtp_shapes(config), _OWN_TENSORS)
    return {path: [*map(renamed, pieces[path])] for path in pieces}
