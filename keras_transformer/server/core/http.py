"""The HTTP port: its connections, the checks around every route, and threads for the routes' slow work."""

import asyncio
import json
import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from grpc import StatusCode

from keras_transformer.server.core import metrics
from keras_transformer.server.core.config import Limits, join_address, listen
from keras_transformer.server.core.keys import Keys, bearer
from keras_transformer.server.core.service import Budget, RequestContext, Service
from keras_transformer.server.core.status import ServingError, cancelled, invalid, unexpected

logger = logging.getLogger(__name__)

_BODIES_IN_MEMORY = 8  # all bodies together may take this many times the limit on one
_SMALL_BODY_SHARE = 512  # a body within this fraction of that limit is let in even then
_SPARE_THREADS = 32  # With more threads than it admits requests, the service can refuse and count the excess.

# A patient request that finds no room tries again after a pause, which doubles up to the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_MOST_WAITING = 1024  # Any more patient requests than this are refused at once.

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
_NOT_FOUND = "Not found. The APIs are at /v1/models/, /translate, /detect and /languages.\n"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",  # the playground has its own
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Server": "keras-transformer",
}
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type, Authorization",
}

_Handler = TypeVar("_Handler", bound=Handler)
_Work = Callable[[bytearray, RequestContext], web.Response]


class HandlerPool:
    """Threads for the routes' slow work, so that the event loop answers a probe even when the queue is full.

    Only the loop's thread may call `answer`. A `timeout_seconds` of 0 leaves the server's own deadline.
    """

    def __init__(self, limits: Limits, timeout_seconds: float) -> None:
        self._limits = limits
        self.timeout = min(timeout_seconds or limits.request_seconds, limits.request_seconds)
        count = limits.requests + _SPARE_THREADS
        self._pool, self._busy = ThreadPoolExecutor(count, "rest"), Budget(count, "requests")
        self._waiting = Budget(_MOST_WAITING, "waiting requests")
        self._free_bytes = _BODIES_IN_MEMORY * limits.request_bytes

    async def answer(self, request: web.Request, work: _Work, *, patient: bool = False) -> web.Response:
        """Read the request's body, and run `work` on it in a thread.

        A `patient` request waits for room until its deadline, so its `work` may run several times.
        """
        body, cancellation = bytearray(), Future[None]()
        try:
            await self._read(request, body)
            context = RequestContext(time.monotonic() + self.timeout, "REST", cancellation)
            run = self._run_patiently if patient else self._run
            return await run(work, body, context)
        finally:
            cancellation.cancel()  # if the work is still going, its client has gone
            self._free_bytes += len(body)

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    async def _run(self, work: _Work, body: bytearray, context: RequestContext) -> web.Response:
        with self._busy.taking(1):
            return await asyncio.wrap_future(self._pool.submit(work, body, context))

    async def _run_patiently(self, work: _Work, body: bytearray, context: RequestContext) -> web.Response:
        """Between tries the request holds no thread and no place in a queue, so it keeps nobody else out."""
        backoff = _FIRST_PAUSE_SECONDS
        while True:
            began = time.monotonic()
            try:
                return await self._run(work, body, context)
            except ServingError as error:
                spent, left = time.monotonic() - began, context.deadline - time.monotonic()
                # The next try needs some time too, or a timeout would be reported in place of the cause.
                if error.code != StatusCode.UNAVAILABLE or left < 2 * backoff + spent:
                    raise
            # A try that was slow to fail earns a longer pause, so that waiting adds little to the load.
            pause = random.uniform(backoff / 2, backoff) + 2 * spent
            with self._waiting.taking(1):
                await asyncio.sleep(min(pause, left / 2))
            backoff = min(2 * backoff, _LONGEST_PAUSE_SECONDS)

    async def _read(self, request: web.Request, body: bytearray) -> None:
        """Fill `body`, decompressed. A slow sender holds no worker, and only the memory that it has used."""
        limit, silence = self._limits.request_bytes, self._limits.silent_seconds
        too_large = f"The body is over the limit of {limit:,} bytes. Send it in several requests."
        if (request.content_length or 0) > limit:
            raise web.HTTPRequestEntityTooLarge(limit, text=too_large)
        try:
            async with asyncio.timeout(self.timeout):
                while chunk := await _next_chunk(request, silence):
                    if (size := len(body) + len(chunk)) > limit:
                        raise web.HTTPRequestEntityTooLarge(limit, text=too_large)
                    if len(chunk) > self._free_bytes and size > limit // _SMALL_BODY_SHARE:
                        message = "The server holds too much text. Try again later."
                        raise ServingError(StatusCode.UNAVAILABLE, message)
                    self._free_bytes -= len(chunk)
                    body += chunk
        except TimeoutError:
            raise web.HTTPRequestTimeout(
                text=f"The body must arrive within {self.timeout:g} s, with no pause over {silence:g} s."
            ) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise invalid("The body does not match its Content-Encoding or its chunk sizes.") from None


async def _next_chunk(request: web.Request, seconds: float) -> bytes:
    """aiohttp tells of a lost connection by an error in the body, by cancelling the handler, or by both."""
    try:
        async with asyncio.timeout(seconds):
            return await request.content.readany()
    except (OSError, asyncio.CancelledError) as error:
        if request.transport is not None:  # The client is still there, so this is a timeout or the shutdown.
            raise
        logger.info("A client closed its connection before it had sent its whole request.")
        if isinstance(error, OSError):
            raise cancelled() from None
        raise


Api = Callable[[Service, HandlerPool, Keys], list[web.RouteDef]]  # An API gives its routes.


