"""Checkpoints: one file each, written atomically, with a checksum, holding all that a resume needs."""

import dataclasses
import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from keras_transformer import artifacts, atomic
from keras_transformer.artifacts import Arrays
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights
from keras_transformer.optimization.keras_compat import adam_moments
from keras_transformer.optimization.step import inner_optimizer
from keras_transformer.progress import logger

_NAME = re.compile(r"step-(\d+)\.safetensors")
_WEIGHTS = "weights/"


@dataclass
class RunState:
    """A run's state, apart from its arrays. The data position and the dropout masks follow from the step."""

    step: int = 0
    seconds: float = 0.0  # the time spent so far, over all starts
    best: dict[str, Any] | None = None  # the best validation result up to this step
    before: dict[str, Any] | None = None  # the parent model's validation result
    stale: int = 0  # validations since the best
    ended: bool = False  # steps, time or patience ran out at this step
    minutes: float | None = None  # the recipe's `minutes` at this step


@dataclass(frozen=True)
class Checkpoint:
    """A run at one step: its state, and the weights and the optimizer's variables as named arrays."""

    state: RunState
    arrays: Arrays

    @classmethod
    def of(cls, model: Transformer, state: RunState) -> "Checkpoint":
        return cls(state, {name: np.array(variable.numpy()) for name, variable in _variables(model).items()})

    @classmethod
    def initial(cls, weights: Arrays) -> "Checkpoint":
        """Step 0 of a run, with its parent model's weights, or with none."""
        return cls(RunState(), {_WEIGHTS + name: array for name, array in weights.items()})

    @property
    def weights(self) -> Arrays:
        names = [name for name in self.arrays if name.startswith(_WEIGHTS)]
        return {name.removeprefix(_WEIGHTS): self.arrays[name] for name in names}

    def restore(self, model: Transformer) -> None:
        variables, arrays = _variables(model), dict(self.arrays)
        # A run may change precision when it resumes, and only float16 has a loss scale. If just one side has
        # it, leave it out.
        for name in variables.keys() ^ arrays.keys():
            if name.startswith("loss_scale/"):
                del (variables if name in variables else arrays)[name]
        assign_weights(variables, arrays)

    def write(self, folder: Path) -> None:
        state = json.dumps(artifacts.CHECKPOINT_FORMAT.stamp(dataclasses.asdict(self.state)))
        metadata = {"state": state, "crc32": _checksum(state, self.arrays)}
        content = safetensors.numpy.save(self.arrays, metadata)
        folder.mkdir(exist_ok=True)
        atomic.write_bytes(folder / f"step-{self.state.step:08d}.safetensors", content)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint | None":
        """Read a checkpoint. If the file is damaged, say so and return None."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata()
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if _checksum(metadata["state"], arrays) != metadata["crc32"]:
                raise ValueError("its checksum is wrong")
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            logger.info(f"The checkpoint {path} is damaged ({error}), and is passed over.")
            return None
        state = artifacts.CHECKPOINT_FORMAT.upgrade(json.loads(metadata["state"]), path)
        return cls(RunState(**state), arrays)


def saved(folder: Path) -> dict[int, Path]:
    """Each checkpoint's file by its step, oldest first."""
    matches = [(_NAME.fullmatch(path.name), path) for path in folder.glob("step-*")]
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def newest_good(folder: Path) -> Checkpoint | None:
    for path in reversed(saved(folder).values()):
        if checkpoint := Checkpoint.read(path):
            return checkpoint
        path.replace(path.with_suffix(".damaged"))  # pruning and averaging must not count it
    return None


def to_average(folder: Path, every: int, count: int) -> list[Path]:
    """The last `count` checkpoints, counting only the newest and those at multiples of `every`.

    Others, such as one saved on Ctrl-C, are left out so that an interruption does not change the result.
    """
    files = saved(folder)
    return [path for step, path in files.items() if step % every == 0 or step == max(files)][-count:]


def prune(folder: Path, every: int, count: int) -> None:
    """Delete checkpoints that will not be averaged. The last two stay, in case the newest is damaged."""
    files = list(saved(folder).values())
    for path in set(files) - {*to_average(folder, every, count + 1), *files[-2:]}:
        path.unlink()


def average(paths: Iterable[Path]) -> tuple[Arrays, list[int]]:
    """The mean weights (section 6.1) of the undamaged files, and their steps."""
    sums: Arrays = {}
    steps = []
    for checkpoint in filter(None, map(Checkpoint.read, paths)):
        for name, array in checkpoint.weights.items():
            sums[name] = array.astype("float64") + sums.get(name, 0)
        steps.append(checkpoint.state.step)
    return {name: (total / len(steps)).astype("float32") for name, total in sums.items()}, steps


def _variables(model: Transformer) -> dict[str, keras.Variable]:
    """All that a checkpoint holds. Adam's moments are named after their weights, so no order matters."""
    weights, adam = named_weights(model), inner_optimizer(model)
    variables = {"iterations": adam.iterations, **{_WEIGHTS + name: v for name, v in weights.items()}}
    for name, weight in weights.items():
        if weight.trainable:
            variables[f"momentum/{name}"], velocity = adam_moments(adam, weight)
            if velocity is not None:
                variables[f"velocity/{name}"] = velocity
    if model.optimizer is not adam:  # float16
        variables["loss_scale/scale"] = model.optimizer.dynamic_scale
        variables["loss_scale/good_steps"] = model.optimizer.step_counter
    return variables


def _checksum(state: str, arrays: Arrays) -> str:
    checksum = zlib.crc32(state.encode())
    for name in sorted(arrays):
        described = f"{name}{arrays[name].shape}{arrays[name].dtype}".encode()
        checksum = zlib.crc32(arrays[name].reshape(-1).data, zlib.crc32(described, checksum))
    return f"{checksum:08x}"
