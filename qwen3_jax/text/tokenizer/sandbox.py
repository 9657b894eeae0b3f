"""The Jinja environment that chat templates run in. They come with checkpoints, and are not trusted."""

import datetime
import json
from collections.abc import Iterable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils


def template_sandbox() -> jinja2.Environment:
    """The settings and helpers that templates are written for."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _tojson
    sandbox.globals.update(
        dict=_DictMaker(),
        namespace=_PublicNamespace,
        raise_exception=_raise_exception,
        strftime_now=lambda layout: datetime.datetime.now().strftime(layout),
    )
    return sandbox


class _DictMaker:
    """Jinja gives templates the class `dict`, whose unbound methods change what the sandbox holds immutable."""

    def __call__(self, /, *pairs: Any, **entries: Any) -> dict[Any, Any]:
        return dict(*pairs, **entries)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _PublicNamespace(jinja2.utils.Namespace):
    """Python and Jinja call hooks such as `__html__` outside the sandbox, so a template must not supply one."""

    def __init__(self, /, *pairs: Any, **entries: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **entries).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace's attribute {name!r} is unsafe, as it starts with _")
        super().__setitem__(name, value)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    layout = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
