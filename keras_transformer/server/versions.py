"""The versions of one model: which is served, and the hand-over from one to the next."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from grpc import StatusCode
from tensorflow_serving.apis.get_model_status_pb2 import ModelVersionStatus as Status

from keras_transformer.errors import UserError
from keras_transformer.server import layout
from keras_transformer.server.servable import Servable
from keras_transformer.server.status import ServingError

logger = logging.getLogger(__name__)


@dataclass
class _Version:
    number: int
    fingerprint: object
    state: int = Status.LOADING
    servable: Servable | None = None
    error: tuple[StatusCode, str] | None = None
    requests: int = 0


class ModelVersions:
    """Serves the highest version under a base path. One thread calls `refresh`; any may call the rest."""

    def __init__(self, name: str, base_path: Path, load: Callable[[Path], Servable]) -> None:
        self.name = name
        self._base_path = base_path
        self._load = load
        self._lock = threading.Lock()
        self._versions: dict[int, _Version] = {}
        self._unreadable = False

    def start(self) -> None:
        """Load the highest version. As in TF Serving, there is no fallback if it is broken."""
        folders = layout.list_versions(layout.check_base_path(self._base_path))
        number = max(folders)
        try:
            self._switch_to(number, folders[number])
        except ServingError as error:
            raise UserError(
                f"Cannot load {folders[number]}: {error.message.rstrip('. ')}. "
                "Export the model again, or delete that version."
            ) from None

    def refresh(self) -> None:
        """Look at the base path once, and follow what changed."""
        folders = self._scan()
        if folders is None:
            return
        if not folders:
            with self._lock:
                self._retire_available()
            return
        number = max(folders)
        if self._should_load(number, folders[number]):
            try:
                self._switch_to(number, folders[number])
            except ServingError as error:
                logger.error("Cannot load version %d of '%s': %s", number, self.name, error.message)

    @contextmanager
    def use(self, number: int | None) -> Iterator[tuple[int, Servable]]:
        """Hold a version, by default the highest available, so that it is not unloaded under a request."""
        with self._lock:
            available = {v.number: v for v in self._versions.values() if v.state == Status.AVAILABLE}
            version = available.get(max(available, default=0) if number is None else number)
            if version is None or version.servable is None:
                wanted = "no version" if number is None else f"no version {number}"
                others = f" Available: {', '.join(map(str, sorted(available)))}." if available else ""
                raise ServingError(StatusCode.NOT_FOUND, f"Model '{self.name}' has {wanted} loaded.{others}")
            version.requests += 1
        try:
            yield version.number, version.servable
        finally:
            with self._lock:
                version.requests -= 1
                if version.state == Status.UNLOADING and not version.requests:
                    self._unload(version)

    def statuses(self) -> list[Status]:
        """Every version that was ever tried, highest first."""
        with self._lock:
            return [_status(self._versions[number]) for number in sorted(self._versions, reverse=True)]

    def close(self) -> None:
        """Unload everything, cancelling the runs still in progress."""
        with self._lock:
            for version in self._versions.values():
                self._unload(version)

    def _scan(self) -> dict[int, Path] | None:
        try:
            folders = layout.list_versions(self._base_path)
        except OSError as error:
            # A volume that drops out for a moment must not take the model down.
            if not self._unreadable:
                logger.error("Cannot read %s: %s. Serving what is loaded.", self._base_path, error.strerror)
            self._unreadable = True
            return None
        self._unreadable = False
        return folders

    def _should_load(self, number: int, folder: Path) -> bool:
        version = self._versions.get(number)
        if version is None:
            return True
        if version.error:  # it may have been half copied
            return version.fingerprint != layout.fingerprint(folder)
        return version.state == Status.END

    def _switch_to(self, number: int, folder: Path) -> None:
        version = _Version(number, layout.fingerprint(folder))
        with self._lock:
            self._versions[number] = version
        logger.info("Loading version %d of '%s' from %s", number, self.name, folder)
        try:
            servable = self._load(folder)
        except ServingError as error:
            with self._lock:
                # Not the exception itself, whose traceback holds the half-loaded model.
                version.state, version.error = Status.END, (error.code, error.message)
            raise
        with self._lock:
            logger.info("Version %d of '%s' is available", number, self.name)
            self._retire_available()
            version.state, version.servable = Status.AVAILABLE, servable

    def _retire_available(self) -> None:
        for version in self._versions.values():
            if version.state == Status.AVAILABLE:
                version.state = Status.UNLOADING
                if not version.requests:  # otherwise the last request to finish unloads it
                    self._unload(version)

    def _unload(self, version: _Version) -> None:
        if version.servable is not None:
            version.servable.close()
            version.state, version.servable = Status.END, None
            logger.info("Unloaded version %d of '%s'", version.number, self.name)


def _status(version: _Version) -> Status:
    code, message = version.error or (StatusCode.OK, "")
    return Status(
        version=version.number,
        state=version.state,
        status={"error_code": code.value[0], "error_message": message},
    )
