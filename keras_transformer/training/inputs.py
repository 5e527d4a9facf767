"""A run's data: what the user gave, and the training corpora that the run makes of it."""

import enum
import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_transformer.data.corpus import ParallelCorpus, declared_languages
from keras_transformer.errors import UserError, argument, either
from keras_transformer.files.folders import files_of, names_several, short_name
from keras_transformer.files.reading import InputFile, check_encoding
from keras_transformer.languages.tags import Languages, describe_direction, short_tags
from keras_transformer.training.corpus_languages import CorpusLanguages

if TYPE_CHECKING:
    from keras_transformer.training.synthetic_pairs import Teacher

Fingerprint = dict[str, list[dict[str, Any]]]  # the name and hashes of each input, by kind of input

# A run records the version of the rules that turn its files into pairs, and keeps it, since it may have to
# prepare them again. Version 1 takes a file's pairs as they are, and only cleans them. Version 2 gives them
# as a document would, looks for mistakes, and holds out whole files.
PREPARATION = 2

_TEXT_KINDS = ("monolingual", "back-translated")  # such an input's `read_as` is only its encoding
_NAMED_ENCODING = re.compile(r"(?<=, encoding=)'[^']*'(?=, columns=)")  # as in `ParallelCorpus.identity`


class Role(enum.Enum):
    """How the pairs of a training corpus come from its origin."""

    GIVEN = enum.auto()  # they are those of a `ParallelCorpus`
    REVERSED = enum.auto()  # another training corpus's sides are swapped
    DISTILLED = enum.auto()  # the teacher translates another training corpus's sources
    MONOLINGUAL = enum.auto()  # the teacher translates a text file
    BACK_TRANSLATED = enum.auto()  # the reverse model translates a text file, whose lines are the targets


@dataclass(frozen=True, eq=False)
class TrainingCorpus:
    """One of the corpora that a run mixes into its batches."""

    name: str  # what messages call it
    role: Role
    origin: Any  # a ParallelCorpus, a TrainingCorpus or a Path, as the role says
    languages: Languages | None  # None if the model has no choice of direction
    weight: float | None  # its share of a batch, if the user gave weights


@dataclass(frozen=True)
class Inputs:
    """The data that the user gave."""

    corpora: Sequence[ParallelCorpus]
    weights: Sequence[float] | None = None
    validation: Sequence[ParallelCorpus] = ()
    hold_out_of: Sequence[ParallelCorpus] = ()  # those of `corpora` that have no validation set
    exclude: Sequence[Path] = ()
    encoding: str | None = None  # the encoding of the files that are given as paths
    parent: Path | None = None  # the model folder to start from
    teacher: "Teacher | None" = None  # the model that translates the corpora's sources, for distillation
    monolingual: Sequence[Path] = ()  # text in the first corpus's source language, for the teacher
    reverse: "Teacher | None" = None  # the model that translates `back_translate` into the source language
    back_translate: Sequence[Path] = ()  # text in the first corpus's target language

    def __post_init__(self) -> None:
        if bool(self.back_translate) != bool(self.reverse):
            raise UserError(
                f"{either('`back_translate` and `reverse`', '--back-translate and --reverse')} go together: "
                "text in the target language, and a model that translates it into the source language."
            )
        if self.monolingual and not self.teacher:
            raise UserError(f"{argument('monolingual')} is text for a teacher to translate. Name one.")
        texts = len(self.monolingual) + len(self.back_translate)
        weights, count = self.weights, len(self.corpora) + texts
        if weights is not None and (len(weights) != count or not all(0 < one < math.inf for one in weights)):
            each = "corpus and then for each monolingual file" if texts else "corpus"
            raise UserError(
                f"Give one positive {either('weight', '--weight')} for each {each} ({count}), or none."
            )

    @property
    def languages(self) -> Languages | None:
        """The default direction, if a corpus or the teacher declares one."""
        if declared := declared_languages(self.corpora):
            return short_tags(*declared)
        return self.teacher.directions.languages if self.teacher else None

    def training_corpora(
        self, languages: CorpusLanguages | None, weights: Sequence[float] | None = None
    ) -> list[TrainingCorpus]:
        """Every corpus that the run trains on. `weights` are the user's, or those that the run recorded.

        The order is part of the stored format: it numbers the tokenised corpora, and seeds their shuffling.
        """
        directions = languages.training if languages else [None] * len(self.corpora)
        remaining_weights = iter(weights or ())
        corpora = []
        for given, direction in zip(self.corpora, directions, strict=True):
            weight = next(remaining_weights, None)
            if weight and self.teacher:
                weight /= 2  # its distilled copy gets the other half
            name = given.name + describe_direction(direction)
            corpora.append(TrainingCorpus(name, Role.GIVEN, given, direction, weight))
        if languages and languages.both_ways:
            for corpus, (source, target) in zip(list(corpora), languages.training, strict=True):
                name = corpus.origin.name + describe_direction((target, source))
                corpora.append(TrainingCorpus(name, Role.REVERSED, corpus, (target, source), corpus.weight))
        if self.teacher:
            corpora += [
                replace(real, name=f"{real.name} (distilled)", role=Role.DISTILLED, origin=real)
                for real in corpora
            ]
        for role, paths in (Role.MONOLINGUAL, self.monolingual), (Role.BACK_TRANSLATED, self.back_translate):
            for path in paths:
                name = f"{path.name} (back-translated)" if role is Role.BACK_TRANSLATED else path.name
                corpora.append(TrainingCorpus(name, role, path, directions[0], next(remaining_weights, None)))
        return corpora

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """How a resumed run recognises its data. It holds no paths, so the files may move."""
        read_as = self.encoding and check_encoding(self.encoding)
        synthetic = {
            "teacher": [self.teacher.fingerprint] if self.teacher else [],
            "monolingual": [{**_of_file(path), "read_as": read_as} for path in self.monolingual],
            "reverse": [self.reverse.fingerprint] if self.reverse else [],
            "back-translated": [{**_of_file(path), "read_as": read_as} for path in self.back_translate],
        }
        return {
            "training": [_fingerprint(corpus) for corpus in self.corpora],
            "validation": [_fingerprint(corpus) for corpus in self.validation],
            "excluded": [_of_files(path) if names_several(path) else _of_file(path) for path in self.exclude],
            # Empty kinds are left out, because the keys go into the stored `data_key`.
            **{kind: entries for kind, entries in synthetic.items() if entries},
        }


