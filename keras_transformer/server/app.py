"""The running server: its models, its ports, and shutdown."""

import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import grpc

from keras_transformer.server.core import config
from keras_transformer.server.core.config import Batching, Limits, join_address
from keras_transformer.server.core.http import RestServer
from keras_transformer.server.core.keys import Keys
from keras_transformer.server.core.servable import Loader
from keras_transformer.server.core.service import Service
from keras_transformer.server.core.versions import Models
from keras_transformer.server.core.wording import WordingFiles
from keras_transformer.server.libretranslate.routes import routes as libretranslate_routes
from keras_transformer.server.playground.routes import routes as playground_routes
from keras_transformer.server.tf_serving.rest import routes as tf_serving_routes
from keras_transformer.server.tf_serving.rpc import RpcServer

logger = logging.getLogger(__name__)

REST_APIS = (playground_routes, libretranslate_routes, tf_serving_routes)

_DRAIN_SECONDS = 30
_LINGER_SECONDS = 3  # Answers that are still being sent get this long after the last prediction.


class Server(AbstractContextManager):
    """Serves at `address` and `rest_address`, from construction until `close`.

    A `config_file` takes the place of `model_name` and `base_path`. Port 0 picks a free one. Base paths are
    read again every `poll_seconds` and the file every `config_poll_seconds`, or never if that is 0.
    `start_tensorflow` is called before a SavedModel is loaded, and so never if all exports are ONNX.
    """

    def __init__(
        self,
        model_name: str = "default",
        base_path: str | Path = "",
        *,
        config_file: str | Path | None = None,
        config_poll_seconds: float = 0,
        allow_early_labels: bool = False,
        poll_seconds: float = 1,
        warm_up: bool = True,
        onnx_threads: int | None = None,
        start_tensorflow: Callable[[], None] | None = None,
        batching: Batching | None = None,
        limits: Limits | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        credentials: grpc.ServerCredentials | None = None,
        channel_arguments: Mapping[str, int | str] | None = None,
        rest_port: int | None = None,
        rest_timeout_seconds: float = 30,
        metrics_path: str | None = None,
        api_keys: Keys | None = None,
        cors: bool = False,
        memory_files: Sequence[str | Path] = (),
        glossary_files: Sequence[str | Path] = (),
    ) -> None:
        configs = config.configured_models(model_name, base_path, config_file)
        # Check the ports now, but open them after loading: an open port tells a probe that all is ready.
        host = config.check_ports(host, port, rest_port)
        models = Models(configs, Loader(warm_up, onnx_threads, start_tensorflow), allow_early_labels)
        self.service = Service(models, limits or Limits(), batching or Batching(), bool(metrics_path))
        keys = api_keys or Keys()
        self._grpc = RpcServer(self.service, channel_arguments or {}, keys)
        self._secure = credentials is not None
        self._rest: RestServer | None = None
        try:
            self.service.files = WordingFiles(memory_files, glossary_files, self.service.translators)
            self.address = join_address(host, self._grpc.listen(join_address(host, port), credentials))
            if rest_port is not None:
                self._rest = RestServer(
                    self.service, REST_APIS, host, rest_port, rest_timeout_seconds, metrics_path, keys, cors
                )
        except BaseException:
            self.close()
            raise
        self.rest_address = self._rest.address if self._rest else None
        models.watch(poll_seconds, config_file, config_poll_seconds)

    def run_until_signalled(self) -> None:
        """Serve until SIGTERM or Ctrl-C, then close. A second signal ends the process at once."""
        signals = (signal.SIGINT, signal.SIGTERM)
        with suppress(KeyboardInterrupt):
            for each in signals:
                signal.signal(each, signal.default_int_handler)
            names = ", ".join(f"'{name}'" for name in self.service.models.names()) or "no model yet"
            logger.info(
                "Serving %s over gRPC at %s%s", names, self.address, " with TLS" if self._secure else ""
            )
            if self.rest_address:
                caution = ", without TLS" if self._secure else ""
                logger.info("REST and the playground are at http://%s/%s", self.rest_address, caution)
            while True:
                time.sleep(0.1)  # a signal that reaches another thread does not end this one's sleep
        for each in signals:
            signal.signal(each, signal.SIG_DFL)
        logger.info("Stopping: requests in progress have %d seconds to finish", _DRAIN_SECONDS)
        self.close()

    def close(self) -> None:
        """Refuse new requests, let those in progress finish, and unload the models."""
        self.service.models.stop_watching()
        stopped = self._grpc.stop(_DRAIN_SECONDS)
        if self._rest:
            self._rest.stop(_DRAIN_SECONDS)
        # gRPC waits for every open call, and one that watches health never ends. So cancel the calls that
        # remain once the predictions are over.
        last_busy = time.monotonic()
        while not stopped.wait(0.1):
            if self.service.in_progress:
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > _LINGER_SECONDS:
                self._grpc.stop(0)
        self.service.close()

    def __exit__(self, *_: object) -> None:
        self.close()
