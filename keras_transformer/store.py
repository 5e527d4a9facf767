"""A model folder to and from a Keras model. Loading one runs no code from it."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.numpy

from keras_transformer import artifacts
from keras_transformer.artifacts import Record
from keras_transformer.layers.blocks import attention_name
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights, plain_weights
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer


@dataclass
class Bundle:
    """Everything that a model folder holds."""

    model: Transformer
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer  # the same object if the vocabulary is shared
    search: Record  # the fields of `SearchDefaults`
    languages: tuple[str, str] | None = None
    prefix: str = ""
    history: Record = field(default_factory=dict)  # settings, data hashes, scores, parent


def save(folder: Path, bundle: Bundle) -> None:
    artifacts.write_model(folder, *_serialize(bundle))


def export_manifest(bundle: Bundle, **options: object) -> Record:
    """What an export records: its own `options`, and the manifest of the model that it came from."""
    return artifacts.EXPORT_FORMAT.stamp({**options, "model": artifacts.model_manifest(*_serialize(bundle))})


def load(folder: Path) -> Bundle:
    manifest, files = artifacts.read_model(folder)
    try:
        config = TransformerConfig(**manifest["config"])
        model = Transformer(config, attention=manifest["attention"], dtype="float32")
        assign_weights(named_weights(model), safetensors.numpy.load(files["weights"]))
        tokenizer = load_tokenizer(files["tokenizer"])
        return Bundle(
            model,
            tokenizer,
            load_tokenizer(files["target_tokenizer"]) if "target_tokenizer" in files else tokenizer,
            manifest["search"],
            tuple(manifest["languages"]) if manifest["languages"] else None,
            manifest["prefix"],
            manifest["history"],
        )
    except (KeyError, TypeError) as error:
        raise artifacts.damaged_manifest(folder, error) from None


def _serialize(bundle: Bundle) -> tuple[Record, dict[str, bytes]]:
    """The manifest's settings, and the content of each file by its role."""
    settings = {
        "languages": bundle.languages,
        "prefix": bundle.prefix,
        "config": dataclasses.asdict(bundle.model.config),
        "attention": attention_name(bundle.model.attention_class),
        "search": bundle.search,
        "history": {"parent": None, **bundle.history},
    }
    files = {
        "weights": safetensors.numpy.save(plain_weights(bundle.model)),
        "tokenizer": bundle.tokenizer.serialized,
    }
    if bundle.target_tokenizer != bundle.tokenizer:
        files["target_tokenizer"] = bundle.target_tokenizer.serialized
    return settings, files
