"""`qwen3-jax serve`"""

import dataclasses
import os
import warnings
from typing import Annotated

import typer

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import ModelFlags, with_flag_groups
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.text.defaults import MOST_NEW_TOKENS


@with_flag_groups
def serve(
    source: ModelFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="QWEN3_JAX_API_KEY", help="Every /v1 route then needs this key.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model; --model by default.")] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Let in pages of this origin, or of any with *. May be repeated.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=MOST_NEW_TOKENS, help="For a chat that sets no limit. The checkpoint's, or 1024."),
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="The most texts that may run or wait at once.")] = 1024,
    warm_up: Annotated[bool, typer.Option(help="Compile the common programs before /health is ready.")] = True,
) -> None:
    """Answer OpenAI's API over HTTP."""
    try:
        from qwen3_jax.serve import running
        from qwen3_jax.serve.app import new_app
        from qwen3_jax.serve.service import Service
    except ModuleNotFoundError as error:
        raise Qwen3Error(f"The server needs {error.name}. Install qwen3-jax with its extra, as '.[serve]'.") from None
    if api_key is None:
        api_key = os.environ.get("QWEN3_JAX_API_KEY")  # Typer takes an empty variable for one that is not set.
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise Qwen3Error("The API key is empty, or starts or ends with white space, so no client could send it.")

    with running.bound_socket(host, port) as bound:
        if api_key is None and not running.is_loopback(bound.getsockname()[0]):
            warnings.warn(f"anyone who can reach {host} can use this server; set --api-key", stacklevel=1)
        unloaded = source.open()
        if max_new_tokens:
            defaults = dataclasses.replace(unloaded.reader.defaults, max_new_tokens=max_new_tokens)
            unloaded.reader = dataclasses.replace(unloaded.reader, defaults=defaults)
        service = Service(unloaded.load(), name or source.model, max_queue)
        server = running.new_server(new_app(service, api_key=api_key, origins=allow_origin or (), warm=warm_up))
        bound.listen()
        terminal.show_message(f"Serving {service.name} at {running.url_of(bound)}/v1")
        server.run([bound])
