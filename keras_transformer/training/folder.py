"""What a run keeps in its model folder, beside the model. Nothing else there is ever touched."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from keras_transformer import artifacts, atomic
from keras_transformer.errors import UserError


class RunFolder:
    """The paths of a run's files, and the lock that admits one `train` at a time."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.metrics = root / "metrics.jsonl"
        self.curves = root / "curves.png"
        self.tensorboard = root / "tensorboard"
        self.training = root / artifacts.TRAINING
        self.checkpoints = self.training / "checkpoints"
        self.data = self.training / "data"
        self.record = self.training / "run.json"
        self.tokenizers = self.training / "source.model", self.training / "target.model"
        # This folder holds the lock, and marks the files above as a run's and not the user's.
        self._mark = self.training / ".keras-transformer"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock however the process ends."""
        self._check_free()
        self._mark.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._mark / "lock").acquire(blocking=False)
        except filelock.Timeout:
            advice = "Stop it, or pick another --out."
            raise UserError(f"{self.root} is in use by another `train`. {advice}") from None
        with lock:
            for folder in (self.root, self.training, self.checkpoints):
                atomic.remove_leftovers(folder)
            yield

    def _check_free(self) -> None:
        """Refuse a folder in which training would overwrite something that is not this run's."""
        kind = artifacts.kind_of(self.root)
        if kind is artifacts.Kind.FILE:
            raise UserError(f"{self.root} is a file. Name a folder with --out.")
        if kind is artifacts.Kind.MODEL:
            artifacts.read_manifest(self.root)  # refuses another program's, and a newer format
            if not self.record.exists():
                raise self.not_resumable()
        if self._mark.is_dir() or self.record.exists():  # copying a run may have dropped the mark
            return
        manifest = self.root / artifacts.MANIFEST
        for path in (manifest, self.metrics, self.curves, self.tensorboard, self.training):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise UserError(
                    f"{path} exists, and `train` needs that name. Move it, or pick another --out."
                )

    def not_resumable(self) -> UserError:
        return UserError(
            f"{self.root} holds a model but no run to resume, and training would replace it. "
            "Pick another --out."
        )