class RestServer:
    """Answers at `address`, on a thread of its own, from construction until `stop`.

    Port 0 picks a free one, a timeout of 0 leaves the server's own deadline, and a `metrics_path` of None
    turns that page off. The handlers all run on one event loop, and so need no locks.
    """

    def __init__(
        self,
        service: Service,
        apis: Iterable[Api],
        host: str,
        port: int,
        timeout_seconds: float,
        metrics_path: str | None,
        keys: Keys,
        cors: bool,
    ) -> None:
        self._service, self._keys, self._cors = service, keys, cors
        self._handlers = HandlerPool(service.limits, timeout_seconds)
        self._connections = _Connections(service.limits)
        self._in_progress: set[asyncio.Task[Any]] = set()
        self._grace_seconds: Future[float] = Future()  # `stop` sets it, from another thread
        self._draining = False
        self._application = application = web.Application(middlewares=[self._handle])
        if metrics_path:
            application.router.add_get(metrics_path, self._metrics)
        application.router.add_get("/health", _health)
        for api in apis:
            application.add_routes(api(service, self._handlers, keys))
        self._socket = listen(host, port, "--rest_api_port")
        self.address = join_address(host, self._socket.getsockname()[1])
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True)
        self._thread.start()

    def stop(self, grace_seconds: float) -> None:
        """Refuse new requests, and block until those in progress end or have had `grace_seconds`."""
        if not self._grace_seconds.done():
            self._grace_seconds.set_result(grace_seconds)
        self._thread.join()

    async def _serve(self) -> None:
        # aiohttp logs only what clients got wrong, and quotes their bytes. `_handle` logs our own faults.
        silent = logging.Logger("aiohttp", logging.CRITICAL + 1)
        runner = web.AppRunner(
            self._application,
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            keepalive_timeout=self._service.limits.idle_seconds,
            max_line_size=2**16,  # some of LibreTranslate's clients send the text in the URL
            shutdown_timeout=0.1,
        )
        await runner.setup()
        assert runner.server is not None
        watching = asyncio.create_task(self._connections.watch(runner.server))
        listener = web.SockSite(runner, self._socket, backlog=1024)
        await listener.start()
        grace_seconds = await asyncio.wrap_future(self._grace_seconds)
        self._draining = True
        await listener.stop()
        if self._in_progress:  # wait here, because aiohttp's own shutdown would cut off uploads
            await asyncio.wait(self._in_progress, timeout=grace_seconds)
        for task in (watching, *self._in_progress):
            task.cancel()
        self._handlers.close()
        await runner.cleanup()

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Wrap every handler, to track its request, turn its errors into JSON, and add the headers."""
        task, connection = asyncio.current_task(), request.protocol  # the task lasts until all is written
        assert task is not None
        self._in_progress.add(task)
        task.add_done_callback(self._in_progress.discard)
        self._connections.allow(connection, math.inf)  # the body and the work have deadlines of their own
        try:
            response = await self._admitted(request, handler)
        except web.HTTPError as error:
            response = json_response({"error": error.text}, error.status)
        except ServingError as error:
            response = _error_response(error)
        except Exception as error:
            response = _error_response(unexpected(error, "answering over HTTP"))
        self._connections.allow(connection, self._service.limits.transfer_seconds)
        task.add_done_callback(
            lambda _: self._connections.allow(connection, self._service.limits.idle_seconds)
        )
        for name, value in {**_HEADERS, **(_CORS_HEADERS if self._cors else {})}.items():
            response.headers.setdefault(name, value)
        if response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if self._draining or not request.content.is_eof():
            response.force_close()
        return response

    async def _admitted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._draining:
            raise ServingError(StatusCode.UNAVAILABLE, "The server is stopping.")
        if self._cors and request.method == "OPTIONS":  # a browser asks this first, and never with a key
            return web.Response()
        if not hasattr(request.match_info.handler, "unguarded"):
            self._keys.check(bearer(request.headers.get("Authorization")))
        if request.match_info.http_exception:  # as in TF Serving, a wrong method is a 404 too
            return web.Response(status=404, text=_NOT_FOUND)
        return await handler(request)

    async def _metrics(self, _request: web.Request) -> web.Response:
        return web.Response(body=self._service.metrics.text(), headers={"Content-Type": metrics.CONTENT_TYPE})


class _Connections:
    """Closes connections that send no request or do not read their answer. aiohttp times only idle ones."""

    def __init__(self, limits: Limits) -> None:
        self._silent_seconds = limits.silent_seconds
        self._deadlines: dict[web.RequestHandler, float] = {}

    def allow(self, connection: web.RequestHandler, seconds: float) -> None:
        self._deadlines[connection] = time.monotonic() + seconds

    async def watch(self, server: web.Server) -> None:
        while True:
            await asyncio.sleep(self._silent_seconds / 10)
            now, known = time.monotonic(), self._deadlines
            self._deadlines = {one: known.get(one, now + self._silent_seconds) for one in server.connections}
            for connection, deadline in self._deadlines.items():
                if deadline < now and connection.transport:
                    connection.transport.abort()


def unguarded(handler: _Handler) -> _Handler:
    """Exempt a handler from the check of the header's API key. It may then make a check of its own."""
    handler.unguarded = True  # type: ignore[attr-defined]
    return handler


@unguarded
async def _health(_request: web.Request) -> web.Response:
    return json_response({"status": "ok"})


def json_response(document: object, status: int = 200) -> web.Response:
    body = json.dumps(document, ensure_ascii=False).encode(errors="replace") + b"\n"
    return web.Response(body=body, status=status, content_type="application/json")


def _error_response(error: ServingError) -> web.Response:
    return json_response({"error": error.message}, _HTTP_STATUS.get(error.code, 500))
