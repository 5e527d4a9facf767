"""A run's folder, and the plan that is recorded in it: settings, vocabularies, data and parent model."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from keras_transformer import artifacts, atomic
from keras_transformer.data.batching import Batches, tempered
from keras_transformer.data.encoded import EncodedCorpus, Encoding
from keras_transformer.data.packing import PACKING
from keras_transformer.errors import UserError, either
from keras_transformer.languages.directions import Directions, LanguageRequest
from keras_transformer.languages.tags import Languages
from keras_transformer.models.config import TransformerConfig
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer
from keras_transformer.training.corpus_languages import CorpusLanguages
from keras_transformer.training.inputs import PREPARATION, Fingerprint, Inputs, Role, TrainingCorpus, contents
from keras_transformer.training.recipe import Recipe, Settings
from keras_transformer.training.synthetic_pairs import BACK_TRANSLATED_TAG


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
        self.checkpointed = self.training / "checkpointed"  # an empty file, made with the first checkpoint
        self.record = self.training / artifacts.RUN_RECORD
        self.tokenizers = self.training / "source.model", self.training / "target.model"
        # This folder holds the lock, and marks the files above as a run's and not the user's.
        self._mark = self.training / artifacts.RUN_MARK

    @property
    def has_model(self) -> bool:
        """Whether a model is here, or enough of one that it may be rebuilt."""
        has_manifest = artifacts.kind_of(self.root) is artifacts.Kind.MODEL
        return has_manifest or bool(artifacts.weights_files(self.root))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other runs. The system drops the lock however the process ends."""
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
                artifacts.read_manifest(self.root)  # this refuses a foreign manifest, or a newer format
            except artifacts.Damaged:
                if not self.record.exists():  # a run that has its record can rebuild the manifest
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


