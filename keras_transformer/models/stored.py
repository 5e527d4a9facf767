"""A model folder's content without Keras: its settings and tokenizers, and its weights as arrays."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path

import safetensors.numpy

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays, Content, Record
from keras_transformer.checks import check_amount, check_flag, check_names, check_size
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.shapes import check_shapes
from keras_transformer.models.weights_file import Weights, WeightsFile
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer

STOCK_ATTENTION = "keras_transformer>MultiHeadAttention"

# The engines check the ranges, which are theirs.
_SEARCH_CHECKS: dict[str, Callable[[str, object], None]] = {
    "beam_size": check_size,
    "length_penalty": partial(check_amount, zero=True),
    "split": check_flag,
    "protect": check_flag,
}


@dataclass(frozen=True)
class ModelInfo:
    """Everything that a model folder holds but the weights."""

    config: TransformerConfig
    attention: str  # the name under which its class is registered with Keras
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer  # the same object if the vocabulary is shared
    search: Record  # the fields of `SearchDefaults`
    directions: Directions
    history: Record  # settings, data hashes, scores, parent

    @property
    def languages(self) -> tuple[str, str] | None:
        """Those of the default direction."""
        return self.directions.languages

    @classmethod
    def parse(cls, manifest: Record, files: Mapping[str, bytes], folder: Path) -> "ModelInfo":
        """From a model's manifest, and the content of each file by its role."""
        artifacts.check_model_manifest(manifest, folder)
        try:
            check_names(manifest["config"], [one.name for one in fields(TransformerConfig)], "model setting")
            check_names(manifest["search"], _SEARCH_CHECKS, "search setting")
            for name, value in manifest["search"].items():
                _SEARCH_CHECKS[name](name, value)
            tokenizer = load_tokenizer(files["tokenizer"])
            info = cls(
                TransformerConfig(**manifest["config"]),
                manifest["attention"],
                tokenizer,
                load_tokenizer(files["target_tokenizer"]) if "target_tokenizer" in files else tokenizer,
                manifest["search"],
                Directions.from_record(manifest),
                manifest["history"],
            )
            info.check()
        except (KeyError, TypeError, ValueError, RuntimeError) as error:  # the last is SentencePiece's
            raise artifacts.damaged_manifest(folder, error) from None
        return info

    def check(self) -> None:
        """Refuse tokenizers or directions that do not fit the config."""
        config = self.config
        self.directions.check(config.vocab_size, config.output_size)
        for tokenizer, size in (
            (self.tokenizer, config.vocab_size),
            (self.target_tokenizer, config.output_size),
        ):
            if tokenizer.vocab_size > size:
                raise UserError(f"the tokenizer has {tokenizer.vocab_size} pieces, and the model only {size}")
            for name in ("pad_id", "bos_id", "eos_id"):
                special = getattr(config, name)
                if special < tokenizer.vocab_size and tokenizer.pieces[special]:
                    raise UserError(f"{name} is {special}, which the tokenizer uses for text")

    def serialize(self, weights: Weights) -> tuple[Record, dict[str, Content]]:
        """The manifest's settings, and the content of each file by its role."""
        settings = {
            **self.directions.as_record(),
            "config": asdict(self.config),
            "attention": self.attention,
            "search": {name: value for name, value in self.search.items() if value is not None},
            "history": {"parent": None, **self.history},
        }
        files: dict[str, Content] = {"weights": WeightsFile(weights), "tokenizer": self.tokenizer.serialized}
        if self.target_tokenizer != self.tokenizer:
            files["target_tokenizer"] = self.target_tokenizer.serialized
        return settings, files


def read_folder(folder: Path) -> tuple[ModelInfo, Arrays]:
    """The folder's content, checked so that any engine can build the model."""
    manifest, files = artifacts.read_model(folder)
    info = ModelInfo.parse(manifest, files, folder)
    try:
        weights = safetensors.numpy.load(files["weights"])
        check_shapes(info.config, weights, stock_attention=info.attention == STOCK_ATTENTION)
    except (safetensors.SafetensorError, UserError) as error:
        raise artifacts.damaged_manifest(folder, error) from None
    return info, weights
