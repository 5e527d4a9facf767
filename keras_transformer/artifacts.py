"""What we store on disk: formats and their migrations, the kinds of folder, and numbered versions.

Nothing here needs Keras or TensorFlow, so a wrong path is reported at once.
"""

import enum
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer import __version__, atomic
from keras_transformer.errors import UserError

Record = dict[str, Any]  # a JSON object
Arrays = dict[str, np.ndarray]
Content = bytes | Iterable[bytes | memoryview]  # a file: whole, or in parts that can be iterated twice

MANIFEST = "manifest.json"
TRAINING = "training"  # the folder, inside a model folder, from which `train` resumes
RUN_RECORD, RUN_MARK = "run.json", ".keras-transformer"  # both are inside that folder
VERSION_NAME = re.compile(r"[+-]?[0-9]+")

_DATA_FILE = re.compile(r"(weights|tokenizer|target_tokenizer)-[0-9a-f]{16}\.(safetensors|model)")
_JSON_KINDS = {dict: "an object", str: "a string", list: "a list"}


class Damaged(UserError):
    """A file of a model is missing, cut short, or at odds with the others."""


@dataclass(frozen=True)
class Format:
    """A stored format. To change one, append a migration to it below, and add a fixture.

    Attributes:
        name: written into a manifest, to tell it from another program's.
        migrations: the first turns a record of version 1 into one of version 2, and so on.
        version_if_missing: the version of a record that states none, if the format allows that.
    """

    name: str | None = None
    migrations: tuple[Callable[[Record], Record], ...] = ()
    version_if_missing: int | None = None

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def stamp(self, record: Record) -> Record:
        """`record`, marked as being of the current version."""
        origin = {"format": self.name, "written_by": __version__} if self.name else {}
        return {"format_version": self.version, **origin, **record}

    def upgrade(self, stored: Record, where: object) -> Record:
        """A stored record in the current format, without its version. `where` names it in an error."""
        if not isinstance(stored, Mapping):
            raise Damaged(f"{where} is damaged: it has {stored!r:.60} in place of a JSON object.")
        record = dict(stored)
        found = record.pop("format_version", self.version_if_missing)
        if type(found) is not int or found < 1:
            raise UserError(f"{where} has format version {found!r}, which no release writes. Correct it.")
        if found > self.version:
            raise UserError(
                f"{where} has format version {found}, and this release reads {self.version}. "
                "Upgrade keras_transformer."
            )
        for migrate in self.migrations[found - 1 :]:
            record = migrate(record)
        return record


def _with_one_direction(record: Record) -> Record:
    return {**record, "marks": {}, "directions": []}


def _with_a_default(record: Record) -> Record:
    """In version 2, an imported T5 had several directions and no default. The first becomes that."""
    match record:
        case {"languages": None, "directions": [{"sources": dict(sources), "targets": dict(targets)}, *_]}:
            pairs = ([source, target] for source in sources for target in targets if source != target)
            return {**record, "languages": next(pairs, None)}
    return record


def _with_no_routes(record: Record) -> Record:
    return {**_with_one_direction(record), "routes": None, "parent_competes": True, "first_new_ids": None}


def _with_the_first_rules(record: Record) -> Record:
    """Up to version 2, a run took its pairs as they were, and packed them into rows of one width."""
    return {**record, "preparation": 1, "packing": 1, "cuts_paragraphs": False}


MODEL_FORMAT = Format("keras-transformer model", (_with_one_direction, _with_a_default))
EXPORT_FORMAT = Format("keras-transformer export")
ONNX_FORMAT = Format("keras-transformer onnx export")
BERT_EXPORT_FORMAT = Format("keras-transformer bert export")
TOKENIZER_FORMAT = Format("keras-transformer tokenizer")
RUN_FORMAT = Format(migrations=(_with_no_routes, _with_the_first_rules))
CHECKPOINT_FORMAT = Format()
RECIPE_FORMAT = Format(version_if_missing=1)
TRANSFORMER_FORMAT = Format(version_if_missing=1)  # its config in a `.keras` file
BERT_FORMAT = Format()  # likewise


def to_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


class Kind(enum.Enum):
    """What a path holds."""

    MISSING = enum.auto()
    FILE = enum.auto()
    SAVED_MODEL = enum.auto()  # one version of an export
    ONNX = enum.auto()  # likewise
    CTRANSLATE2 = enum.auto()  # likewise
    MODEL = enum.auto()  # a model folder, going by its manifest's name; `read_manifest` makes sure
    VERSIONS = enum.auto()  # a base path: exports, in numbered folders
    UNFINISHED_RUN = enum.auto()  # `train` has begun here, and has not saved a model yet
    OTHER = enum.auto()


EXPORT_KINDS = (Kind.SAVED_MODEL, Kind.ONNX, Kind.CTRANSLATE2)

