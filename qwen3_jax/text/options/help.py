"""A set of options is listed once, in a class. Help texts and flags are made from that list."""

import ast
import difflib
import functools
import importlib.resources
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from qwen3_jax.errors import Qwen3Error

Function = TypeVar("Function", bound=Callable[..., Any])


class DeclaredOption(NamedTuple):
    group: str
    """The name of its class."""
    kind: str
    """The name of the first of its types."""
    default: Any
    description: str


@functools.cache
def declared_in(module: str) -> dict[str, DeclaredOption]:
    """The options of a module in this folder, from its source.

    Python keeps their docstrings only there, and importing their types would make `--help` wait for JAX.
    """
    source = importlib.resources.files(__package__).joinpath(f"{module.rpartition('.')[2]}.py").read_bytes()
    return {
        ast.unparse(option.target): DeclaredOption(
            group=group.name,
            kind=ast.unparse(option.annotation).split()[0].partition("[")[0],
            default=option.value and ast.literal_eval(option.value),
            description=" ".join(ast.literal_eval(text.value).split()),
        )
        for group in ast.parse(source).body
        if isinstance(group, ast.ClassDef)
        for option, text in itertools.pairwise(group.body)
        if isinstance(option, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def describes(options: type) -> Callable[[Function], Function]:
    """Adds the options to a function's docstring, where `help` and a notebook show them."""

    def decorate(function: Function) -> Function:
        lines = (f"{name}: {option.description}" for name, option in declared_in(options.__module__).items())
        listed = (textwrap.fill(line, 116, initial_indent=" " * 4, subsequent_indent=" " * 8) for line in lines)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *listed])
        return function

    return decorate


def refuse_unknown(names: Iterable[str], options: type) -> None:
    known = list(options.__annotations__)
    for name in names:
        if name not in known:
            closest = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {closest[0]}?" if closest else f"The options are {', '.join(known)}."
            raise Qwen3Error(f"There is no option {name!r}. {advice}")
