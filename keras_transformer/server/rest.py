"""The HTTP port: its connections, the checks around every route, health and the metrics page."""

import asyncio
import logging
import math
import threading
import time
from concurrent.futures import Future
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from keras_transformer.server import libretranslate, metrics, playground_routes, predict_routes
from keras_transformer.server.config import Limits, join_address, listen
from keras_transformer.server.handling import Workers, error_response, json_response, unguarded
from keras_transformer.server.keys import Keys, bearer
from keras_transformer.server.service import Service
from keras_transformer.server.status import ServingError, unexpected

_NOT_FOUND = "Not found. The APIs are at /v1/models/, and at POST /translate and GET /languages.\n"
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


class RestServer:
    """Answers at `address`, on a thread of its own, from construction until `stop`.

    Port 0 picks a free one, a timeout of 0 leaves the server's own deadline, and a `metrics_path` of None
    turns that page off. The handlers all run on one event loop, and so need no locks.
    """

    def __init__(
        self,
        service: Service,
        host: str,
        port: int,
        timeout_seconds: float,
        metrics_path: str | None,
        keys: Keys | None = None,
        cors: bool = False,
    ) -> None:
        self._service, self._keys, self._cors = service, keys or Keys(), cors
        self._workers = Workers(service.limits, timeout_seconds)
        self._connections = _Connections(service.limits)
        self._in_progress: set[asyncio.Task[Any]] = set()
        self._grace_seconds: Future[float] = Future()  # `stop` sets it, from another thread
        self._draining = False
        application = self._application(metrics_path)
        self._socket = listen(host, port, "--rest_api_port")
        self.address = join_address(host, self._socket.getsockname()[1])
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(application),), daemon=True)
        self._thread.start()

    def stop(self, grace_seconds: float) -> None:
        """Refuse new requests, and block until those in progress end or have had `grace_seconds`."""
        if not self._grace_seconds.done():
            self._grace_seconds.set_result(grace_seconds)
        self._thread.join()

    async def _serve(self, application: web.Application) -> None:
        # aiohttp logs only what clients got wrong, and quotes their bytes. `_handle` logs our own faults.
        silent = logging.Logger("aiohttp", logging.CRITICAL + 1)
        runner = web.AppRunner(
            application,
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
        self._workers.close()
        await runner.cleanup()

    def _application(self, metrics_path: str | None) -> web.Application:
        service, workers, app = self._service, self._workers, web.Application(middlewares=[self._handle])
        if metrics_path:
            app.router.add_get(metrics_path, self._metrics)
        app.router.add_get("/health", _health)
        app.add_routes(playground_routes.routes(service, workers, self._keys))
        app.add_routes(libretranslate.routes(service, workers, self._keys))
        app.add_routes(predict_routes.routes(service, workers))
        return app

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Around every handler: track the request, turn errors into JSON, and add the headers."""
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
            response = error_response(error)
        except Exception as error:
            response = error_response(unexpected(error, "answering over HTTP"))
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
        if not request.match_info.http_exception:
            return await handler(request)
        # As in TF Serving, a wrong path or method is a 400 under /v1/, and a 404 elsewhere.
        if request.path.lower().startswith("/v1/"):
            raise predict_routes.malformed(request)
        return web.Response(status=404, text=_NOT_FOUND)

    async def _metrics(self, _request: web.Request) -> web.Response:
        return web.Response(body=self._service.metrics.text(), headers={"Content-Type": metrics.CONTENT_TYPE})


class _Connections:
    """Closes those that send no request or do not read their answer. aiohttp times only idle ones."""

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


@unguarded
async def _health(_request: web.Request) -> web.Response:
    return json_response({"status": "ok"})