@dataclass(frozen=True)
class Plan:
    """Everything that defines a run. Its fields are the keys of `run.json`."""

    recipe: Recipe
    config: TransformerConfig
    tokenizers: tuple[Tokenizer, Tokenizer]
    asked_sizes: Settings  # the vocabulary sizes asked for; those in `config` may have come out smaller
    data: Fingerprint
    weights: list[float] | None  # the corpora's weights, if the user gave any
    directions: Directions  # these are stored as in a manifest
    corpus_languages: CorpusLanguages | None = None  # None if the model has no choice of direction
    parent: dict[str, Any] | None = None  # the identity of the model that the run started from
    parent_competes: bool = True  # whether the parent stays the model if it validates best
    first_new_ids: list[int] | None = None  # each side's first id that fine-tuning added, if it added any
    finished: dict[str, Any] | None = None  # the step at which the run ended, and its best result
    preparation: int = PREPARATION  # the version of the rules by which its pairs are prepared
    packing: int = PACKING  # likewise for those by which they are packed into rows
    cuts_paragraphs: bool = True  # the setting `split` when the pairs were prepared; a resume may change that
    epoch_tokens: float | None = None  # this sets an extended run's dropout; None unless `train` chose that

    def encoding(self, languages: Languages | None = None) -> Encoding:
        """How to tokenise pairs in that direction, or in the default one."""
        recipe, prompt = self.recipe, self.directions.choose(LanguageRequest(*languages or ())).prompt
        longest = min(recipe.max_length, self.config.position_limit or recipe.max_length)
        return Encoding(*self.tokenizers, min(longest, recipe.tokens // recipe.accumulate), prompt)

    def encoding_of(self, corpus: TrainingCorpus) -> Encoding:
        encoding = self.encoding(corpus.languages)
        if corpus.role is not Role.BACK_TRANSLATED:
            return encoding
        return dataclasses.replace(encoding, tag=self.tokenizers[0].piece_names.index(BACK_TRANSLATED_TAG))

    @property
    def marked(self) -> bool:
        """Whether each target starts with a language tag, as NLLB's do."""
        return self.directions.default.prompt.target_mark is not None

    @property
    def data_key(self) -> str:
        """A hash of all that the prepared data depends on. Runs store it, so it must not change."""
        encoding = self.encoding()
        parts = [contents(self.data), self.recipe.holdout, encoding.max_length, encoding.prompt.prefix]
        if self.corpus_languages:
            parts.append([self.encoding(languages).prompt for languages in self.corpus_languages.trained])
        return _sha256(json.dumps(parts).encode() + b"".join(one.serialized for one in self.tokenizers))

    def batches(self, inputs: Inputs, encoded: Sequence[EncodedCorpus]) -> Batches:
        """The run's batches. `encoded` has the tokenised pairs of each of its training corpora."""
        recipe, corpora = self.recipe, inputs.training_corpora(self.corpus_languages, self.weights)
        weights: Sequence[float] = [corpus.weight for corpus in corpora if corpus.weight]
        directions = [corpus.languages for corpus in corpora]
        if not weights and len(set(directions)) > 1:
            weights = tempered(encoded, directions, recipe.temperature)
        tokens = recipe.tokens // recipe.accumulate
        batches = Batches(
            encoded,
            tokens,
            recipe.seed,
            weights,
            self.marked,
            self.config.d_model,
            self.packing,
        )
        if self.directions.languages:  # pairs with no languages may not be prose at all
            batches.vary(recipe.augment, list(map(self.encoding_of, corpora)))
        return batches

    def write(self, folder: RunFolder) -> None:
        for tokenizer, path in zip(self.tokenizers, folder.tokenizers, strict=True):
            atomic.write_bytes(path, tokenizer.serialized)
        atomic.write_bytes(folder.record, artifacts.to_json(artifacts.RUN_FORMAT.stamp(self.as_record())))

    def as_record(self) -> artifacts.Record:
        """The plan as JSON, in which hashes stand for the tokenizers."""
        hashes = [_sha256(tokenizer.serialized) for tokenizer in self.tokenizers]
        plain = dataclasses.replace(self, tokenizers=hashes, directions=None)  # type: ignore[arg-type]
        fields = dataclasses.asdict(plain)
        fields["routes"] = fields.pop("corpus_languages")  # run.json keeps the field's older name
        fields["config"] = self.config.as_record()
        return fields | self.directions.as_record()

    @classmethod
    def from_record(cls, record: artifacts.Record, tokenizers: Iterable[Tokenizer]) -> "Plan":
        parsed: dict[str, Any] = {
            "recipe": Recipe(**record["recipe"]),
            "config": TransformerConfig(**record["config"]),
            "tokenizers": tuple(tokenizers),
            "directions": Directions.from_record(record),
            "corpus_languages": record["routes"] and CorpusLanguages.from_record(record["routes"]),
        }
        others = record.keys() - Directions().as_record().keys() - {"routes"}
        return cls(**{name: record[name] for name in others} | parsed)

    @classmethod
    def read(cls, folder: RunFolder) -> "Plan":
        try:
            record = artifacts.RUN_FORMAT.upgrade(json.loads(folder.record.read_bytes()), folder.record)
            stored = zip(folder.tokenizers, record["tokenizers"], strict=True)
            return cls.from_record(record, [_read_tokenizer(folder, *one) for one in stored])
        except UserError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            advice = f"Restore it from a copy. {folder.elsewhere}"
            raise UserError(f"{folder.record} is damaged ({cause}). {advice}") from None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_tokenizer(folder: RunFolder, path: Path, sha256: str) -> Tokenizer:
    """Read the tokenizer from `path`, or from any copy that the run or its model has."""
    for copy in (path, *folder.tokenizers, *folder.root.glob("*tokenizer-*.model")):
        if copy.is_file() and _sha256(content := copy.read_bytes()) == sha256:
            return load_tokenizer(content)
    raise UserError(f"{path} is missing or damaged, so the run cannot resume. Restore it from a copy.")
