"""What the routes on the REST port share: reading a body, running slow work, and answers in JSON."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from grpc import StatusCode

from keras_transformer.server.config import Limits
from keras_transformer.server.service import Budget, Caller
from keras_transformer.server.status import ServingError, invalid

_BODIES_IN_MEMORY = 8  # all bodies together may take this many times the limit on one
_SMALL_BODY_SHARE = 512  # a body within this fraction of that limit is let in even then
_SPARE_WORKERS = 32  # beyond the service's limit, so that the service refuses the excess and counts it

# Any other code is 500.
_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}

_Handler = TypeVar("_Handler", bound=Handler)


class Workers:
    """Threads for whatever is slow, so that the event loop answers a probe even when the queue is full.

    Only the loop's thread may call `answer`. A `timeout_seconds` of 0 leaves the server's own deadline.
    """

    def __init__(self, limits: Limits, timeout_seconds: float) -> None:
        self._limits = limits
        self._timeout = min(timeout_seconds or limits.request_seconds, limits.request_seconds)
        count = limits.requests + _SPARE_WORKERS
        self._pool, self._busy = ThreadPoolExecutor(count, "rest"), Budget(count, "requests")
        self._free_bytes = _BODIES_IN_MEMORY * limits.request_bytes

    async def answer(
        self, request: web.Request, work: Callable[[bytearray, Caller], web.Response]
    ) -> web.Response:
        """Read the request's body, and run `work` on it in a thread."""
        body, cancellation = bytearray(), Future[None]()
        try:
            await self._read(request, body)
            with self._busy.taking(1):
                caller = Caller.within(self._timeout, "REST", cancellation)
                return await asyncio.wrap_future(self._pool.submit(work, body, caller))
        finally:
            cancellation.cancel()  # if the work is still going, its client has gone
            self._free_bytes += len(body)

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    async def _read(self, request: web.Request, body: bytearray) -> None:
        """Fill `body`, decompressed. A slow sender holds no worker, and only the memory that it has used."""
        limit, silence = self._limits.request_bytes, self._limits.silent_seconds
        too_large = f"The body is over the limit of {limit:,} bytes. Send it in several requests."
        if (request.content_length or 0) > limit:
            raise web.HTTPRequestEntityTooLarge(limit, text=too_large)
        try:
            async with asyncio.timeout(self._timeout):
                while chunk := await asyncio.wait_for(request.content.readany(), silence):
                    if (size := len(body) + len(chunk)) > limit:
                        raise web.HTTPRequestEntityTooLarge(limit, text=too_large)
                    if len(chunk) > self._free_bytes and size > limit // _SMALL_BODY_SHARE:
                        raise web.HTTPServiceUnavailable(
                            text="The server holds too much text. Try again later."
                        )
                    self._free_bytes -= len(chunk)
                    body += chunk
        except TimeoutError:
            raise web.HTTPRequestTimeout(
                text=f"The body must arrive within {self._timeout:g} s, with no pause over {silence:g} s."
            ) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise invalid("The body does not match its Content-Encoding or its chunk sizes.") from None


def unguarded(handler: _Handler) -> _Handler:
    """Marks a handler that is reached without an API key in the header. Any check is then its own."""
    handler.unguarded = True  # type: ignore[attr-defined]
    return handler


def json_response(document: object, status: int = 200) -> web.Response:
    body = json.dumps(document, ensure_ascii=False).encode(errors="replace") + b"\n"
    return web.Response(body=body, status=status, content_type="application/json")


def error_response(error: ServingError) -> web.Response:
    return json_response({"error": error.message}, _HTTP_STATUS.get(error.code, 500))


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which JSON and paths can hold and protobuf cannot."""
    return text.encode(errors="replace").decode()
