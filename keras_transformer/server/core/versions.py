"""The models of a server and their versions: which are served, and the hand-over from one to the next."""

import ctypes
import gc
import logging
import platform
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from grpc import StatusCode

from keras_transformer.artifacts import list_versions
from keras_transformer.errors import UserError
from keras_transformer.protocol.messages import GetModelStatusResponse, Message
from keras_transformer.protocol.messages import ModelVersionStatus as Status
from keras_transformer.server.core.config import ModelConfig, check_policy, check_start, read_models
from keras_transformer.server.core.servable import Servable
from keras_transformer.server.core.status import ServingError, invalid, unexpected

logger = logging.getLogger(__name__)


def _heap_thread() -> ThreadPoolExecutor:
    """A thread that loads one version, and then idles until that version is unloaded.

    glibc gives each living thread its own heap. Versions that shared a heap would fragment it, and memory
    would grow with every swap.
    """
    return ThreadPoolExecutor(1, "version")


@dataclass(eq=False)
class _Version:
    """One attempt to load a version, and what came of it."""

    folder: Path
    fingerprint: object  # This was taken of the folder before loading.
    status: Message  # a ModelVersionStatus
    servable: Servable | None = None
    requests: int = 0  # This many requests are using the version now.
    heap_thread: ThreadPoolExecutor = field(default_factory=_heap_thread)


