"""The running server: its models, its ports, and shutdown."""

import logging
import signal
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Self

import grpc

from keras_transformer.runtime import load_text_ops
from keras_transformer.server import config, servable
from keras_transformer.server.config import Batching, Limits, join_address
from keras_transformer.server.rest import RestServer
from keras_transformer.server.rpc import RpcServer
from keras_transformer.server.service import Service
from keras_transformer.server.versions import Models

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 30
_LINGER_SECONDS = 3  # after the last prediction, for answers that are still on their way


class Server:
    """Serves at `address` and `rest_address`, from construction until `close`.

    A `config_file` takes the place of `model_name` and `base_path`. Port 0 picks a free one. Base paths are
    read again every `poll_seconds` and the file every `config_poll_seconds`, or never if that is 0.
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
        batching: Batching | None = None,
        limits: Limits | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        credentials: grpc.ServerCredentials | None = None,
        channel_arguments: Mapping[str, int | str] | None = None,
        rest_port: int | None = None,
        rest_timeout_seconds: float = 30,
        metrics_path: str | None = None,
    ) -> None:
        configs = config.configured_models(model_name, base_path, config_file)
        # Check the ports now, but open them after loading: an open port tells a probe that all is ready.
        host = config.check_ports(host, port, rest_port)
        load_text_ops()
        self._models = Models(configs, partial(servable.load, warm_up=warm_up), allow_early_labels)
        self.service = Service(self._models, limits or Limits(), batching or Batching())
        self._grpc = RpcServer(self.service, channel_arguments or {})
        self._secure = credentials is not None
        self._rest: RestServer | None = None
        self.rest_address: str | None = None
        try:
            if rest_port is not None:
                self._rest = RestServer(self.service, host, rest_port, rest_timeout_seconds, metrics_path)
                self.rest_address = join_address(host, self._rest.port)
            self.address = join_address(host, self._grpc.listen(join_address(host, port), credentials))
            if self._rest:
                self._rest.start()
        except BaseException:
            self.close()
            raise
        self._models.watch_versions(poll_seconds)
        if config_file and config_poll_seconds:
            self._models.watch_config(config_file, config_poll_seconds)

    def run_until_signalled(self) -> None:
        """Serve until SIGTERM or Ctrl-C, then close. A second signal ends the process at once."""
        signals = (signal.SIGINT, signal.SIGTERM)
        received: list[int] = []

        def note(number: int, _frame: object) -> None:
            # Not an Event, whose `set` would deadlock if the signal came while `wait` held its lock.
            received.append(number)
            for each in signals:
                signal.signal(each, signal.SIG_DFL)

        for each in signals:
            signal.signal(each, note)
        names = ", ".join(f"'{name}'" for name in self.service.model_names()) or "no model yet"
        logger.info("Serving %s over gRPC at %s%s", names, self.address, " with TLS" if self._secure else "")
        if self.rest_address:
            caution = ", without TLS" if self._secure else ""
            logger.info("REST and the playground are at http://%s/%s", self.rest_address, caution)
        while not received:
            time.sleep(0.1)
        logger.info("Stopping: requests in progress have %d seconds to finish", _DRAIN_SECONDS)
        self.close()

    def close(self) -> None:
        """Refuse new requests, let those in progress finish, and unload the models."""
        self._models.stop_watching()
        stopped = self._grpc.stop(_DRAIN_SECONDS)
        if rest := self._rest:
            self._rest = None
            rest.stop(_DRAIN_SECONDS)
        # gRPC waits for every open call, and one that watches health never ends. So cancel the calls that
        # remain once the predictions are over.
        last_busy = time.monotonic()
        while not stopped.wait(0.1):
            if self.service.in_progress:
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > _LINGER_SECONDS:
                self._grpc.stop(0)
        self.service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
