"""The HTTP port: TF Serving's REST API, the metrics page and the playground."""

import asyncio
import json
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import resources
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer.inference.served import DIRECTIONS
from keras_transformer.server import metrics, tensors
from keras_transformer.server.config import join_address, listen
from keras_transformer.server.servable import DEFAULT_SIGNATURE
from keras_transformer.server.service import Budget, Service
from keras_transformer.server.status import ServingError, invalid, unexpected

_BODIES_IN_MEMORY = 8  # all bodies together may take this many times the limit on one
_SPARE_WORKERS = 32  # beyond the service's limit, so that the service refuses the excess and counts it
_IDLE_SECONDS = 620  # longer than load balancers keep a connection, so that they close it first
_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Server": "keras-transformer",
}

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


class RestServer:
    """Answers at `address`, on a thread of its own, from construction until `stop`.

    Port 0 picks a free one, a timeout of 0 is none, and a `metrics_path` of None turns that page off.

    The handlers all run on one event loop, and so need no locks. Only predictions go to worker threads, so a
    health probe is answered even when the queue is full.
    """

    def __init__(
        self, service: Service, host: str, port: int, timeout_seconds: float, metrics_path: str | None
    ) -> None:
        self._service, self._timeout = service, timeout_seconds or None
        workers = service.limits.requests + _SPARE_WORKERS
        self._workers = ThreadPoolExecutor(workers, thread_name_prefix="rest")
        self._busy_workers = Budget(workers, "requests")
        self._free_bytes = _BODIES_IN_MEMORY * service.limits.request_bytes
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
            keepalive_timeout=_IDLE_SECONDS,
            shutdown_timeout=0.1,
        )
        await runner.setup()
        listener = web.SockSite(runner, self._socket, backlog=1024)
        await listener.start()
        grace_seconds = await asyncio.wrap_future(self._grace_seconds)
        self._draining = True
        await listener.stop()
        if self._in_progress:  # wait here, because aiohttp's own shutdown would cut off uploads
            await asyncio.wait(self._in_progress, timeout=grace_seconds)
        for task in self._in_progress:
            task.cancel()
        self._workers.shutdown(wait=False)
        await runner.cleanup()

    def _application(self, metrics_path: str | None) -> web.Application:
        app = web.Application(middlewares=[self._handle])
        if metrics_path:
            app.router.add_get(metrics_path, self._metrics)
        app.router.add_get("/playground/models", self._translators)
        app.add_routes(_playground_routes())
        # TF Serving reads the fixed words of a path in upper or lower case, hence the patterns.
        for version in ("/{v:(?i:versions)}/{version:[0-9]+}", "/{v:(?i:labels)}/{label:[^/]+}", ""):
            base = "/{api:(?i:v1/models)}/{name:[^/]+}" + version
            app.router.add_post(base + ":{verb:(?i:predict|classify|regress)}", self._predict)
            app.router.add_get(base + "/{page:(?i:metadata)}", self._metadata, allow_head=False)
            app.router.add_get(base, self._status, allow_head=False)
        return app

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Around every handler: track the request for `stop`, turn errors into JSON, and add the headers."""
        if task := asyncio.current_task():  # it lasts until the response is written
            self._in_progress.add(task)
            task.add_done_callback(self._in_progress.discard)
        try:
            if self._draining:
                raise ServingError(StatusCode.UNAVAILABLE, "The server is stopping.")
            response = await (_no_route if request.match_info.http_exception else handler)(request)
        except web.HTTPError as error:
            response = _json({"error": error.text}, error.status)
        except ServingError as error:
            response = _json({"error": error.message}, _HTTP_STATUS.get(error.code, 500))
        except Exception as error:
            response = _json({"error": unexpected(error, "answering over HTTP").message}, 500)
        response.headers.update(_HEADERS)
        if self._draining or not request.content.is_eof():
            response.force_close()
        return response

    async def _metrics(self, _request: web.Request) -> web.Response:
        return web.Response(body=self._service.metrics.text(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _translators(self, _request: web.Request) -> web.Response:
        """The models that the playground can use: those that are loaded and have `beam_search`."""
        names = []
        for name in self._service.models.names():
            with suppress(ServingError), self._service.models.use(ModelSpec(name=name)) as (_, servable):
                if "beam_search" in servable.runner.signatures.signature_def:
                    names.append(name)
        return _json({"models": names})

    async def _status(self, request: web.Request) -> web.Response:
        return _json(_as_dict(self._service.status(GetModelStatusRequest(model_spec=_model_spec(request)))))

    async def _metadata(self, request: web.Request) -> web.Response:
        asked = GetModelMetadataRequest(model_spec=_model_spec(request), metadata_field=["signature_def"])
        found = self._service.metadata(asked)
        signatures = _as_dict(SignatureDefMap.FromString(found.metadata["signature_def"].value))
        metadata = {"signature_def": signatures}
        if DIRECTIONS in found.metadata:
            metadata[DIRECTIONS] = _as_dict(Struct.FromString(found.metadata[DIRECTIONS].value))
        return _json({"model_spec": _as_dict(found.model_spec), "metadata": metadata})

    async def _predict(self, request: web.Request) -> web.Response:
        spec = _model_spec(request)
        if (verb := request.match_info["verb"].lower()) != "predict":
            raise ServingError(StatusCode.UNIMPLEMENTED, f"This server has :predict, but not :{verb}.")
        body, cancellation = bytearray(), Future[None]()
        try:
            await self._read(request, body)
            with self._busy_workers.taking(1):
                job = self._workers.submit(self._prediction, spec, body, cancellation)
                return await asyncio.wrap_future(job)
        finally:
            cancellation.cancel()  # if the job is still going, its client has gone
            self._free_bytes += len(body)

    async def _read(self, request: web.Request, body: bytearray) -> None:
        """Fill `body`, decompressed. A slow sender holds no worker, and only the memory that it has used."""
        limit = self._service.limits.request_bytes
        too_large = f"The body is over the limit of {limit:,} bytes. Send it in several requests."
        if (request.content_length or 0) > limit:
            raise web.HTTPRequestEntityTooLarge(limit, text=too_large)
        try:
            async with asyncio.timeout(self._timeout):
                async for chunk in request.content.iter_any():
                    if len(body) + len(chunk) > limit:
                        raise web.HTTPRequestEntityTooLarge(limit, text=too_large)
                    if len(chunk) > self._free_bytes:
                        raise web.HTTPServiceUnavailable(
                            text="The server holds too much text. Try again later."
                        )
                    self._free_bytes -= len(chunk)
                    body += chunk
        except TimeoutError:
            raise web.HTTPRequestTimeout(
                text=f"The body did not arrive within {self._timeout:g} s."
            ) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise invalid("The body does not match its Content-Encoding or its chunk sizes.") from None

    def _prediction(self, spec: ModelSpec, body: bytearray, cancellation: Future[None]) -> web.Response:
        """Parse a call, wait for its answer and encode it. All three are slow, so a worker runs this."""
        document, most_rows = tensors.parse_json(body), self._service.limits.rows
        spec.signature_name = _valid_unicode(document.get("signature_name") or DEFAULT_SIGNATURE)
        with self._service.models.use(spec) as (_, servable):
            dtypes = servable.input_types(spec.signature_name)  # JSON does not tell them
        if not dtypes:
            raise invalid(f'Signature "{spec.signature_name}" has no inputs. Call it over gRPC.')
        request = PredictRequest(model_spec=spec)
        for key, column in tensors.json_columns(document, sorted(dtypes)).items():
            if isinstance(column, list) and len(column) > most_rows:  # before the slow conversion
                raise invalid(
                    f"Input '{key}' has {len(column):,} rows, and the limit is {most_rows:,}. Send fewer."
                )
            request.inputs[key].CopyFrom(tensors.column_to_proto(key, column, dtypes[key]))
        response = self._service.predict(request, self._timeout, entrypoint="REST", cancellation=cancellation)
        return _json(tensors.json_reply(response.outputs, by_row="instances" in document))


def _model_spec(request: web.Request) -> ModelSpec:
    """The model, and the version or label, that a request's path names."""
    found = request.match_info
    # A colon in a name or label must be written %3A. The router has decoded that, so look at the raw path.
    if request.rel_url.raw_path.count(":") != (1 if "verb" in found else 0):
        raise _malformed(request)
    spec = ModelSpec(name=_valid_unicode(found["name"]))
    if "label" in found:
        spec.version_label = _valid_unicode(found["label"])
    if "version" in found:
        try:
            spec.version.value = int(found["version"])
        except ValueError:
            raise invalid("The version does not fit in 64 bits.") from None
    return spec


