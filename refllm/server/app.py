"""The routes, and the Starlette application that serves them."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from refllm.server import embeddings, llama_api, messages_api, openai_api, responses_api, schema, status
from refllm.server.exchange import Endpoint, ServerState
from refllm.server.failures import HttpError
from refllm.server.guard import Guard
from refllm.server.messages_request import MessagesRequest
from refllm.server.page_markdown import markdown
from refllm.server.rerank import rerank
from refllm.server.responses_request import ResponsesRequest

GetHandler = Callable[[Request], Awaitable[Response]]

_POSTS = {
    "/v1/chat/completions /chat/completions": Endpoint(schema.ChatRequest, openai_api.chat_completions),
    "/v1/chat/completions/input_tokens /chat/completions/input_tokens": Endpoint(
        schema.ChatRequest, responses_api.input_tokens
    ),
    "/v1/responses /responses": Endpoint(ResponsesRequest, responses_api.responses),
    "/v1/responses/input_tokens /responses/input_tokens": Endpoint(
        ResponsesRequest, responses_api.input_tokens
    ),
    "/v1/messages": Endpoint(MessagesRequest, messages_api.messages),
    "/v1/messages/count_tokens": Endpoint(MessagesRequest, messages_api.count_tokens),
    "/v1/completions": Endpoint(schema.CompletionRequest, openai_api.completions),
    "/v1/embeddings": Endpoint(schema.EmbeddingRequest, embeddings.openai_embeddings),
    "/embedding /embeddings": Endpoint(schema.EmbeddingRequest, embeddings.native_embeddings),
    "/v1/rerank /v1/reranking /rerank /reranking": Endpoint(schema.RerankRequest, rerank),
    "/completion /completions": Endpoint(schema.NativeCompletionRequest, llama_api.completion),
    "/infill": Endpoint(schema.InfillRequest, llama_api.infill),
    "/tokenize": Endpoint(schema.TokenizeRequest, llama_api.tokenize),
    "/detokenize": Endpoint(schema.DetokenizeRequest, llama_api.detokenize),
    "/apply-template": Endpoint(schema.ChatRequest, llama_api.apply_template),
}
_GETS: dict[str, GetHandler] = {
    "/v1/models /models": status.models,
    "/v1/models/{name:path}": status.model,
    "/props": status.props,
    "/slots": status.slots,
    "/metrics": status.metrics,
}
_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    # Even if markup did get into the page, it could run nothing and fetch nothing.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def create_app(state: ServerState) -> Starlette:
    settings = state.settings
    public: dict[str, GetHandler] = {"/health": status.health, "/v1/health": status.health}
    public |= _chat_page() if settings.page else {}
    routes = [Route(path, page) for paths, page in (public | _GETS).items() for path in paths.split()]
    routes += [
        Route(path, post, methods=["POST"]) for paths, post in _POSTS.items() for path in paths.split()
    ]
    if settings.page:
        routes.append(Route("/page/markdown", markdown, methods=["POST"]))
    middleware = [Middleware(Guard, settings, public)]
    if settings.cors_origins:
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        middleware.insert(
            0, Middleware(CORSMiddleware, settings.cors_origins, expose_headers=["Retry-After"], **allowed)
        )
    handlers = dict.fromkeys((HttpError, HTTPException), _error_response)
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
    app.state.server = state
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HttpError):
        return error.response(request.scope["path"])
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = HttpError(error.status_code, message).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response


def _chat_page() -> dict[str, GetHandler]:
    def serving(content: bytes, media_type: str) -> GetHandler:
        async def page(request: Request) -> Response:
            return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

        return page

    return {
        "/" + file.name.removesuffix("index.html"): serving(file.read_bytes(), media_type)
        for file in files("refllm.server").joinpath("page").iterdir()
        if (media_type := _PAGE_TYPES.get(file.name.rpartition(".")[2]))
    }