class ModelVersions:
    """The versions of one model. `config` says which to serve, and may be replaced at any time.

    Only one thread may call `refresh`. The other methods are safe from any thread.
    """

    def __init__(self, config: ModelConfig, load: Callable[[Path], Servable]) -> None:
        self.config = config
        self._load = load
        self._changed = threading.Condition()
        self._tried: dict[int, _Version] = {}  # This has the last attempt to load each number.
        self._available: dict[int, _Version] = {}
        self._retired: set[_Version] = set()  # These stay loaded until their requests have finished.
        self._stopped = False
        self._last_logged = ""

    def start(self) -> None:
        """Load the first versions. As in TF Serving, there is no fallback if one is broken."""
        folders = list_versions(self.config.base_path)
        for number in self.config.candidates(folders)[: self.config.latest]:
            if error := self._try_load(number, folders[number], at_start=True):
                raise UserError(
                    f"Cannot load {folders[number]}: {error.rstrip('. ')}. "
                    "If it is damaged, export the model again, or delete that version."
                )

    def refresh(self) -> None:
        """Scan the base path once. Load the highest versions that will load, and only then unload others."""
        config = self.config
        folders = self._scan(config)
        if folders is None:
            return
        candidates, wanted = config.candidates(folders), set[int]()
        for number in candidates:
            if len(wanted) == config.latest or self._stopped:
                break
            if self._ensure_loaded(number, folders[number]):
                wanted.add(number)
        with self._changed:
            all_broken = candidates and not wanted  # then the versions that are loaded keep serving
            if not all_broken and config is self.config and not self._stopped:
                for number in self._available.keys() - wanted:
                    self._retire(self._available.pop(number))

    @contextmanager
    def use(self, spec: Message) -> Iterator[tuple[int, Servable]]:
        """Hold a version, by default the highest available, so that it is not unloaded under a request."""
        with self._changed:
            version = self._find(spec)
            version.requests += 1
        try:
            assert version.servable is not None
            yield version.status.version, version.servable
        finally:
            with self._changed:
                version.requests -= 1
                if version.status.state == Status.UNLOADING:
                    self._changed.notify_all()

    def is_available(self, number: int) -> bool:
        return number in self._available

    def status(self, spec: Message) -> Message:
        """The status of the version that `spec` names, or else of all that were ever tried, highest first.

        As in TF Serving, a label is ignored.
        """
        with self._changed:
            versions = self._tried | self._available
            numbers = [spec.version.value] if spec.HasField("version") else sorted(versions, reverse=True)
            if not versions.keys() >= set(numbers):
                message = f"Could not find version {spec.version.value} of model '{spec.name}'."
                raise ServingError(StatusCode.NOT_FOUND, message)
            return GetModelStatusResponse(model_version_status=[versions[one].status for one in numbers])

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
                    version.servable.runner.close()
            self._changed.wait_for(lambda: not self._retired)

    def _find(self, spec: Message) -> _Version:
        number = spec.version.value if spec.HasField("version") else None
        if spec.HasField("version_label"):
            number = self.config.labels.get(spec.version_label)
            if number is None:
                raise _unknown_label(spec, self.config.labels)
        version = self._available.get(max(self._available, default=0) if number is None else number)
        if version is None:
            wanted = "no version" if number is None else f"no version {number}"
            others = f" Available: {', '.join(map(str, sorted(self._available)))}." if self._available else ""
            raise _not_found(f"model '{spec.name}' has {wanted} loaded.{others}")
        return version

    def _scan(self, config: ModelConfig) -> dict[int, Path] | None:
        try:
            folders = list_versions(config.base_path)
        except OSError as error:
            # A volume that drops out for a moment must not take the model down.
            self._log_once(f"Cannot read {config.base_path}: {error.strerror}. Serving what is loaded.")
            return None
        missing = ", ".join(map(str, sorted((config.specific or frozenset()) - folders.keys())))
        if missing or not folders:
            awaited = f"version {missing}" if missing else "a version"
            self._log_once(f"Waiting for {awaited} in {config.base_path}")
        else:
            self._last_logged = ""
        return folders

    def _log_once(self, message: str) -> None:
        """Log a problem when it appears, and not again at every scan."""
        if message != self._last_logged:
            logger.error("%s", message)
        self._last_logged = message

    def _ensure_loaded(self, number: int, folder: Path) -> bool:
        """Load this version, unless it is loaded or known to be broken. Returns whether it is available."""
        serving, last = self._available.get(number), self._tried.get(number)
        if serving and serving.folder == folder:
            return True
        if last and last.status.status.error_code and last.fingerprint == _fingerprint(folder):
            return False  # try again once its files change, as it may have been half copied
        if error := self._try_load(number, folder):
            logger.error(
                "Cannot load version %d of '%s' from %s: %s", number, self.config.name, folder, error
            )
        return not error

    def _try_load(self, number: int, folder: Path, *, at_start: bool = False) -> str:
        """Load a version and serve it. Returns the error's message, which is empty if there was none."""
        status = Status(version=number, state=Status.LOADING, status={})
        version = _Version(folder, _fingerprint(folder), status)
        with self._changed:
            self._tried[number] = version
        logger.info("Loading version %d of '%s' from %s", number, self.config.name, folder)
        failure = ""
        try:
            # The first load stays on the main thread, where Ctrl-C can interrupt it.
            version.servable = (
                self._load(folder) if at_start else version.heap_thread.submit(self._load, folder).result()
            )
        except ServingError as error:
            version.heap_thread.shutdown()
            # Keep only the code and message: the exception's traceback holds the half-loaded model.
            failure = error.message.encode(errors="replace").decode() or error.code.name
            with self._changed:
                status.state, status.status.error_code = Status.END, error.code.value[0]
                status.status.error_message = _without_paths(failure, folder)
        else:
            self._publish(number, version)
        _release_memory()  # optimising a graph leaves much garbage, and so does a failed load
        return failure

    def _publish(self, number: int, version: _Version) -> None:
        with self._changed:
            if self._stopped:
                self._retire(version)
                return
            if number in self._available:  # That version came from a former base path.
                self._retire(self._available[number])
            version.status.state, self._available[number] = Status.AVAILABLE, version
            logger.info("Version %d of '%s' is available", number, self.config.name)

    def _retire(self, version: _Version) -> None:
        version.status.state = Status.UNLOADING
        self._retired.add(version)
        threading.Thread(target=self._unload, args=(version,), name="unload", daemon=True).start()

    def _unload(self, version: _Version) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not version.requests)
            servable, version.servable = version.servable, None
        if servable is not None:
            servable.runner.close()
        version.heap_thread.shutdown()
        _release_memory()
        with self._changed:
            version.status.state = Status.END
            self._retired.remove(version)
            logger.info("Unloaded version %d of '%s'", version.status.version, self.config.name)
            self._changed.notify_all()


