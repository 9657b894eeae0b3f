"""`qwen3-jax serve`"""

import os
from typing import Annotated

import typer

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import ModelFlags, with_flag_groups
from qwen3_jax.errors import Qwen3Error


@with_flag_groups
def serve(
    source: ModelFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="QWEN3_JAX_API_KEY", help="Needed for all but /health, /metrics and /openapi.json."),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve on an address beyond loopback without a key.")
    ] = False,
    name: Annotated[str | None, typer.Option(help="What clients call the model; --model by default.")] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(help="On loopback with no key, also serve this Host, as a proxy sends it. May be repeated."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Let in pages of this origin, or of any with *. May be repeated.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="For a chat that sets no limit. The checkpoint's, or none."),
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="The most sequences that may run or wait at once.")] = 1024,
    warm_up: Annotated[bool, typer.Option(help="Compile the common programs before /health is ready.")] = True,
) -> None:
    """Answer OpenAI's and Anthropic's APIs over HTTP."""
    try:
        from qwen3_jax.engine.threads import short_turns
        from qwen3_jax.serve.app import new_app
        from qwen3_jax.serve.http import access, connections, running
        from qwen3_jax.serve.service.service import Service
    except ModuleNotFoundError as error:
        raise Qwen3Error(f"The server needs {error.name}. Install qwen3-jax with its extra, as '.[serve]'.") from None
    if api_key is None:
        api_key = os.environ.get("QWEN3_JAX_API_KEY")  # Typer takes an empty variable for one that is not set.
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise Qwen3Error("The API key is empty, or starts or ends with white space, so no client could send it.")
    if api_key is not None and no_api_key:
        raise Qwen3Error("--no-api-key is given, but so is a key, by --api-key or QWEN3_JAX_API_KEY. Drop one.")

    with running.bound_socket(host, port) as bound:
        hosts = [access.allowed_host(each) for each in allow_host or ()]
        if access.is_loopback(bound.getsockname()[0]):
            hosts.append(host.lower())  # Which may be the machine's own name.
        elif api_key is not None or no_api_key:
            hosts.append(access.ANY)
        else:
            raise Qwen3Error(
                f"Anyone who can reach {host} could use this server. Set --api-key, or allow that with --no-api-key."
            )
        if max_new_tokens:
            keys = {**(source.options.generation_config or {}), "max_new_tokens": max_new_tokens}
            source = source.with_keywords(generation_config=keys)
        service = Service(source.open().load(), name or source.model, max_queue)
        app = new_app(
            service, api_key=api_key, origins=allow_origin or (), hosts=hosts, warm=warm_up, say=terminal.show_message
        )
        connections.allow_enough_files()
        bound.listen()
        terminal.show_message(f"Serving {service.name} at {running.url_of(bound)}/v1")
        with short_turns():  # The event loop, too, takes Python's lock back for each connection that has news.
            running.new_server(app).run([bound])