def contents(data: Fingerprint) -> dict[str, list]:
    """A fingerprint without the files' names, which may change between two starts of a run."""
    return {kind: [[entry.get("read_as"), entry["sha256"]] for entry in data[kind]] for kind in data}


def differing_kind(recorded: Fingerprint, data: Fingerprint) -> str | None:
    """The first kind of input in which `data` cannot stand for a run's `recorded` data, if there is one.

    An encoding that the run was started with may be left out. Release 0.2.0 applied it only to the files
    that were not Unicode, so a run on a mix of both can be read again only by detecting each file's.
    """
    then, now = contents(recorded), contents(data)
    for kind in then | now:
        if len(then.get(kind, ())) != len(now.get(kind, ())):
            return kind
        for (was, old_hashes), (read_as, hashes) in zip(then.get(kind, ()), now.get(kind, ()), strict=True):
            was = was and was.replace(
                "languages=('c', ", "languages=('en', "
            )  # as a release read gettext's C
            if hashes != old_hashes or read_as not in (was, _without_encoding(kind, was)):
                return kind
    return None


def names_encoding(kind: str, entries: Sequence[dict[str, Any]]) -> bool:
    """Whether any of a fingerprint's `entries` of that kind is read in an encoding that the user named."""
    return any(entry.get("read_as") != _without_encoding(kind, entry.get("read_as")) for entry in entries)


def _without_encoding(kind: str, read_as: str | None) -> str | None:
    if kind in _TEXT_KINDS or read_as is None:
        return None
    return _NAMED_ENCODING.sub("None", read_as)


def _fingerprint(corpus: ParallelCorpus) -> dict[str, Any]:
    hashes = [file_hash(path) for path in corpus.files]
    if corpus.identity.startswith("pairs;"):  # pairs from Python have no file to hash
        digest = hashlib.sha256()
        for pair in corpus:
            digest.update(json.dumps(pair).encode())
        hashes.append(digest.hexdigest())
    return {"name": corpus.name, "read_as": corpus.identity, "sha256": hashes}


def _of_file(path: Path) -> dict[str, Any]:
    return {"name": path.name, "sha256": [file_hash(path)]}


def _of_files(path: Path) -> dict[str, Any]:
    return {"name": short_name(path), "sha256": list(map(file_hash, files_of(path)))}


def file_hash(path: Path) -> str:
    with InputFile.at(path).path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
