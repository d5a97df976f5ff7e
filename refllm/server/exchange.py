"""One POST: admit it, read the body, answer with JSON or SSE, and cancel if the client disconnects."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from refllm.server.failures import HttpError, http_error
from refllm.server.schema import Json
from refllm.server.service import Service, Ticket
from refllm.server.settings import MAX_NESTING, MAX_VALUES, ServerSettings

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


def service_of(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None:
        raise HttpError(503, "Loading model")
    return service


def encode(content: Any) -> bytes:
    return to_json(content, inf_nan_mode="null")


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application that gives `handler` a checked body, and sends the JSON or SSE it returns."""

    schema: type[BaseModel]
    handler: Callable[[Ticket, Any], Awaitable[Any]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service = service_of(request)

        async def send_or_time_out(message: Message) -> None:
            try:
                async with asyncio.timeout(service.settings.timeout_s):
                    await send(message)
            except TimeoutError:
                logger.warning("dropping a client that has read nothing for %g s", service.settings.timeout_s)
                raise ClientDisconnect from None

        with Ticket(service) as ticket, contextlib.suppress(ClientDisconnect):
            ticket.reserve(1)
            data = await _read_body(request, service.settings)
            answering = asyncio.create_task(self._answer(ticket, data, scope, receive, send_or_time_out))
            disconnect = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
            try:
                await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                disconnect.cancel()
            if answering.done():
                answering.result()

    async def _answer(self, ticket: Ticket, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await ticket.in_thread(lambda: self.schema.model_validate(parse_json(data)))
            answer = await self.handler(ticket, body)
            if not isinstance(answer, EventStream):
                answer = Response(encode(answer), media_type="application/json")
        except Exception as error:
            answer = http_error(error).response()
        if isinstance(answer, EventStream):
            await _stream(answer, send, ticket.settings.ping_s)
        else:
            await answer(scope, receive, send)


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
            await write(b"".join(map(_event, batch)))
    except ClientDisconnect:
        raise
    except Exception as error:  # too late for a status code
        ending = _event(http_error(error).body())
    await send({"type": "http.response.body", "body": ending})


def _event(content: Json) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


async def _read_body(request: Request, settings: ServerSettings) -> bytes:
    too_large = f"the body is larger than {settings.max_body_bytes} bytes; see --max-body-size"
    if int(request.headers.get("content-length", 0)) > settings.max_body_bytes:
        raise HttpError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(settings.timeout_s):
            async for chunk in request.stream():
                body += chunk
                if len(body) > settings.max_body_bytes:
                    raise HttpError(413, too_large)
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {settings.timeout_s:g} s") from None
    return bytes(body)


def parse_json(data: bytes) -> Json:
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
