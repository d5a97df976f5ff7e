"""One POST: read the body, find the model, answer with JSON or SSE, and cancel if the client disconnects."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from refllm.server.failures import HttpError, http_error
from refllm.server.model_pool import ModelPool
from refllm.server.schema import Json, RequestBody
from refllm.server.service import Ticket
from refllm.server.settings import MAX_LARGE_BODIES, MAX_NESTING, MAX_VALUES, SMALL_BODY_BYTES, ServerSettings
from refllm.server.workers import Workers

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # stops nginx from buffering the stream
]


@dataclass(frozen=True)
class EventStream:
    """Server-sent events (SSE). Each batch goes out in one write."""

    batches: AsyncIterator[list[Json]]
    ending: bytes = b""
    named: bool = False  # whether each event's `type` is also its SSE name
    on_error: Callable[[HttpError], Iterable[Json]] = lambda error: [error.body()]

    def encode(self, events: Iterable[Json]) -> bytes:
        lines = []
        for event in events:
            if self.named:
                lines.append(f"event: {event['type']}\n".encode())
            lines += (b"data: ", encode(event), b"\n\n")
        return b"".join(lines)


class ServerState:
    """What the requests to all models share."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.models = ModelPool(settings)
        self.workers = Workers()
        self.n_large_bytes = 0  # in the large bodies of the requests under way


def state_of(request: Request) -> ServerState:
    return request.app.state.server


def encode(content: Any) -> bytes:
    return to_json(content, inf_nan_mode="null", fallback=_as_list)


def _as_list(array: np.ndarray) -> list[Any]:
    """One array at a time: all of a reply's numbers as Python floats would take eight times their size."""
    return array.tolist()


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application that gives `handler` a checked body, and sends the JSON or SSE it returns."""

    schema: type[RequestBody]
    handler: Callable[[Ticket, Any], Awaitable[Any]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        state = state_of(request)

        async def send_or_time_out(message: Message) -> None:
            try:
                async with asyncio.timeout(state.settings.timeout_s):
                    await send(message)
            except TimeoutError:
                logger.warning("dropping a client that has read nothing for %g s", state.settings.timeout_s)
                raise ClientDisconnect from None

        with contextlib.suppress(ClientDisconnect):
            async with body_of(request, state) as data:
                answering = asyncio.create_task(self._answer(request, data, send_or_time_out))
                disconnect = asyncio.ensure_future(receive())  # the only message that can follow the body
                try:
                    await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    answering.cancel()
                    disconnect.cancel()
                if answering.done():
                    answering.result()

    async def _answer(self, request: Request, data: bytearray, send: Send) -> None:
        state = state_of(request)
        response: Response
        try:
            parse = state.workers.for_request(len(data))
            body = await parse(lambda: self.schema.model_validate(parse_json(data)))
            async with state.models.use(body.model) as service:
                with Ticket(service, state.workers.for_request(len(data), body.is_costly)) as ticket:
                    answer = await self.handler(ticket, body)
                    if isinstance(answer, EventStream):
                        await _stream(answer, send, state.settings.ping_s)
                        return
                    content = await ticket.reply_in_thread(encode, answer)
                    response = Response(content, media_type="application/json")
                    del answer  # while a slow client reads
        except ClientDisconnect:
            raise
        except Exception as error:
            response = http_error(error).response(request.scope["path"])
        await response(request.scope, request.receive, send)


async def _stream(events: EventStream, send: Send, ping_s: float) -> None:
    async def write(data: bytes) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": True})

    async def next_batch() -> list[Json] | None:
        """Send keep-alive comments while waiting: proxies drop a stream that is silent, as in prefill."""
        coming = asyncio.ensure_future(anext(events.batches, None))
        try:
            while not coming.done():
                await asyncio.wait([coming], timeout=ping_s if ping_s > 0 else None)
                if not coming.done():
                    await write(b":\n\n")
            return coming.result()
        finally:
            coming.cancel()

    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
    ending = events.ending
    try:
        while (batch := await next_batch()) is not None:
            await write(events.encode(batch))
    except ClientDisconnect:
        raise
    except Exception as error:  # too late for a status code
        ending = events.encode(events.on_error(http_error(error)))
    await send({"type": "http.response.body", "body": ending})


@contextlib.asynccontextmanager
async def body_of(request: Request, state: ServerState) -> AsyncIterator[bytearray]:
    """The body. A large one counts against the memory that all of them share, until its request ends."""
    settings = state.settings
    too_large = f"the body is larger than {settings.max_body_bytes} bytes; see --max-body-size"
    if int(request.headers.get("content-length", 0)) > settings.max_body_bytes:
        raise HttpError(413, too_large)
    body = bytearray()
    n_counted = 0
    try:
        try:
            async with asyncio.timeout(settings.timeout_s):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > settings.max_body_bytes:
                        raise HttpError(413, too_large)
                    if len(body) > SMALL_BODY_BYTES:
                        state.n_large_bytes += len(body) - n_counted
                        n_counted = len(body)
                        if state.n_large_bytes > MAX_LARGE_BODIES * settings.max_body_bytes:
                            raise HttpError(503, "too many large requests are under way")
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {settings.timeout_s:g} s") from None
        yield body
    finally:
        state.n_large_bytes -= n_counted


def parse_json(data: bytes | bytearray) -> Json:
    """The body's object. A null field is left out, so that it takes its default."""
    if sum(map(data.count, b",[{")) > MAX_VALUES:  # before parsing, which would hold the GIL for long
        raise HttpError(400, f"the body has too many values: over {MAX_VALUES} commas and opening brackets")
    try:
        body = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise HttpError(400, f"the body is nested more than {MAX_NESTING} deep") from None
        raise HttpError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return {name: value for name, value in body.items() if value is not None}
    raise HttpError(400, f"the body is nested more than {MAX_NESTING} deep")