async def _no_route(request: web.Request) -> web.Response:
    """As in TF Serving, a wrong path or method is a 400 under /v1/, and a 404 elsewhere."""
    if request.path.lower().startswith("/v1/"):
        raise _malformed(request)
    return web.Response(status=404, text="Not found. The API is under /v1/models/.\n")


def _malformed(request: web.Request) -> ServingError:
    return invalid(
        f"Malformed request: {request.method} {request.rel_url.raw_path}. "
        "The routes are GET BASE, GET BASE/metadata and POST BASE:predict, "
        "where BASE is /v1/models/NAME, optionally with /versions/N or /labels/LABEL."
    )


def _playground_routes() -> list[web.RouteDef]:
    """One route for each file. The files are read now, so no request's path ever reaches the disk."""

    async def send(body: bytes, content_type: str, _request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    routes = []
    for file in (resources.files(__package__) / "playground").iterdir():
        if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/playground/{file.name}"
            routes.append(web.get(path, partial(send, file.read_bytes(), content_type)))
    return routes


def _valid_unicode(text: str) -> str:
    """Replace lone surrogates, which JSON and paths can hold and protobuf cannot."""
    return text.encode(errors="replace").decode()


def _as_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def _json(document: object, status: int = 200) -> web.Response:
    body = json.dumps(document, ensure_ascii=False).encode(errors="replace") + b"\n"
    return web.Response(body=body, status=status, content_type="application/json")
