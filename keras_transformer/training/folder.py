"""What a run keeps in its model folder, beside the model. Nothing else there is ever touched."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from keras_transformer import artifacts, atomic
from keras_transformer.errors import UserError


class RunFolder:
    """The paths of a run's files, its record, and the lock that admits one `train` at a time."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.metrics = root / "metrics.jsonl"
        self.curves = root / "curves.png"
        self.tensorboard = root / "tensorboard"
        self.training = root / artifacts.TRAINING
        self.checkpoints = self.training / "checkpoints"
        self.data = self.training / "data"
        self._record = self.training / "run.json"
        # This folder holds the lock, and marks the files above as a run's and not the user's.
        self._mark = self.training / ".keras-transformer"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock however the process ends."""
        self._check_free()
        self.training.mkdir(parents=True, exist_ok=True)
        self._mark.mkdir(exist_ok=True)
        lock = filelock.FileLock(self._mark / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"{self.root} is in use by another `train`. Stop it, or pick another --out."
            ) from None
        try:
            for folder in (self.root, self.training, self.checkpoints):
                atomic.remove_leftovers(folder)
            yield
        finally:
            lock.release()

    def _check_free(self) -> None:
        """Refuse a folder in which training would overwrite something that is not this run's."""
        kind = artifacts.kind_of(self.root)
        if kind is artifacts.Kind.FILE:
            raise UserError(f"{self.root} is a file. Name a folder with --out.")
        if kind is artifacts.Kind.MODEL:
            artifacts.read_manifest(self.root)  # refuses another program's, and a newer format
            if not self._record.exists():
                raise self.not_resumable()
        if self._mark.is_dir() or self._record.exists():  # copying a run may have dropped the mark
            return
        for path in (
            self.root / artifacts.MANIFEST,
            self.metrics,
            self.curves,
            self.tensorboard,
            self.training,
        ):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise UserError(
                    f"{path} exists, and `train` needs that name. Move it, or pick another --out."
                )

    def not_resumable(self) -> UserError:
        return UserError(
            f"{self.root} holds a model but no run to resume, and training would replace it. "
            "Pick another --out."
        )

    def read_record(self) -> dict[str, Any] | None:
        if not self._record.exists():
            return None
        try:
            record = dict(json.loads(self._record.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{self._record} is damaged ({error}). Restore it, or pick another --out."
            ) from None
        return artifacts.RUN_FORMAT.upgrade(record, self._record)

    def write_record(self, record: dict[str, Any]) -> None:
        atomic.write_bytes(self._record, artifacts.to_json(artifacts.RUN_FORMAT.stamp(record)))