# The file that identifies each kind, in order of precedence: ONNX and CTranslate2 have a manifest too.
_IDENTIFYING_FILES = {
    "saved_model.pb": Kind.SAVED_MODEL,
    "saved_model.pbtxt": Kind.SAVED_MODEL,
    "encoder.onnx": Kind.ONNX,
    "decoder.onnx": Kind.ONNX,
    "model.bin": Kind.CTRANSLATE2,
    MANIFEST: Kind.MODEL,
}


def kind_of(path: Path) -> Kind:
    if not path.is_dir():
        return Kind.FILE if path.exists() else Kind.MISSING
    if any(_DATA_FILE.fullmatch(child.name) for child in path.iterdir()) and (path / MANIFEST).is_file():
        return Kind.MODEL  # whatever else the user keeps beside the model
    for name, kind in _IDENTIFYING_FILES.items():
        if (path / name).is_file():
            return kind
    if list_versions(path):
        return Kind.VERSIONS
    return Kind.UNFINISHED_RUN if (path / TRAINING).is_dir() else Kind.OTHER


def list_versions(base_path: Path) -> dict[int, Path]:
    """The versions that TF Serving sees: children named by a 64-bit integer (`007` is 7), even unfinished."""
    return {
        int(child.name): child
        for child in sorted(base_path.iterdir())
        if VERSION_NAME.fullmatch(child.name) and abs(int(child.name)) < 2**63
    }


def highest_version(path: Path) -> Path:
    """The highest version if `path` holds numbered versions, and otherwise `path` itself."""
    return max(list_versions(path).items())[1] if kind_of(path) is Kind.VERSIONS else path


def _parts(content: Content) -> Iterable[bytes | memoryview]:
    return [content] if isinstance(content, bytes) else content


# What reading a manifest raises if a folder has none of ours. A server takes any SavedModel.
NO_MANIFEST = (OSError, ValueError, KeyError, TypeError, AttributeError)


def model_manifest_in(folder: Path) -> Record:
    """A model folder's manifest, or the copy of one that an export holds. It may raise `NO_MANIFEST`."""
    extra = folder / "assets.extra"
    manifest = json.loads(((extra if extra.is_dir() else folder) / MANIFEST).read_bytes())
    model = manifest.get("model", manifest)
    if model["format"] != MODEL_FORMAT.name:
        raise ValueError(model["format"])
    return MODEL_FORMAT.upgrade(model, folder)


def model_manifest(settings: Record, files: Mapping[str, Content]) -> Record:
    """The manifest of a model folder. `files` holds the content of each role, such as `weights`."""
    entries = {}
    for role, content in files.items():
        hashed = hashlib.sha256()
        for part in _parts(content):
            hashed.update(part)
        digest, suffix = hashed.hexdigest(), "safetensors" if role == "weights" else "model"
        entries[role] = {"name": f"{role}-{digest[:16]}.{suffix}", "sha256": digest}
    return MODEL_FORMAT.stamp({**settings, "files": entries})


def write_model(
    folder: Path,
    settings: Record,
    files: Mapping[str, Content],
    check: Callable[[Record | None, Record], None] | None = None,
) -> Record:
    """Write or replace the model in `folder`, and return its manifest. Other files stay as they are.

    Each data file has its hash in its name, and the manifest is replaced last. A reader therefore finds the
    old model or the new one, whenever the writer dies. Writers take turns. In its turn, `check` sees the
    folder's manifest, if it has one, and the new manifest, and may refuse.
    """
    if (kind := kind_of(folder)) is Kind.FILE:
        raise UserError(f"{folder} is a file. Name a folder for the model.")
    if kind in (Kind.SAVED_MODEL, Kind.ONNX):
        raise UserError(f"{folder} is one version of an export. Name another folder for the model.")
    manifest = model_manifest(settings, files)
    contents = {entry["name"]: files[role] for role, entry in manifest["files"].items()}
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.taking_turns(folder) as writing:
        # Parsing refuses another program's manifest, and a newer format.
        stored = _parse_manifest(folder, MODEL_FORMAT) if (folder / MANIFEST).exists() else None
        if check:
            check(stored, manifest)
        for name, content in {**contents, MANIFEST: to_json(manifest)}.items():
            with writing(folder / name) as scratch, scratch.open("wb") as file:
                file.writelines(_parts(content))
        for path in folder.iterdir():
            if _DATA_FILE.fullmatch(path.name) and path.name not in contents:
                path.unlink()
    return manifest


def holds_run(folder: Path) -> bool:
    """Whether `train` has begun in this folder, and could resume there."""
    return any((folder / TRAINING / name).exists() for name in (RUN_RECORD, RUN_MARK))


def weights_hash(manifest: Record) -> str | None:
    """What identifies a model. None if the manifest is too damaged to tell."""
    match manifest:
        case {"files": {"weights": {"sha256": str(digest)}}}:
            return digest
    return None


def read_manifest(folder: Path, expected: Format = MODEL_FORMAT) -> Record:
    """A model folder's manifest, or an ONNX export's, in the current format."""
    manifest = _parse_manifest(folder, expected)
    if expected is MODEL_FORMAT:
        check_model_manifest(manifest, folder)
    return manifest


