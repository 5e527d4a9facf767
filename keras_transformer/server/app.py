"""The running server: its port, the thread that watches for versions, and shutdown."""

import logging
import signal
import threading
import time
from functools import partial
from pathlib import Path
from typing import Self

from keras_transformer.errors import UserError
from keras_transformer.runtime import load_text_ops
from keras_transformer.server import layout, loading, ports, rpc
from keras_transformer.server.service import Service
from keras_transformer.server.versions import ModelVersions

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 30


class Server:
    """Serves the highest version under `base_path` at `address`, from construction until `close`.

    Port 0 picks a free one. The base path is read again every `poll_seconds`, or never if that is 0.
    """

    def __init__(
        self,
        model_name: str,
        base_path: str | Path,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        poll_seconds: float = 1,
        warm_up: bool = True,
    ) -> None:
        if not model_name:
            raise UserError(
                "The model's name is empty. Give the one that clients will ask for in --model_name."
            )
        path = layout.check_base_path(base_path)
        # Check the port now, but open it after loading: an open port tells a probe that the model is ready.
        host = ports.check_address(host, port)
        load_text_ops()
        self._model = ModelVersions(model_name, path, partial(loading.load, warm_up=warm_up))
        self._model.start()

        self.service = Service([self._model])
        self._grpc = rpc.create_server(self.service)
        try:
            self.address = ports.join(host, self._grpc.add_insecure_port(ports.join(host, port)))
        except RuntimeError:
            self._model.close()
            raise UserError(
                f"Port {port} was taken while the model loaded. Choose another with --port."
            ) from None
        self._grpc.start()

        self._closing = threading.Event()
        self._watcher = threading.Thread(
            target=self._watch, args=(poll_seconds,), name="versions", daemon=True
        )
        self._watcher.start()

    def run_until_signalled(self) -> None:
        """Serve until SIGTERM or Ctrl-C, then close. A second signal ends the process at once."""
        signals = (signal.SIGINT, signal.SIGTERM)
        received: list[int] = []

        def note(number: int, _frame: object) -> None:
            received.append(number)  # setting an Event here could deadlock on the lock of an interrupted wait
            for each in signals:
                signal.signal(each, signal.SIG_DFL)

        for each in signals:
            signal.signal(each, note)
        logger.info("Serving '%s' over gRPC at %s", self._model.name, self.address)
        while not received:
            time.sleep(0.1)
        logger.info("Stopping: requests in progress have %d seconds to finish", _DRAIN_SECONDS)
        self.close()

    def close(self) -> None:
        """Refuse new requests, let those in progress finish, and unload the model."""
        self._closing.set()
        self._grpc.stop(_DRAIN_SECONDS).wait()
        self._watcher.join()
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self, poll_seconds: float) -> None:
        while poll_seconds > 0 and not self._closing.wait(poll_seconds):
            self._model.refresh()
