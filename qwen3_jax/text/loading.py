"""`load`: the small files first, so that a mistake is found before any weight is read."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import jax

from qwen3_jax.backends import choose_backend
from qwen3_jax.checkpoint.draft import DraftCheckpoint, MtpCheckpoint, load_draft_weights, open_draft
from qwen3_jax.checkpoint.folder import Checkpoint, open_checkpoint
from qwen3_jax.checkpoint.load import adapted_model, load_weights
from qwen3_jax.config import ModelConfig
from qwen3_jax.dtypes import keeps_16_bits, resolve_dtype
from qwen3_jax.engine import Engine
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model import Decoder, Lora
from qwen3_jax.model.parameters.paths import abstract_by_path, narrowed, nested
from qwen3_jax.quantization.scheme import optional_scheme, quantized_as
from qwen3_jax.sharding import check_mesh
from qwen3_jax.text.llm import LLM
from qwen3_jax.text.model_files import defaults_of, parser_of, with_named_adapters
from qwen3_jax.text.options.defaults import GenerationDefaults
from qwen3_jax.text.options.help import describes, refuse_unknown
from qwen3_jax.text.options.loading import LoadOptions
from qwen3_jax.text.request import RequestParser
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer, first_difference

Name = str | os.PathLike[str]
Keywords = ParamSpec("Keywords")


def _with_keywords_of(
    options: Callable[Keywords, object],
) -> Callable[[Any], Callable[Concatenate[Name, Keywords], LLM]]:
    """Shows type checkers and notebooks the keywords that `**options` stands for."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        parameters = [signature.parameters["source"], *inspect.signature(options).parameters.values()]
        function.__signature__ = signature.replace(parameters=parameters)
        return function

    return decorate


@_with_keywords_of(LoadOptions)
@describes(LoadOptions)
def load(source: Name, **options: Any) -> LLM:
    """Loads a model and its tokenizer from a hub id, a Hugging Face folder, a GGUF file or a converted folder."""
    refuse_unknown(options, LoadOptions)
    return Unloaded(source, LoadOptions(**options)).load()


class Unloaded:
    """All of an `LLM` but its weights. The command line checks its prompt against this."""

    def __init__(self, source: Name, options: LoadOptions):
        self._options, self._scheme = options, optional_scheme(options.quantize)
        # Opened once, so that the tokenizer and the weights come from one commit even if the branch moves meanwhile.
        self._checkpoint = open_checkpoint(source, options.revision, options.rope_scaling, options.adapter)
        self._name = os.fspath(source)
        self.runtime = weightless_runtime(self._checkpoint.config, options, self._checkpoint)
        self._draft_files: DraftCheckpoint | None = None
        draft: Any = options.draft
        if isinstance(draft, str | os.PathLike) and draft not in ("lookup", ""):
            is_own = draft == "mtp"
            self._draft_files = MtpCheckpoint(self._checkpoint) if is_own else open_draft(draft, self.runtime.model)
            draft = "lookup"  # It stands in until the files are read.
        self.runtime = self.runtime.with_draft(draft, options.draft_tokens)
        if self.runtime.draft is None:
            self._draft_files = None

    @property
    def adapter_name(self) -> str | None:
        """The hub id or folder of the adapter, whether it was named or came with the model."""
        return self._checkpoint.adapter.location.name if self._checkpoint.adapter else None

    @property
    def note_on_size(self) -> str | None:
        """Why the weights may take other memory than their files do."""
        if self._checkpoint.gguf and (widened := self._checkpoint.gguf.widened):
            return f"the file's {', '.join(widened)} matrices are dequantized"
        return "an estimate until they are downloaded" if self._checkpoint.is_estimated else None

    @property
    def parser(self) -> RequestParser:
        return self._parser_and_adapters[0]

    def defaults(self) -> GenerationDefaults:
        return defaults_of(self._checkpoint.companions, self.runtime.model.config, self._options)

    def load(self) -> LLM:
        parser, loras = self._parser_and_adapters  # A fault in their files is found before the weights are read.
        runtime = self.load_runtime().with_adapters(loras)
        return LLM(self._name, self._checkpoint.folder, parser, runtime, self._checkpoint.companions)

    @functools.cached_property
    def _parser_and_adapters(self) -> tuple[RequestParser, dict[str, Lora]]:
        """Made at first use, as describing or timing a model needs no tokenizer."""
        settings = self._checkpoint.companions, self.runtime.model.config, self._options
        parser = parser_of(*settings)
        if isinstance(self._draft_files, Checkpoint):
            _check_tokenizer(self._draft_files, parser.tokenizer)
        return with_named_adapters({} if self._options.adapters is None else self._options.adapters, parser, *settings)

    def load_runtime(self) -> Runtime:
        shape, progress = self.runtime.model, self._options.progress
        if self._draft_files:
            self._draft_files.open_weights(progress)  # A fault in them is found before the model's are read.
        narrow = keeps_16_bits(self._options.dtype)
        model = load_weights(self._checkpoint, shape.dtype, self._scheme, shape.mesh, progress, narrow)
        runtime = self.runtime.with_model(model)
        if self._draft_files:
            return runtime.with_draft(load_draft_weights(self._draft_files, model, progress), runtime.draft_tokens)
        return runtime


def _check_tokenizer(draft: Checkpoint, tokenizer: Tokenizer) -> None:
    """A smaller model needs none."""
    folder = draft.folder
    has_one = any((folder / name).exists() for name in ("tokenizer.json", "vocab.json"))
    if has_one and (token := first_difference(tokenizer, Tokenizer(folder))) is not None:
        raise Qwen3Error(
            f"The draft in {folder} has another vocabulary: its id {token} is not the model's "
            f"{tokenizer.decode([token])!r}. Use a smaller model of the same family."
        )


def weightless_runtime(config: ModelConfig, options: LoadOptions, checkpoint: Checkpoint | None = None) -> Runtime:
    """Checks the options against a model that has only shapes, which are quantized if the checkpoint is."""
    check_mesh(options.mesh, config)
    dtype, narrow = resolve_dtype(options.dtype), keeps_16_bits(options.dtype)
    if checkpoint:
        params = checkpoint.expected_params(dtype, narrow)
    else:
        params = narrowed(abstract_by_path(config, dtype), lambda _: "bfloat16" if narrow else dtype)
    params = quantized_as(optional_scheme(options.quantize), params)
    if checkpoint and checkpoint.adapter:  # It may resize or untie the head, and unmerged it rules out some back ends.
        lora = checkpoint.adapter.read(config, options.progress)
        model = jax.eval_shape(functools.partial(adapted_model, config, options.mesh), params, lora)
    else:
        model = Decoder(config, nested(params), mesh=options.mesh)
    choose_backend(options.backend, model, 1)
    engine = Engine(options.cache_memory, options.prefix_cache)
    # The options would keep a draft's weights alive after `with_draft` has replaced it.
    runtime = Runtime(model=model, options=dataclasses.replace(options, draft=None), engine=engine)
    cache_options = runtime.cache_options(1, 1) | {"keep_first": runtime.keep_first}
    jax.eval_shape(lambda model: model.init_cache(**cache_options), model)
    return runtime
