"""A model folder's content without Keras: its settings and tokenizers, and its weights as arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays, Record
from keras_transformer.models.config import TransformerConfig
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer

STOCK_ATTENTION = "keras_transformer>MultiHeadAttention"


@dataclass(frozen=True)
class ModelInfo:
    """Everything that a model folder holds but the weights."""

    config: TransformerConfig
    attention: str  # the name under which its class is registered with Keras
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer  # the same object if the vocabulary is shared
    search: Record  # the fields of `SearchDefaults`
    languages: tuple[str, str] | None
    prefix: str
    history: Record  # settings, data hashes, scores, parent

    @classmethod
    def parse(cls, manifest: Record, files: Mapping[str, bytes], folder: Path) -> "ModelInfo":
        """From a model's manifest, and the content of each file by its role."""
        try:
            tokenizer = load_tokenizer(files["tokenizer"])
            return cls(
                TransformerConfig(**manifest["config"]),
                manifest["attention"],
                tokenizer,
                load_tokenizer(files["target_tokenizer"]) if "target_tokenizer" in files else tokenizer,
                manifest["search"],
                tuple(manifest["languages"]) if manifest["languages"] else None,
                manifest["prefix"],
                manifest["history"],
            )
        except (KeyError, TypeError) as error:
            raise artifacts.damaged_manifest(folder, error) from None

    def serialize(self, weights: Arrays) -> tuple[Record, dict[str, bytes]]:
        """The manifest's settings, and the content of each file by its role."""
        settings = {
            "languages": self.languages,
            "prefix": self.prefix,
            "config": self.config.as_stored(),
            "attention": self.attention,
            "search": self.search,
            "history": {"parent": None, **self.history},
        }
        files = {"weights": safetensors.numpy.save(weights), "tokenizer": self.tokenizer.serialized}
        if self.target_tokenizer != self.tokenizer:
            files["target_tokenizer"] = self.target_tokenizer.serialized
        return settings, files


def read_folder(folder: Path) -> tuple[ModelInfo, Arrays]:
    manifest, files = artifacts.read_model(folder)
    if "weights" not in files:
        raise artifacts.damaged_manifest(folder, KeyError("weights"))
    return ModelInfo.parse(manifest, files, folder), safetensors.numpy.load(files["weights"])
