"""The models of a server, and the threads that keep them in step with the disk."""

import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from grpc import StatusCode

from keras_transformer.errors import UserError
from keras_transformer.server import model_config
from keras_transformer.server.model_config import ModelConfig
from keras_transformer.server.servable import Servable
from keras_transformer.server.status import ServingError, unexpected
from keras_transformer.server.versions import ModelVersions

logger = logging.getLogger(__name__)


class Models:
    """Loads `configs` as it is made, and raises `UserError` if that fails."""

    def __init__(
        self, configs: Sequence[ModelConfig], load: Callable[[Path], Servable], allow_early_labels: bool
    ) -> None:
        model_config.check_start(configs, allow_early_labels)
        self._load = load
        self._allow_early_labels = allow_early_labels
        # Replaced as a whole and never changed, so that requests read it without a lock.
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
            message = f"No model is named '{name}'. This server has: {', '.join(models) or 'none'}."
            raise ServingError(StatusCode.NOT_FOUND, message)
        return models[name]

    def watch_versions(self, seconds: float) -> None:
        """Look at the base paths every so often, or with 0 only when the configuration changes."""
        self._in_background("versions", lambda: self._follow_versions(seconds))

    def watch_config(self, path: str | Path, seconds: float) -> None:
        """In a thread of its own, so that moving a label never waits for a slow load."""
        self._in_background("config", lambda: self._follow_config(path, seconds))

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

    def _in_background(self, name: str, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name=name, daemon=True))
        self._threads[-1].start()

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
        complaint = ""
        while not self._closing.wait(seconds):
            try:
                self._apply(model_config.read_models(path), path)
                complaint = ""
            except UserError as error:
                if str(error) != complaint:
                    logger.error("Keeping the configuration in use. %s", error)
                complaint = str(error)
            except Exception as error:
                unexpected(error, f"reading {path}")

    def _apply(self, configs: Sequence[ModelConfig], path: str | Path) -> None:
        """All of a new configuration, or none of it."""
        before = self._models
        if list(configs) == [model.config for model in before.values()]:
            return
        for config in configs:
            model_config.check_policy(config)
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
        """A label that is in use moves only to a version that can answer, whatever the flag says."""
        current = model.config.labels if model else {}
        for label, number in config.labels.items():
            if current.get(label) == number or (model and model.is_available(number)):
                continue
            if label in current or not self._allow_early_labels:
                raise UserError(
                    f"The label '{label}' of '{config.name}' names version {number}, which is not available. "
                    "Load that version first, and set the label once its state is AVAILABLE."
                )
