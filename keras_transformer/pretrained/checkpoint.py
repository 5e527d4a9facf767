"""A published model in Hugging Face's layout, from the hub or from a folder. Nothing in it is ever run."""

import json
from collections.abc import Callable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from keras_transformer.checks import as_path
from keras_transformer.errors import UserError
from keras_transformer.pretrained import hub
from keras_transformer.pretrained.h5_file import read_h5
from keras_transformer.pretrained.safetensors_file import read_safetensors
from keras_transformer.pretrained.tensors import Loaders, Tensors
from keras_transformer.pretrained.torch_file import read_torch

CONFIG = "config.json"

# In order of preference.
_WEIGHT_FILES: dict[str, Callable[[Path], Loaders]] = {
    "model.safetensors": read_safetensors,
    "pytorch_model.bin": read_torch,
    "tf_model.h5": read_h5,
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Checkpoint:
    """`name` is the folder or the repository, and `revision` the repository's commit."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision

    @classmethod
    def open(cls, name_or_folder: str | PathLike) -> "Checkpoint":
        """A folder, or else a repository on the hub, whose files are downloaded as they are asked for."""
        path = as_path(name_or_folder)
        if name_or_folder and path.is_dir():
            return cls(str(path))
        if path.is_file():
            raise UserError(f"{path} is a file. Name the folder that holds {CONFIG} and the weights.")
        if not isinstance(name_or_folder, str) or not hub.is_name(name_or_folder):
            raise UserError(
                f"There is no folder {name_or_folder}. Name a folder that holds {CONFIG} and the weights, or "
                "a model on Hugging Face, such as google-t5/t5-small."
            )
        config = hub.download(name_or_folder, CONFIG)
        if config is None:
            raise UserError(
                f"{name_or_folder} is neither a folder nor a model on Hugging Face with a {CONFIG}. "
                "Check the spelling."
            )
        return cls(name_or_folder, hub.commit_of(config))

    def optional_file(self, name: str) -> Path | None:
        """None if the checkpoint has no such file. A failed download is an error, not an absence."""
        path = hub.download(self.name, name, self.revision) if self.revision else Path(self.name, name)
        if path is None or not path.is_file():
            return None
        try:
            with path.open("rb") as file:
                head = file.read(len(_LFS_POINTER))
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        if head == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.")
        return path

    def file(self, name: str) -> Path:
        if path := self.optional_file(name):
            return path
        raise UserError(f"{self.name} has no {name}.")

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        try:
            content = json.loads(path.read_bytes())  # as bytes, so that UTF-16 and byte-order marks are read
        except UnicodeDecodeError:
            raise UserError(f"{path} is not in UTF-8. Save it in that encoding.") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold one JSON object, in braces.")
        return content

    def optional_json(self, name: str) -> dict[str, Any]:
        return self.json(name) if self.optional_file(name) else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json(CONFIG)

    def tensors(self) -> Tensors:
        """The weights, of which none has been taken yet."""
        for name, read in _WEIGHT_FILES.items():
            if paths := self._whole_or_shards(name):
                loaders = {tensor: load for path in paths for tensor, load in read(path).items()}
                return Tensors(loaders, f"{name} of {self.name}")
        raise UserError(f"{self.name} has no weights: it has none of {', '.join(_WEIGHT_FILES)}.")

    def _whole_or_shards(self, name: str) -> list[Path]:
        if whole := self.optional_file(name):
            return [whole]
        index = self.optional_file(f"{name}.index.json")
        if index is None:
            return []
        shards = self.json(index.name).get("weight_map")
        if not (shards and isinstance(shards, dict) and all(map(_is_plain_name, shards.values()))):
            raise UserError(f"{index} is damaged: its weight_map must name a file beside it for each tensor.")
        return [self.file(shard) for shard in sorted(set(shards.values()))]


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
