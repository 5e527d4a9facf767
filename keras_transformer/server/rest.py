"""The HTTP port: the REST API, the metrics page and the playground."""

import asyncio
import logging
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from tensorflow_serving.apis.model_pb2 import ModelSpec

from keras_transformer.errors import UserError
from keras_transformer.server import metrics, rest_api
from keras_transformer.server.cancellation import Cancellation
from keras_transformer.server.service import Service
from keras_transformer.server.status import ServingError, unexpected

_BODIES_IN_MEMORY = 8  # times the largest allowed
_SPARE_WORKERS = 32  # so that it is the service that refuses the excess, and counts it in the metrics
_IDLE_SECONDS = 620  # longer than load balancers keep a connection, so that they close it first
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Server": "keras-transformer",
}


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class RestServer:
    """Binds its port at once, and answers from `start` until `stop`, on a thread of its own.

    Port 0 picks a free one, a timeout of 0 is none, and a `metrics_path` of None turns that page off.
    """

    def __init__(
        self, service: Service, host: str, port: int, timeout_seconds: float, metrics_path: str | None
    ) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            raise UserError(
                f"Cannot listen on port {port} of {host}: {error.strerror}. Choose another with "
                "--rest_api_port."
            ) from None
        self.port: int = self._socket.getsockname()[1]
        self._site = _Site(service, timeout_seconds or None, metrics_path)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rest", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self._run(self._open())

    def stop(self, grace_seconds: float) -> None:
        """Refuse new requests, and block until those in progress end or have had `grace_seconds`."""
        if self._thread.is_alive():
            self._run(self._close(grace_seconds))
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()
        self._socket.close()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _open(self) -> None:
        # aiohttp logs only what clients got wrong, and quotes their bytes. `_Site` logs our own faults.
        silent = logging.Logger("aiohttp", logging.CRITICAL + 1)
        server = web.Server(
            self._site.handle,
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            keepalive_timeout=_IDLE_SECONDS,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        self._listener = web.SockSite(self._runner, self._socket, backlog=1024)
        await self._listener.start()

    async def _close(self, grace_seconds: float) -> None:
        await self._listener.stop()
        await self._site.drain(grace_seconds)  # aiohttp's own shutdown stops reading bodies that are half in
        await self._runner.cleanup()


class _Site:
    """Runs on the event loop, and so needs no locks. Only predictions leave it: probes pass a full queue."""

    def __init__(self, service: Service, timeout: float | None, metrics_path: str | None) -> None:
        self._service, self._timeout, self._metrics_path = service, timeout, metrics_path
        self._files = _playground_files()
        workers = service.limits.requests + _SPARE_WORKERS
        self._workers = ThreadPoolExecutor(workers, thread_name_prefix="rest")
        self._free_workers = threading.BoundedSemaphore(workers)
        self._free_bytes = _BODIES_IN_MEMORY * service.limits.request_bytes
        self._in_progress: set[asyncio.Task[Any]] = set()
        self._draining = False

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if task := asyncio.current_task():  # which lasts until the response is written
            self._in_progress.add(task)
            task.add_done_callback(self._in_progress.discard)
        try:
            response = await self._answer(request)
        except _Refusal as refusal:
            response = _json(rest_api.error(refusal.message), refusal.status)
        except ServingError as error:
            response = _json(rest_api.error(error.message), rest_api.HTTP_STATUS.get(error.code, 500))
        except Exception as error:
            response = _json(rest_api.error(unexpected(error, "answering over HTTP").message), 500)
        response.headers.update(_HEADERS)
        if self._draining or not request.content.is_eof():
            response.force_close()
        return response

    async def drain(self, grace_seconds: float) -> None:
        self._draining = True
        if self._in_progress:
            await asyncio.wait(self._in_progress, timeout=grace_seconds)
        for task in self._in_progress:
            task.cancel()
        self._workers.shutdown(wait=False)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if self._draining:
            raise _Refusal(503, "The server is stopping.")
        path = request.rel_url.raw_path
        if request.method in ("GET", "HEAD") and (page := self._page(request.path)) is not None:
            return page
        if not path.lower().startswith("/v1/"):
            return web.Response(status=404, text="Not found. The API is under /v1/models/.\n")
        spec, action = rest_api.route(request.method, path)
        if action == "predict":
            return _json(await self._predict(request, spec))
        return _json((rest_api.status if action == "status" else rest_api.metadata)(self._service, spec))

    def _page(self, path: str) -> web.Response | None:
        if path == self._metrics_path:
            headers = {"Content-Type": metrics.CONTENT_TYPE}
            return web.Response(body=self._service.metrics_text(), headers=headers)
        if path == "/playground/models":
            return _json(rest_api.translators(self._service))
        if path in self._files:
            body, content_type = self._files[path]
            return web.Response(body=body, content_type=content_type, charset="utf-8")
        return None

    async def _predict(self, request: web.BaseRequest, spec: ModelSpec) -> bytes:
        body = bytearray()
        try:
            await self._read(request, body)
            return await self._in_worker(spec, body)
        finally:
            self._free_bytes += len(body)

    async def _read(self, request: web.BaseRequest, body: bytearray) -> None:
        """Fill `body`, decompressed. A slow sender holds no worker, and only the memory that it has used."""
        limit = self._service.limits.request_bytes
        too_large = f"The body is over the limit of {limit:,} bytes. Send it in several requests."
        if (request.content_length or 0) > limit:
            raise _Refusal(413, too_large)
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # or curl waits a second
        try:
            async with asyncio.timeout(self._timeout):
                async for chunk in request.content.iter_any():
                    if len(body) + len(chunk) > limit:
                        raise _Refusal(413, too_large)
                    if len(chunk) > self._free_bytes:
                        raise _Refusal(503, "The server holds too much text already. Try again later.")
                    self._free_bytes -= len(chunk)
                    body += chunk
        except TimeoutError:
            raise _Refusal(408, f"The body did not arrive within {self._timeout:g} seconds.") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise _Refusal(400, "The body does not match its Content-Encoding or its chunk sizes.") from None

    async def _in_worker(self, spec: ModelSpec, body: bytearray) -> bytes:
        if not self._free_workers.acquire(blocking=False):
            raise _Refusal(503, "The server has too many requests in progress. Try again later.")
        cancellation = Cancellation()
        job = self._workers.submit(rest_api.predict, self._service, spec, body, self._timeout, cancellation)
        job.add_done_callback(lambda _: self._free_workers.release())
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:  # the client has gone
            cancellation.cancel()
            raise


def _json(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")


def _playground_files() -> dict[str, tuple[bytes, str]]:
    """By URL path. They are read once, so no request names a file."""
    files = {
        f"/playground/{file.name}": (file.read_bytes(), _TYPES[suffix])
        for file in (resources.files(__package__) / "playground").iterdir()
        if (suffix := file.name.rpartition(".")[2]) in _TYPES
    }
    files["/"] = files.pop("/playground/index.html")
    return files
