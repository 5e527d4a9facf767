"""A published model in Hugging Face's layout, from the hub or from a folder. Nothing in it is ever run."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import huggingface_hub
import sentencepiece
import yaml
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from keras_transformer.checks import as_path
from keras_transformer.errors import UserError
from keras_transformer.files.reading import read_text
from keras_transformer.languages.directions import Group, LanguageRequest, TaskPrompt
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.tensor_file import Deferred
from keras_transformer.pretrained.tensors import Tensors, read_h5, read_safetensors, read_torch
from keras_transformer.text.tokenizer import Tokenizer

CONFIG = "config.json"

# The first of these files that a model has is used.
_READERS = {"model.safetensors": read_safetensors, "pytorch_model.bin": read_torch, "tf_model.h5": read_h5}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@dataclass(frozen=True)
class Imported:
    """What a family's reader makes of a checkpoint. The weights are read, and checked, when they are used."""

    family: str  # a key of the table of licences in importing.py
    config: TransformerConfig
    weights: dict[str, Deferred]
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer
    beam_size: int = 4
    prompt: TaskPrompt = TaskPrompt()  # noqa: RUF009 (it is immutable)
    group: Group | None = None  # its directions, if it has a choice
    declared: LanguageRequest = LanguageRequest()  # noqa: RUF009 (the languages that its files name)


class PublishedModel:
    """The files of a published model. `name` is a folder, or a repository whose commit is `revision`."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision

    @classmethod
    def open(cls, name_or_folder: str | PathLike) -> "PublishedModel":
        """A folder, or else a repository on the hub, whose files are downloaded as they are asked for."""
        path = as_path(name_or_folder)
        if name_or_folder and path.is_dir():
            return cls(str(path))
        if path.is_file():
            raise UserError(f"{path} is a file. Name the folder that holds {CONFIG} and the weights.")
        name = name_or_folder if isinstance(name_or_folder, str) else ""  # a Path is never a repository
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise UserError(
                f"There is no folder {name_or_folder}. Name a folder that holds {CONFIG} and the weights, or "
                "a model on Hugging Face, such as google-t5/t5-small."
            ) from None
        if (config := _download(name, CONFIG)) is None:
            raise UserError(f"{name} is neither a folder nor a model on Hugging Face with a {CONFIG}.")
        return cls(name, config.parent.name)  # the cache keeps a file in `snapshots/COMMIT/`

    def optional_file(self, name: str) -> Path | None:
        """The file's path, or None if there is none. A failed download is an error, not an absence."""
        path = _download(self.name, name, self.revision) if self.revision else Path(self.name, name)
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
        text = read_text(path)
        try:
            content = json.loads(text)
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

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.optional_json("tokenizer_config.json")

    @cached_property
    def generation(self) -> dict[str, Any]:
        """The settings of its search, which older checkpoints keep in config.json."""
        return {**self.config, **self.optional_json("generation_config.json")}

    @cached_property
    def card(self) -> dict[str, Any]:
        """The YAML metadata of its model card, which is empty if the card is missing or unreadable."""
        with suppress(UserError, yaml.YAMLError, RecursionError):
            if head := re.match(r"\s*---\s*\n(.*?)\n---", read_text(self.file("README.md")), re.DOTALL):
                # This loader leaves every value a string. Others would read Norwegian's `no` as false.
                metadata = yaml.load(head[1], yaml.BaseLoader)
                return metadata if isinstance(metadata, dict) else {}
        return {}

    def tokenizer_class(self, *supported: str) -> str | None:
        """The tokenizer class that its files name, if any. One that is not `supported` is refused."""
        named = self.tokenizer_config.get("tokenizer_class") or self.config.get("tokenizer_class")
        if named in (None, "PreTrainedTokenizerFast", "TokenizersBackend"):
            return None
        if (kind := str(named).removesuffix("Fast")) not in supported:
            allowed = " or ".join(supported)
            raise UserError(
                f"{self.name} has a {kind}, and this architecture is supported only with {allowed}."
            )
        return kind

    def added_tokens(self) -> dict[str, int]:
        """The ids of the tokens that `transformers` keeps beside the tokenizer's model."""
        try:
            listed = self.tokenizer_config.get("added_tokens_decoder", {}).items()
            added = {token["content"]: int(index) for index, token in listed}
            added = added or self.optional_json("added_tokens.json")
            if not added:  # this file is large
                listed = self.optional_json("tokenizer.json").get("added_tokens", [])
                added = {token["content"]: token["id"] for token in listed}
            if all(type(index) is int and index >= 0 for index in added.values()):
                return added
        except UserError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError):
            pass
        raise UserError(f"The tokenizer of {self.name} is damaged: each added token needs a text and an id.")

    def required(self, name: str) -> Any:
        """That setting of config.json, which must be there."""
        if self.config.get(name) is None:
            raise UserError(f"The {CONFIG} of {self.name} has no {name}.")
        return self.config[name]

    def supported(self, name: str, default: Any, choices: Collection[Any] = ()) -> Any:
        """That setting of config.json, if our layers can express it. Without `choices`, only `default` is."""
        value, choices = self.config.get(name, default), list(choices or [default])
        if value not in choices:
            allowed = " or ".join(map(repr, choices))
            raise UserError(f"{self.name} has {name}={value!r}, and only {allowed} is supported.")
        return value

    def sentencepiece_model(self, name: str) -> tuple[bytes, Any]:
        """The file's content, and a processor that has loaded it."""
        if not self.optional_file(name) and self.optional_file("tokenizer.json"):
            raise UserError(
                f"{self.name} has no {name}, which `transformers` no longer saves. Copy it from the model "
                "that this one was fine-tuned from."
            )
        content, processor = self.file(name).read_bytes(), sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(content)
        except (RuntimeError, OSError, ValueError):
            raise UserError(f"{self.file(name)} is damaged: it is no SentencePiece model.") from None
        return content, processor

    def tensors(self) -> Tensors:
        """The weights, of which none has been taken yet."""
        for name, read in _READERS.items():
            if paths := self._whole_or_shards(name):
                return Tensors(paths, read, f"{name} of {self.name}")
        raise UserError(f"{self.name} has no weights: it has none of {', '.join(_READERS)}.")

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


def _download(repository: str, name: str, commit: str | None = None) -> Path | None:
    """The file's place in the cache, or None if the repository is known not to have it."""
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))
    except errors.GatedRepoError:
        raise UserError(
            f"{repository} is gated, so {name} cannot be downloaded. Accept its terms on Hugging Face, and "
            "set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{repository} is neither a folder nor a public model on Hugging Face. Check the spelling; for a "
            "private model, set HF_TOKEN."
        ) from None
    except Exception as error:  # the client also raises its HTTP library's errors, and the disk's
        cause = error.__cause__ or error
        if _is_absent(error, repository, name, commit):
            return None
        reason = str(cause).partition("\n")[0].rstrip(".") or type(cause).__name__
        raise UserError(
            f"{name} of {repository} could not be downloaded: {reason}. Check the connection, or download "
            "the model elsewhere and name its folder."
        ) from None


def _is_absent(error: Exception, repository: str, name: str, commit: str | None) -> bool:
    """Whether a download failed because the repository has no such file."""
    # Mirrors answer with a bare 404, which the client reports as a lost connection.
    for link in (error, error.__cause__):
        if isinstance(link, errors.HfHubHTTPError) and link.response.status_code == 404:
            return True
    # Offline, the cache may remember that the file does not exist. It then gives neither a path nor None.
    cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
    return not isinstance(cached, str | None)
