"""The flags that several commands share.

Help and usage errors must not wait for JAX, so this folder imports the rest of the package only once a command runs.
"""

import collections
import dataclasses
import functools
import inspect
import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NewType

import typer
from typer.core import TyperCommand

from qwen3_jax.cli import compilation_cache
from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.text.options.help import DeclaredOption, declared_in

if TYPE_CHECKING:
    from qwen3_jax.text.loading import Unloaded
    from qwen3_jax.text.options.keywords import Options as OptionFlags
    from qwen3_jax.text.options.loading import LoadOptions
    from qwen3_jax.text.runtime import Runtime
else:
    OptionFlags = NewType("OptionFlags", dict)

LOAD_OPTIONS, _CALL_OPTIONS = declared_in("loading"), declared_in("keywords")
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
SystemFlag = Annotated[str | None, typer.Option(help="A system message.")]
_FLAG_TYPES = {"bool": bool, "int": int, "float": float, "Sequence": list[str]}


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    """Plain values, which another machine can load the model from too."""

    model: str
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Of `load`."""
    tensor_parallel: int = 1
    keeps_programs: bool = True

    @functools.cached_property
    def options(self) -> "LoadOptions":
        """This is where JAX starts."""
        from qwen3_jax.sharding import tensor_parallel_mesh
        from qwen3_jax.text.options.loading import LoadOptions

        compilation_cache.configure(self.keeps_programs)
        with prefixed("--tensor-parallel"):
            mesh = tensor_parallel_mesh(self.tensor_parallel) if self.tensor_parallel > 1 else None
        return LoadOptions(mesh=mesh, **self.keywords)

    def with_keywords(self, **keywords: Any) -> "ModelFlags":
        return dataclasses.replace(self, keywords=self.keywords | keywords)

    def open(self) -> "Unloaded":
        from qwen3_jax.text.loading import Unloaded

        return Unloaded(self.model, self.options)

    def named_shape(self) -> "Runtime | None":
        """A model without weights, if `--model` names one of our configs and no folder."""
        from qwen3_jax.config import config_names, named_config
        from qwen3_jax.text.loading import weightless_runtime

        options = self.options
        if self.model.lower() not in config_names() or os.path.exists(self.model):
            return None
        if options.adapter is not None or options.adapters:
            raise Qwen3Error(f"--adapter needs a checkpoint, but --model {self.model} is only a shape. Name its base.")
        if options.draft is not None or options.draft_tokens is not None:
            raise Qwen3Error(
                f"--draft needs trained weights, but --model {self.model} is only a shape. Name a checkpoint."
            )
        config, scaling = named_config(self.model), options.rope_scaling
        return weightless_runtime(config if scaling is None else config.with_rope_scaling(scaling), options)


def _model_flags(
    model: Annotated[str, typer.Option("--model", "-m", help="A hub id, a folder or a GGUF file.")] = "Qwen/Qwen3-0.6B",
    tensor_parallel: Annotated[int, typer.Option(min=1, help="Shard the model over this many devices.")] = 1,
    compilation_cache: Annotated[
        bool, typer.Option(help="Keep compiled programs between runs, in ~/.cache/qwen3-jax.")
    ] = True,
    adapters: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FOLDER", help="An adapter that requests choose. May be repeated.")
    ] = None,
    **keywords: Any,
) -> ModelFlags:
    named = dict(each.partition("=")[::2] for each in adapters or ())
    if len(named) < len(adapters or ()) or not all([*named, *named.values()]):
        raise Qwen3Error(f"Each --adapters must be NAME=FOLDER or NAME=HUB_ID, with a name of its own, got {adapters}.")
    return ModelFlags(model, keywords | {"adapters": named}, tensor_parallel, compilation_cache)


def _flag(options: dict[str, DeclaredOption], name: str, *spellings: str) -> inspect.Parameter:
    """It takes the first of the option's types, or JSON for a mapping, or else text."""
    option, settings = options[name], {}
    if option.kind == "Mapping":
        settings = {"parser": functools.partial(_json_flag, name, option), "metavar": "JSON"}
    kind: Any = _FLAG_TYPES.get(option.kind, str)
    annotation = Annotated[kind | None, typer.Option(*spellings, help=option.description, **settings)]  # type: ignore
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)


def _json_flag(name: str, option: DeclaredOption, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise Qwen3Error(f"--{name.replace('_', '-')} must be JSON, got {text!r}. {option.description}") from None


_SAMPLING = [name for name, option in _CALL_OPTIONS.items() if option.group == "SamplingOptions"]
_GROUPS: dict[Any, tuple[Callable[..., Any], list[inspect.Parameter]]] = {
    ModelFlags: (
        _model_flags,
        [
            *list(inspect.signature(_model_flags).parameters.values())[:-1],
            *(_flag(LOAD_OPTIONS, name) for name in LOAD_OPTIONS if name not in ("mesh", "adapters")),
        ],
    ),
    OptionFlags: (
        lambda **options: {name: value for name, value in options.items() if value is not None},
        [
            *(_flag(_CALL_OPTIONS, name) for name in ("max_new_tokens", *_SAMPLING, "stop", "seed", "adapter_name")),
            _flag(_CALL_OPTIONS, "enable_thinking", "--thinking/--no-thinking"),
            *(_flag(_CALL_OPTIONS, name) for name in ("thinking_budget", "reasoning_effort")),
        ],
    ),
}
"""For each type of a command's parameter, what makes it, and from which flags."""


class StrictCommand(TyperCommand):
    """Refuses a repeated flag that takes one value. Typer would keep the last, and drop the others in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in collections.Counter(given).items():
            if count > 1 and not flag.multiple and not getattr(flag, "is_flag", False):
                ctx.fail(f"{flag.opts[0]} takes one value, but is given {count} times. Keep one.")
        return super().parse_args(ctx, args)


def opening_messages(system: str | None, text: str) -> list[dict[str, str]]:
    before = [] if system is None else [{"role": "system", "content": system}]
    return [*before, {"role": "user", "content": text}]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the flags of each parameter in `_GROUPS`, and hands the command what they make."""
    parameters = inspect.signature(command).parameters.values()
    groups = {each.name: _GROUPS[each.annotation] for each in parameters if each.annotation in (*_GROUPS,)}
    flags = [each for each in parameters if each.name not in groups]
    flags += [flag.replace(kind=flag.KEYWORD_ONLY) for _, members in groups.values() for flag in members]

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, (make, members) in groups.items():
            values[name] = make(**{flag.name: values.pop(flag.name) for flag in members})
        command(**values)

    flat.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    flat.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return flat
