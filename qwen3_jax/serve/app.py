"""The routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.serve.anthropic import messages
from qwen3_jax.serve.anthropic.fields import MessagesBody
from qwen3_jax.serve.errors import LOG, ApiError, as_api_error, invalid_body
from qwen3_jax.serve.http.access import Access
from qwen3_jax.serve.http.admission import Gate
from qwen3_jax.serve.http.sending import json_response
from qwen3_jax.serve.openai import chat, completions, embeddings, envelopes, models
from qwen3_jax.serve.openai.fields import ChatBody, CompletionBody, EmbeddingBody
from qwen3_jax.serve.responses import create
from qwen3_jax.serve.responses.fields import ResponseBody
from qwen3_jax.serve.responses.store import Store
from qwen3_jax.serve.service import metrics
from qwen3_jax.serve.service.service import Service
from qwen3_jax.serve.service.warm_up import warm_up
from qwen3_jax.serve.tasks import rerank, tokens


def new_app(
    service: Service,
    *,
    api_key: str | None = None,
    origins: Sequence[str] = (),
    hosts: Sequence[str] = (),
    warm: bool = True,
    say: Callable[[str], object] = lambda _: None,
) -> FastAPI:
    """`say` hears when it is compiling and when it is ready."""
    health = {"status": "compiling"}

    def become_ready() -> None:
        health["status"] = "ready"
        say("Ready.")

    async def get_ready() -> None:
        try:
            if warm:
                say("Compiling. Requests are taken meanwhile, and wait for their programs.")
                await warm_up(service, become_ready)
                say("All the usual programs are compiled.")
            else:
                become_ready()
        except Exception:
            health["status"] = "ready" if health["status"] == "ready" else "failed"
            LOG.exception("The model failed while it was warmed up")

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        compiling = asyncio.create_task(get_ready())
        yield
        compiling.cancel()

    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="qwen3-jax", lifespan=lifespan, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(Gate, service, Access(api_key, origins, hosts), _refusal)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    for kind in (Qwen3Error, RequestValidationError, HTTPException, RecursionError, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(404, _name_the_routes)
    _add_routes(app, service)

    @app.get("/health")
    async def show_health() -> Response:
        return json_response(health, 200 if health["status"] == "ready" else 503)

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(service.metrics.text(), media_type=metrics.CONTENT_TYPE)

    return app


def _add_routes(app: FastAPI, service: Service) -> None:
    store = Store()

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await chat.answer(service, body, request.state.exchange)

    @app.post("/v1/completions")
    async def text_completions(body: CompletionBody, request: Request) -> Response:
        return await completions.answer(service, body, request.state.exchange)

    @app.post("/v1/responses")
    async def create_response(body: ResponseBody, request: Request) -> Response:
        return await create.answer(service, store, body, request.state.exchange)

    @app.get("/v1/responses/{id}")
    async def retrieve_response(id: str) -> Response:
        return create.retrieve(store, id)

    @app.delete("/v1/responses/{id}")
    async def delete_response(id: str) -> Response:
        return create.delete(store, id)

    @app.post("/v1/messages")
    async def create_message(body: MessagesBody, request: Request) -> Response:
        return await messages.answer(service, body, request.state.exchange)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesBody, request: Request) -> Response:
        return await messages.count_tokens(service, body, request.state.exchange)

    @app.post("/v1/embeddings")
    async def embed(body: EmbeddingBody, request: Request) -> Response:
        return await embeddings.answer(service, body, request.state.exchange)

    @app.post("/v1/rerank")
    async def rerank_documents(body: rerank.RerankBody, request: Request) -> Response:
        return await rerank.answer(service, body, request.state.exchange)

    @app.post("/tokenize")
    async def tokenize(body: tokens.TokenizeBody, request: Request) -> Response:
        return await tokens.tokenize(service, body, request.state.exchange)

    @app.post("/detokenize")
    async def detokenize(body: tokens.DetokenizeBody, request: Request) -> Response:
        return await tokens.detokenize(service, body, request.state.exchange)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [models.card(service, name) for name in service.names]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return json_response(models.card(service, name))


def _refusal(scope: Scope, error: Exception) -> Response:
    """In the shape that the client reads."""
    if isinstance(error, RequestValidationError):
        known = invalid_body([fault | {"loc": fault["loc"][1:]} for fault in error.errors()], error.body)
    elif isinstance(error, HTTPException):
        known = ApiError(error.status_code, f"{error.detail}.")
        known.headers = dict(error.headers or {})
    else:
        known = as_api_error(error)
    is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    return json_response((messages if is_anthropic else envelopes).error_body(known), known.status, known.headers)


async def _refuse(request: Request, error: Exception) -> Response:
    return _refusal(request.scope, error)


async def _name_the_routes(request: Request, _: Exception) -> Response:
    path = request.scope["path"]
    routes = dict.fromkeys(route.path_format for route in request.app.routes if isinstance(route, APIRoute))
    advice = ""
    if f"/v1{path}" in routes:
        advice = " Add /v1 to the client's base URL."
    elif path.removeprefix("/v1") in routes:
        advice = " Leave /v1 out of the client's base URL."
    message = f"There is no route {path!r:.80}.{advice} The routes are {', '.join(routes)}."
    return _refusal(request.scope, ApiError(404, message, code="route_not_found"))