def _parse_manifest(folder: Path, expected: Format) -> Record:
    path = folder / MANIFEST
    if expected is MODEL_FORMAT and (not path.is_file() or kind_of(folder) is Kind.ONNX):
        raise UserError(_why_no_model(folder))
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged, or is another program's: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != expected.name:
        raise UserError(f"{path} is another program's, so {folder} cannot be a model folder.")
    return expected.upgrade(manifest, path)


def check_model_manifest(manifest: Record, folder: Path) -> None:
    """Refuse a field of the wrong type. `ModelInfo.parse` checks what `config` and `search` hold."""

    def wrong(field: str, value: object, wanted: str) -> Damaged:
        return damaged_manifest(folder, f"{field} is {json.dumps(value):.60}; it must be {wanted}")

    kinds = {"config": dict, "search": dict, "history": dict, "files": dict, "attention": str, "prefix": str}
    kinds |= {"marks": dict, "directions": list}
    for field in (*kinds, "languages"):
        if field not in manifest:
            raise damaged_manifest(folder, f"it has no {field}")
        if field in kinds and not isinstance(manifest[field], kinds[field]):
            raise wrong(field, manifest[field], _JSON_KINDS[kinds[field]])
    match manifest["languages"]:
        case None | [str(), str()]:
            pass
        case other:
            raise wrong("languages", other, "two codes, or null")
    for role in ("weights", "tokenizer", *manifest["files"]):
        match manifest["files"].get(role):
            case {"name": str(name), "sha256": str()}:
                if not _DATA_FILE.fullmatch(name):
                    raise damaged_manifest(folder, f"it names {name!r:.60}, which is no file of a model")
            case other:
                raise wrong(f"files.{role}", other, "an object with a name and a sha256")


def read_model(
    folder: Path, open_weights: Callable[[Path, str], Any] | None = None
) -> tuple[Record, dict[str, Any]]:
    """A model folder's manifest, and the checked content of each file by its role.

    `open_weights` takes the place of `read_checked` for the weights.
    """
    manifest, readers = read_manifest(folder), {"weights": open_weights or read_checked}
    try:
        return manifest, {
            role: readers.get(role, read_checked)(folder / one["name"], one["sha256"])
            for role, one in manifest["files"].items()
        }
    except FileNotFoundError as error:
        if read_manifest(folder) != manifest:  # training has just saved a better model
            return read_model(folder, open_weights)
        raise Damaged(f"{error.filename} is missing. Copy the whole model folder again.") from None


def weights_files(folder: Path) -> list[Path]:
    """The weights files, oldest first, found without the manifest. A killed writer may have left two."""
    paths = [path for path in folder.glob("weights-*") if _DATA_FILE.fullmatch(path.name)]
    return sorted(paths, key=lambda path: path.stat().st_mtime)


def read_if_whole(path: Path) -> bytes | None:
    """A data file's content, or None if it does not match the hash in the file's name."""
    content = path.read_bytes()
    return content if path.stem.endswith(hashlib.sha256(content).hexdigest()[:16]) else None


def damaged_manifest(folder: Path, cause: Exception | str) -> Damaged:
    reason = str(cause) if isinstance(cause, str | UserError) else f"{type(cause).__name__}: {cause}"
    return Damaged(f"{folder / MANIFEST} is damaged: {reason}{'' if reason.endswith(('.', '?')) else '.'}")


def read_checked(path: Path, sha256: str) -> bytes:
    content = path.read_bytes()
    check_hash(path, hashlib.sha256(content).hexdigest(), sha256)
    return content


def check_hash(path: Path, found: str, wanted: str) -> None:
    if found != wanted:
        raise Damaged(f"{path} is damaged: its hash is not the manifest's. Copy it again.")


def _why_no_model(folder: Path) -> str:
    match kind_of(folder):
        case Kind.FILE if folder.suffix == ".keras":
            return f"{folder} holds no tokenizer. Use Translator(keras.saving.load_model(path), tokenizer)."
        case Kind.FILE if (folder.parent / MANIFEST).is_file():
            return f"{folder} is one file of a model. Name its folder, {folder.parent}."
        case Kind.MISSING | Kind.FILE:
            return f"There is no folder {folder}. Name one that `train`, `import` or `Translator.save` wrote."
        case Kind.SAVED_MODEL | Kind.ONNX | Kind.CTRANSLATE2 | Kind.VERSIONS:
            return f"{folder} is an export, not a model folder. Name the folder that it was exported from."
        case Kind.UNFINISHED_RUN if weights_files(folder):
            return f"{folder} has lost its {MANIFEST}. Run its `train` command again to rebuild it."
        case Kind.UNFINISHED_RUN:
            return f"{folder} holds a run that has not saved a model yet. Unless that is running, resume it."
    return f"{folder} has no {MANIFEST}. Name a folder that `train` or `Translator.save` wrote."
