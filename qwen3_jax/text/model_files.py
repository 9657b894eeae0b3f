"""From the small files of a checkpoint and of its adapters to what parses their requests."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.companions import Companions, find_companions
from qwen3_jax.checkpoint.peft.reading import find_adapter
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model import Lora
from qwen3_jax.text.options.defaults import GenerationDefaults, read_defaults
from qwen3_jax.text.options.loading import LoadOptions
from qwen3_jax.text.request import RequestParser
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer, first_difference, special_tokens

_FOR_REQUESTS = ("tokenizer", "templates", "generation", "embedding")


def defaults_of(
    files: Companions, config: ModelConfig, options: LoadOptions, end: int | None = None
) -> GenerationDefaults:
    """`end` is the tokenizer's end token."""
    files.generation.require(layout.GENERATION_CONFIG)
    path = files.generation.folder / layout.GENERATION_CONFIG
    return read_defaults(files.model.folder, end, config.vocab_size, path, options.generation_config)


def parser_of(files: Companions, config: ModelConfig, options: LoadOptions) -> RequestParser:
    files.fetch()
    tokenizer = Tokenizer(files.tokenizer.folder, files.templates.folder)
    defaults = defaults_of(files, config, options, tokenizer.eos_token_id)
    context = None if options.window else config.max_context
    return RequestParser(tokenizer, defaults, context, config.vocab_size, config.max_context, files.embedding.folder)


def with_named_adapters(
    adapters: Any, parser: RequestParser, files: Companions, config: ModelConfig, options: LoadOptions
) -> tuple[RequestParser, dict[str, Lora]]:
    """An adapter's own template, generation defaults and embedding modules hold for its requests."""
    if not isinstance(adapters, Mapping) or not all(isinstance(name, str) and name for name in adapters):
        raise Qwen3Error(
            f'adapters must be a dict from names to adapters, such as {{"law": folder}}, got {adapters!r:.80}.'
        )
    parsers, loras = dict.fromkeys(adapters, dataclasses.replace(parser, adapters={})), dict(adapters)
    for name, source in adapters.items():
        if isinstance(source, Lora):
            continue
        adapter = find_adapter(source)
        loras[name], found = adapter.read(config, options.progress), find_companions(files.model, adapter.location)
        if own := {kind: adapter.location for kind in _FOR_REQUESTS if getattr(found, kind) is adapter.location}:
            parsers[name] = parser_of(dataclasses.replace(files, **own), config, options)
            _share_vocabulary(name, parsers[name].tokenizer, parser.tokenizer)
    return dataclasses.replace(parser, adapters=parsers), loras


def _share_vocabulary(name: str, own: Tokenizer, base: Tokenizer) -> None:
    """All rows of a batch choose among the same ids."""
    token = first_difference(base, own)
    if token is None and own.vocab_size != base.vocab_size:
        token = min(own.vocab_size, base.vocab_size)
    if token is not None:
        raise Qwen3Error(
            f"The adapter {name!r} has a tokenizer whose id {token} is not the model's, so it cannot be one "
            "of several. Load it by itself, with adapter=."
        )
    if special_tokens(own) == special_tokens(base):
        own._spells_as = base
