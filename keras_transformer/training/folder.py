"""A run's files, and the lock that lets one run at a time write them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from keras_transformer import artifacts, atomic
from keras_transformer.errors import UserError, either


class RunFolder:
    """What a run keeps in its model folder, beside the model. Nothing else there is ever touched."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.metrics = root / "metrics.jsonl"
        self.curves = root / "curves.png"
        self.tensorboard = root / "tensorboard"
        self.training = root / artifacts.TRAINING
        self.checkpoints = self.training / "checkpoints"
        self.data = self.training / "data"
        self.checkpointed = self.training / "checkpointed"  # an empty file: the run has had a checkpoint
        self.record = self.training / "run.json"
        self.tokenizers = self.training / "source.model", self.training / "target.model"
        # This folder holds the lock, and marks the files above as a run's and not the user's.
        self._mark = self.training / ".keras-transformer"

    @property
    def has_model(self) -> bool:
        """Whether a model is here, or enough of one that it may be rebuilt."""
        return artifacts.kind_of(self.root) is artifacts.Kind.MODEL or bool(
            artifacts.weights_files(self.root)
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock however the process ends."""
        self._check_free()
        self._mark.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._mark / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"{self.root} is in use by another `train`. Stop it, or use another folder."
            ) from None
        with lock:
            for folder in (self.root, self.training, self.checkpoints):
                atomic.remove_leftovers(folder)
            yield

    def _check_free(self) -> None:
        """Refuse a folder in which training would overwrite something that is not this run's."""
        kind = artifacts.kind_of(self.root)
        if kind is artifacts.Kind.FILE:
            raise UserError(f"{self.root} is a file. Name a folder for the model.")
        if kind is artifacts.Kind.MODEL:
            try:
                artifacts.read_manifest(self.root)  # refuses another program's, and a newer format
            except artifacts.Damaged:
                if not self.record.exists():  # with it, the run rebuilds its manifest
                    raise
        if self.has_model and not self.record.exists():
            raise UserError(f"{self.root} holds a model but no run to resume. {self.elsewhere}")
        if self._mark.is_dir() or self.record.exists():  # copying a run may have dropped the mark
            return
        manifest = self.root / artifacts.MANIFEST
        for path in (manifest, self.metrics, self.curves, self.tensorboard, self.training):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise UserError(
                    f"{path} exists, and `train` needs that name. Move it, or use another folder."
                )

    @property
    def elsewhere(self) -> str:
        """The remedy for a run that cannot go on."""
        if artifacts.kind_of(self.root) is not artifacts.Kind.MODEL:
            return "Train into another folder."
        option = either(f"parent={str(self.root)!r}", f"--from {self.root}")
        return f"Train into another folder, with {option} to go on from this model."
