"""The public interface as lines of text, and what a later one must keep of an earlier one.

A line has one of these forms. A command is written as a function whose keywords are its flags.

    qwen3_jax.prefill(model, tokens, cache, lengths=None, *, backend='auto')
    qwen3_jax.Cache has batch, capacity
    qwen3_jax.Reply is Completion
    qwen3-jax convert(source, dest, /, *, --to <value>='orbax', --overwrite=False)
"""

import dataclasses
import enum
import importlib
import inspect
import re
import tempfile
import typing
from collections.abc import Callable, Iterator
from pathlib import Path

import typer

import pallas_kernels
import qwen3_jax as qj
from qwen3_jax.cli import app
from tests.text import toy

# The docs give these by their modules.
BEYOND_ALL = {
    "pallas_kernels.expert_matmul": ["run_experts"],
    "pallas_kernels.delta_step": ["delta_step", "DeltaWeights"],
}
# Only the library makes these, from parts that are not public.
NO_CONSTRUCTOR = {"LLM", "Chat", "Stream"}
PROTOCOLS = {"__call__", "__iter__", "__next__", "__enter__", "__exit__", "__aiter__", "__anext__"}


def describe(is_promised: Callable[[str, str], bool] = lambda owner, member: True) -> list[str]:
    """The imported package's interface. `is_promised` picks among the members that are not fields."""
    modules = {package.__name__: package.__all__ for package in (qj, pallas_kernels)} | BEYOND_ALL
    instances, lines = _instances(), []
    for module, names in modules.items():
        for name in names:
            value, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            if inspect.isclass(value):
                lines += _describe_class(path, value, instances.get(value), is_promised)
            else:
                lines.append(path + _signature(value))
    return lines + [_describe_command(*each) for each in typer.main.get_command(app).commands.items()]


def _instances() -> dict[type, object]:
    """Of the classes that set their attributes in `__init__`."""
    with tempfile.TemporaryDirectory() as folder:
        llm = qj.load(toy.write_checkpoint(Path(folder)), dtype="float32")
    return {type(each): each for each in (llm, llm.model, llm.tokenizer, llm.chat())}


def _describe_class(path: str, cls: type, instance: object, is_promised: Callable[[str, str], bool]) -> Iterator[str]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("qwen3_jax", "pallas_kernels"))]
    if bases := [base.__name__ for base in cls.__mro__[1:] if base in (Exception, int, tuple) or _is_exported(base)]:
        yield f"{path} is {', '.join(bases)}"
    if issubclass(cls, enum.Enum):
        yield f"{path} has {', '.join(f'{name}={member.value!r}' for name, member in cls.__members__.items())}"
        return
    if issubclass(cls, Exception):
        return
    if cls.__name__ not in NO_CONSTRUCTOR:
        yield path + _signature(cls.__new__ if issubclass(cls, tuple) else cls.__init__, owner=cls)

    fields = [field.name for field in _fields(cls)] or list(getattr(cls, "_fields", ()))
    names = {name for holder in (*ours, instance) for name in getattr(holder, "__dict__", ())} - set(fields)
    members = sorted(name for name in names if name in PROTOCOLS or (name[0] != "_" and is_promised(path, name)))
    methods = [name for name in members if callable(getattr(cls, name, None))]
    if attributes := fields + [name for name in members if name not in methods]:
        yield f"{path} has {', '.join(attributes)}"
    for name in methods:
        yield f"{path}.{name}{_signature(getattr(cls, name), owner=cls)}"


def _is_exported(cls: type) -> bool:
    return cls.__name__ in (*qj.__all__, *pallas_kernels.__all__)


def _fields(cls: type | None) -> tuple[dataclasses.Field, ...]:
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()


def _signature(function: Callable, owner: type | None = None) -> str:
    """Without types or `self`, and with the keys of `**options: Unpack[...]` as keywords."""
    factories = {field.name: field.default_factory for field in _fields(owner)}
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            for name in options.__annotations__:
                default = each.empty if name in options.__required_keys__ else _Text("...")
                parameters.append(inspect.Parameter(name, each.KEYWORD_ONLY, default=default))
        elif each.name not in ("self", "_cls"):
            default = factories[each.name]() if repr(each.default) == "<factory>" else each.default
            default = default if default is each.empty else _Text(_show(default))
            parameters.append(inspect.Parameter(each.name, each.kind, default=default))
    return str(inspect.Signature(parameters))


class _Text(str):
    __repr__ = str.__str__


def _show(default: object) -> str:
    """Has no comma before a space, as that parts one argument from the next."""
    return getattr(default, "__name__", repr(default)).replace(", ", ",")


def _describe_command(name: str, command: typing.Any) -> str:
    arguments, flags = [], []
    for each in command.params:
        default = "" if each.required else f"={_show(each.default)}"
        if each.param_type_name == "argument":
            arguments.append(each.name + default)
        else:
            takes = "" if each.is_flag else " <values>" if each.multiple else " <value>"
            flags += [flag + takes + default for flag in (*each.opts, *each.secondary_opts)]
    return f"qwen3-jax {name}({', '.join([*arguments, *['/'] * bool(arguments), '*', *flags])})"


def broken_promises(released: list[str], current: list[str]) -> list[str]:
    """What would stop working for code that was written against `released`."""
    now, found = dict(map(_parse_line, current)), []
    for (name, form), items in map(_parse_line, released):
        if form != "(":
            kept = now.get((name, form), [])
            found += [f"{name} no longer{form}{item}" for item in items if item not in kept]
        elif (name, form) in now:
            found += [f"{name}: {fault}" for fault in _broken_calls(_arguments(items), _arguments(now[name, form]))]
        else:
            found.append(f"{name} can no longer be called")
    return found


def _parse_line(line: str) -> tuple[tuple[str, str], list[str]]:
    name, form, rest = re.split(r"(\(| has | is )", line, maxsplit=1)
    rest = rest.removesuffix(")") if form == "(" else rest
    return (name, form), rest.split(", ") if rest else []


class _Argument(typing.NamedTuple):
    name: str
    position: int | None
    by_name: bool
    default: str | None


def _arguments(items: list[str]) -> list[_Argument]:
    found, positional = [], True
    for item in items:
        positional &= not item.startswith("*")
        if item == "/":
            found = [each._replace(by_name=False) for each in found]
        elif item != "*":
            name, _, default = item.partition("=")
            default = "..." if name.startswith("*") else default or None
            found.append(_Argument(name, len(found) if positional else None, True, default))
    return found


def _broken_calls(released: list[_Argument], current: list[_Argument]) -> Iterator[str]:
    by_name = {each.name: each for each in current if each.by_name}
    by_position = {each.position: each for each in current}
    added = set(current)
    for old in released:
        new = by_name.get(old.name) if old.by_name else by_position.get(old.position)
        added.discard(new)
        if new is None:
            yield f"no longer takes {old.name}"
        elif old.position not in (None, new.position):
            yield f"{old.name} is no longer at position {old.position}"
        elif old.default is not None and new.default is None:
            yield f"{old.name} is now required"
        elif old.default not in (None, "...", new.default):
            yield f"the default of {old.name} was {old.default} and is {new.default}"
    yield from (f"the new {each.name} has no default" for each in current if each in added and each.default is None)