class Models:
    """All models by name, and the threads that keep them in step with the disk.

    The constructor loads `configs`, and raises `UserError` if that fails.
    """

    def __init__(
        self, configs: Sequence[ModelConfig], load: Callable[[Path], Servable], allow_early_labels: bool
    ) -> None:
        check_start(configs, allow_early_labels)
        self._load = load
        self._allow_early_labels = allow_early_labels
        # This dict is replaced as a whole and never changed, so that requests read it without a lock.
        self._models = {config.name: ModelVersions(config, load) for config in configs}
        self._removed: list[ModelVersions] = []
        self._closing, self._look_now = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []
        try:
            for model in self._models.values():
                model.start()
        except BaseException:
            self.close()
            raise

    def names(self) -> list[str]:
        return list(self._models)

    def get(self, name: str) -> ModelVersions:
        models = self._models
        if name not in models:
            raise _not_found(f"no model is named '{name}'. This server has: {', '.join(models) or 'none'}.")
        return models[name]

    def use(self, spec: Message) -> AbstractContextManager[tuple[int, Servable]]:
        """Hold the version that `spec` names, as `ModelVersions.use` does."""
        if not spec.name:
            raise invalid("Missing ModelSpec name: set model_spec.name.")
        if spec.HasField("version_label") and spec.name not in self._models:
            raise _unknown_label(spec)
        return self.get(spec.name).use(spec)

    def watch(self, seconds: float, config_file: str | Path | None, config_seconds: float) -> None:
        """Look at the base paths every `seconds`, or with 0 only when the configuration changes.

        The file has a thread of its own, so that moving a label never waits for a load.
        """
        self._threads = [threading.Thread(target=self._follow_versions, args=(seconds,), daemon=True)]
        if config_file and config_seconds:
            arguments = config_file, config_seconds
            self._threads.append(threading.Thread(target=self._follow_config, args=arguments, daemon=True))
        for thread in self._threads:
            thread.start()

    def stop_watching(self) -> None:
        self._closing.set()
        self._look_now.set()

    def close(self) -> None:
        self.stop_watching()
        for model in self._models.values():
            model.stop()
        for thread in self._threads:
            thread.join()
        for model in [*self._models.values(), *self._removed]:
            model.close()

    def _follow_versions(self, seconds: float) -> None:
        while not self._closing.is_set():
            self._look_now.wait(seconds or None)
            self._look_now.clear()
            for model in self._models.values():
                if self._closing.is_set():
                    return
                try:
                    model.refresh()
                except Exception as error:  # if this thread died, no version would ever load again
                    unexpected(error, f"looking for versions of '{model.config.name}'")

    def _follow_config(self, path: str | Path, seconds: float) -> None:
        last_logged = ""
        while not self._closing.wait(seconds):
            try:
                self._apply(read_models(path), path)
                last_logged = ""
            except UserError as error:
                if str(error) != last_logged:
                    logger.error("Keeping the configuration in use. %s", error)
                last_logged = str(error)
            except Exception as error:
                unexpected(error, f"reading {path}")

    def _apply(self, configs: Sequence[ModelConfig], path: str | Path) -> None:
        """Switch to a new configuration. If any part of it is refused, nothing changes."""
        before = self._models
        if list(configs) == [model.config for model in before.values()]:
            return
        for config in configs:
            check_policy(config)
            self._check_labels(config, before.get(config.name))
        logger.info("Following the change in %s", path)
        after = {}
        for config in configs:
            after[config.name] = before.get(config.name) or ModelVersions(config, self._load)
            after[config.name].config = config
        self._models = after
        for name in before.keys() - after.keys():
            before[name].stop()
            self._removed.append(before[name])
        self._look_now.set()

    def _check_labels(self, config: ModelConfig, model: ModelVersions | None) -> None:
        """A label in use may move only to an available version, even if early labels are allowed."""
        current = model.config.labels if model else {}
        for label, number in config.labels.items():
            if current.get(label) == number or (model and model.is_available(number)):
                continue
            if label in current or not self._allow_early_labels:
                raise UserError(
                    f"The label '{label}' of '{config.name}' names version {number}, which is not available. "
                    "Load that version first, and set the label once its state is AVAILABLE."
                )


def _not_found(why: str) -> ServingError:
    """Programs that wait for a model look for TF Serving's words."""
    return ServingError(StatusCode.NOT_FOUND, f"Servable not found for request: {why}")


def _unknown_label(spec: Message, labels: Collection[str] = ()) -> ServingError:
    known = f". The labels are: {', '.join(labels)}." if labels else ""
    return invalid(f"Unrecognized servable version label: {spec.version_label}{known}")


def _without_paths(message: str, folder: Path) -> str:
    """Hide the server's paths from clients. Files inside the version keep their relative names."""
    for known in (folder.resolve(), folder):
        message = message.replace(f"{known}/", "").replace(str(known), f"version {folder.name}")
    return re.sub(r"(?<![\w/.])(?:/[^\s/'\"]+){2,}", "...", message)


def _fingerprint(folder: Path) -> frozenset[tuple[Path, int, int]]:
    """A value that differs between folders, and changes whenever anything in `folder` does."""
    try:
        stats = {path: path.stat() for path in [folder, *folder.rglob("*")]}
    except OSError:  # The folder is being copied or deleted right now.
        return frozenset()
    return frozenset((path, stat.st_size, stat.st_ctime_ns) for path, stat in stats.items())


def _release_memory() -> None:
    """Give freed memory back to the system.

    TensorFlow's Python graph objects are in reference cycles, and glibc keeps what is freed in mid-heap.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
