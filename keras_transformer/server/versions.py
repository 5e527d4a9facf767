"""The versions of one model: which are served, and the hand-over from one to the next."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from grpc import StatusCode
from tensorflow_serving.apis.get_model_status_pb2 import ModelVersionStatus as Status
from tensorflow_serving.apis.model_pb2 import ModelSpec

from keras_transformer.artifacts import list_versions
from keras_transformer.errors import UserError
from keras_transformer.server import layout, memory
from keras_transformer.server.model_config import ModelConfig
from keras_transformer.server.servable import Servable
from keras_transformer.server.status import ServingError, invalid

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Version:
    number: int
    folder: Path
    fingerprint: object
    state: int = Status.LOADING
    servable: Servable | None = None
    error: tuple[StatusCode, str] | None = None
    requests: int = 0


class ModelVersions:
    """Serves what `config` asks for, which may be replaced. One thread calls `refresh`; any, the rest."""

    def __init__(self, config: ModelConfig, load: Callable[[Path], Servable]) -> None:
        self.config = config
        self._load = load
        self._changed = threading.Condition()
        self._tried: dict[int, _Version] = {}  # the last attempt at each number
        self._available: dict[int, _Version] = {}
        self._retired: set[_Version] = set()  # still loaded, for the requests that hold them
        self._stopped = False
        self._complaint = ""

    def start(self) -> None:
        """Load the first versions. As in TF Serving, there is no fallback if one is broken."""
        folders = list_versions(layout.check_base_path(self.config.base_path))
        for number in self.config.candidates(folders)[: self.config.latest]:
            if error := self._try(number, folders[number]):
                raise UserError(
                    f"Cannot load {folders[number]}: {error.rstrip('. ')}. "
                    "Export the model again, or delete that version."
                )

    def refresh(self) -> None:
        """Look at the base path once. Load the best versions that are whole, and only then drop others."""
        config = self.config
        folders = self._scan(config)
        if folders is None:
            return
        candidates, wanted = config.candidates(folders), set[int]()
        for number in candidates:
            if len(wanted) == config.latest or self._stopped:
                break
            if self._ensure(number, folders[number]):
                wanted.add(number)
        with self._changed:
            if (wanted or not candidates) and config is self.config and not self._stopped:
                for number in self._available.keys() - wanted:
                    self._retire(self._available.pop(number))

    @contextmanager
    def use(self, spec: ModelSpec) -> Iterator[tuple[int, Servable]]:
        """Hold a version, by default the highest available, so that it is not unloaded under a request."""
        with self._changed:
            version = self._find(spec)
            version.requests += 1
        try:
            assert version.servable is not None
            yield version.number, version.servable
        finally:
            with self._changed:
                version.requests -= 1
                if version.state == Status.UNLOADING:
                    self._changed.notify_all()

    def is_available(self, number: int) -> bool:
        return number in self._available

    def statuses(self) -> list[Status]:
        """Every version that was ever tried, highest first."""
        with self._changed:
            versions = self._tried | self._available
            return [_status(versions[number]) for number in sorted(versions, reverse=True)]

    def stop(self) -> None:
        """Load nothing more, and unload each version once its requests have finished."""
        with self._changed:
            self._stopped = True
            while self._available:
                self._retire(self._available.popitem()[1])

    def close(self) -> None:
        """Unload everything now, cancelling the runs still in progress."""
        self.stop()
        with self._changed:
            for version in self._retired:
                if version.servable is not None:
                    version.servable.close()
            self._changed.wait_for(lambda: not self._retired)

    def _find(self, spec: ModelSpec) -> _Version:
        number = spec.version.value if spec.HasField("version") else None
        if spec.HasField("version_label"):
            number = self.config.labels.get(spec.version_label)
            if number is None:
                raise unknown_label(spec, self.config.labels)
        version = self._available.get(max(self._available, default=0) if number is None else number)
        if version is None:
            wanted = "no version" if number is None else f"no version {number}"
            others = f" Available: {', '.join(map(str, sorted(self._available)))}." if self._available else ""
            raise ServingError(StatusCode.NOT_FOUND, f"Model '{spec.name}' has {wanted} loaded.{others}")
        return version

    def _scan(self, config: ModelConfig) -> dict[int, Path] | None:
        try:
            folders = list_versions(config.base_path)
        except OSError as error:
            # A volume that drops out for a moment must not take the model down.
            self._complain(f"Cannot read {config.base_path}: {error.strerror}. Serving what is loaded.")
            return None
        missing = ", ".join(map(str, sorted((config.specific or frozenset()) - folders.keys())))
        self._complain(
            f"Waiting for {f'version {missing}' if missing else 'a version'} in {config.base_path}"
            if missing or not folders
            else ""
        )
        return folders

    def _complain(self, message: str) -> None:
        """Once, not at every look."""
        if message and message != self._complaint:
            logger.error("%s", message)
        self._complaint = message

    def _ensure(self, number: int, folder: Path) -> bool:
        """Whether this version is available, after loading it if that is worth a try."""
        serving, last = self._available.get(number), self._tried.get(number)
        if serving and serving.folder == folder:
            return True
        if last and last.error and (last.folder, last.fingerprint) == (folder, layout.fingerprint(folder)):
            return False  # until its files change: it may have been half copied
        if error := self._try(number, folder):
            logger.error("Cannot load version %d of '%s': %s", number, self.config.name, error)
        return not error

    def _try(self, number: int, folder: Path) -> str | None:
        """Load a version and serve it, or say why not."""
        version = _Version(number, folder, layout.fingerprint(folder))
        with self._changed:
            self._tried[number] = version
        logger.info("Loading version %d of '%s' from %s", number, self.config.name, folder)
        try:
            version.servable = self._load(folder)
        except ServingError as error:
            # Not the exception itself, whose traceback holds the half-loaded model.
            with self._changed:
                version.state, version.error = Status.END, (error.code, error.message or error.code.name)
        else:
            self._publish(version)
        memory.release()  # what optimising the graph took, or all of a failed load
        return version.error[1] if version.error else None

    def _publish(self, version: _Version) -> None:
        with self._changed:
            if self._stopped:
                self._retire(version)
                return
            if version.number in self._available:  # from a former base path
                self._retire(self._available[version.number])
            version.state, self._available[version.number] = Status.AVAILABLE, version
            logger.info("Version %d of '%s' is available", version.number, self.config.name)

    def _retire(self, version: _Version) -> None:
        version.state = Status.UNLOADING
        self._retired.add(version)
        threading.Thread(target=self._unload, args=(version,), name="unload", daemon=True).start()

    def _unload(self, version: _Version) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not version.requests)
            servable, version.servable = version.servable, None
        if servable is not None:
            servable.close()
        memory.release()
        with self._changed:
            version.state = Status.END
            self._retired.remove(version)
            logger.info("Unloaded version %d of '%s'", version.number, self.config.name)
            self._changed.notify_all()


def unknown_label(spec: ModelSpec, labels: Collection[str] = ()) -> ServingError:
    known = f". The labels are: {', '.join(labels)}." if labels else ""
    return invalid(f"Unrecognized servable version label: {spec.version_label}{known}")


def _status(version: _Version) -> Status:
    code, message = version.error or (StatusCode.OK, "")
    return Status(
        version=version.number,
        state=version.state,
        status={"error_code": code.value[0], "error_message": message},
    )
