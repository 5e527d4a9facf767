"""The model folder: `manifest.json`, and the data files that it names. Loading one runs no code from it.

Each data file has its hash in its name, and the manifest is replaced last. A reader therefore finds the old
model or the new one, whenever the writer dies.
"""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.numpy

from keras_transformer import __version__, atomic
from keras_transformer.checks import check_version
from keras_transformer.errors import UserError
from keras_transformer.layers.stacking import attention_name
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights, plain_weights
from keras_transformer.text.published import load_tokenizer
from keras_transformer.text.tokenizer import Tokenizer

FORMAT = "keras-transformer model"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_DATA_FILE = re.compile(r"(weights|tokenizer|target_tokenizer)-[0-9a-f]{16}\.(safetensors|model)")


@dataclass
class Bundle:
    """Everything that a model folder holds."""

    model: Transformer
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer  # the same object if the vocabulary is shared
    search: dict[str, Any]  # the fields of `SearchSettings`
    languages: tuple[str, str] | None = None
    prefix: str = ""
    history: dict[str, Any] = field(default_factory=dict)  # settings, data hashes, scores, parent


def describe(bundle: Bundle) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and the content of each file that it names."""
    contents = {
        "weights.safetensors": safetensors.numpy.save(plain_weights(bundle.model)),
        "tokenizer.model": bundle.tokenizer._model,
    }
    if bundle.target_tokenizer != bundle.tokenizer:
        contents["target_tokenizer.model"] = bundle.target_tokenizer._model
    entries, files = {}, {}
    for name, content in contents.items():
        role, suffix = name.split(".")
        digest = hashlib.sha256(content).hexdigest()
        entries[role] = {"name": f"{role}-{digest[:16]}.{suffix}", "sha256": digest}
        files[entries[role]["name"]] = content
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "languages": bundle.languages,
        "prefix": bundle.prefix,
        "config": dataclasses.asdict(bundle.model.config),
        "attention": attention_name(bundle.model._attention_class),
        "search": bundle.search,
        "files": entries,
        "history": {"parent": None, **bundle.history},
    }
    return manifest, files


def to_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def save(folder: Path, bundle: Bundle) -> None:
    """Write or replace the model in `folder`. Files that are not the model's stay as they are."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder for the model.")
    if (folder / MANIFEST).exists():
        read_manifest(folder)  # never overwrite another program's manifest, or a newer format
    manifest, files = describe(bundle)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        atomic.write_bytes(folder / name, content)
    atomic.write_bytes(folder / MANIFEST, to_json(manifest))
    for path in folder.iterdir():
        if _DATA_FILE.fullmatch(path.name) and path.name not in files:
            path.unlink()


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(_why_no_model(folder))
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged, or is another program's: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise UserError(f"{path} is another program's, so {folder} cannot be a model folder.")
    check_version(path, manifest.get("format_version"), FORMAT_VERSION)
    return manifest


def load(folder: Path) -> Bundle:
    manifest = read_manifest(folder)
    try:
        return _load(folder, manifest)
    except FileNotFoundError as error:
        if read_manifest(folder) != manifest:  # training has just saved a better model
            return load(folder)
        raise UserError(f"{error.filename} is missing. Copy the whole model folder again.") from None
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged: {type(error).__name__}: {error}.") from None


def _load(folder: Path, manifest: dict[str, Any]) -> Bundle:
    contents = {role: _read_file(folder, entry) for role, entry in manifest["files"].items()}
    config = TransformerConfig(**manifest["config"])
    model = Transformer(config, attention=manifest["attention"], dtype="float32")
    assign_weights(named_weights(model), safetensors.numpy.load(contents["weights"]))
    tokenizer = load_tokenizer(contents["tokenizer"])
    return Bundle(
        model,
        tokenizer,
        load_tokenizer(contents["target_tokenizer"]) if "target_tokenizer" in contents else tokenizer,
        manifest["search"],
        tuple(manifest["languages"]) if manifest["languages"] else None,
        manifest["prefix"],
        manifest["history"],
    )


def _read_file(folder: Path, entry: dict[str, str]) -> bytes:
    if not _DATA_FILE.fullmatch(entry["name"]):
        raise UserError(f"{folder / MANIFEST} names {entry['name']!r}, which is no file of a model.")
    content = (folder / entry["name"]).read_bytes()
    if hashlib.sha256(content).hexdigest() != entry["sha256"]:
        raise UserError(
            f"{folder / entry['name']} is damaged: its hash is not the manifest's. Copy it again."
        )
    return content


def _why_no_model(folder: Path) -> str:
    if not folder.is_dir():
        return f"There is no folder {folder}. Name one that `train`, `import` or `Translator.save` wrote."
    if (folder / "saved_model.pb").exists() or any(folder.glob("*/saved_model.pb")):
        return f"{folder} is an export, not a model folder. Name the folder that it was exported from."
    if (folder / "training").is_dir():
        return f"{folder} holds a run that has not saved a model yet. Run its `train` command again."
    return f"{folder} has no {MANIFEST}. Name a folder that `train` or `Translator.save` wrote."
