"""What a run is given to learn from, and the fingerprint by which a resumed run knows it again."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from keras_transformer.data.corpus import ParallelCorpus, declared_languages
from keras_transformer.errors import UserError, argument, either
from keras_transformer.files.reading import InputFile, check_encoding
from keras_transformer.languages.tags import short_tags
from keras_transformer.training.synthesizer import Synthesizer


@dataclass(frozen=True)
class Inputs:
    """The data of a run."""

    corpora: Sequence[ParallelCorpus]
    weights: Sequence[float] | None = None
    validation: Sequence[ParallelCorpus] = ()
    hold_out_of: Sequence[ParallelCorpus] = ()  # those of `corpora` that have no validation set
    exclude: Sequence[Path] = ()
    encoding: str | None = None  # of the files that are given as paths
    parent: Path | None = None  # the model folder to start from
    teacher: Synthesizer | None = None  # its translations of the corpora's sources are further corpora
    monolingual: Sequence[Path] = ()  # text in the first corpus's source language, for the teacher
    reverse: Synthesizer | None = None
    back_translate: Sequence[Path] = ()  # text in its target language, for `reverse`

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
    def languages(self) -> tuple[str, str] | None:
        declared = declared_languages(self.corpora)
        if declared:
            return short_tags(*declared)
        return self.teacher.directions.languages if self.teacher else None

    @cached_property
    def fingerprint(self) -> dict[str, list[dict[str, Any]]]:
        """Each input's name and content hashes, by role. It has no paths, so the files may move."""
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
            "excluded": list(map(_of_file, self.exclude)),
            **{
                role: entries for role, entries in synthetic.items() if entries
            },  # older runs have no such keys
        }


def _fingerprint(corpus: ParallelCorpus) -> dict[str, Any]:
    hashes = [file_hash(path) for path in corpus.files]
    if corpus.identity.startswith("pairs;"):  # from Python, so that there is no file to hash
        digest = hashlib.sha256()
        for pair in corpus:
            digest.update(json.dumps(pair).encode())
        hashes.append(digest.hexdigest())
    return {"name": corpus.name, "read_as": corpus.identity, "sha256": hashes}


def _of_file(path: Path) -> dict[str, Any]:
    return {"name": path.name, "sha256": [file_hash(path)]}


def file_hash(path: Path) -> str:
    with InputFile.at(path).path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
