"""From the files and names that a user gave to corpora: their direction, validation sets and glossaries."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from keras_transformer.data.corpus import ParallelCorpus, declared_languages
from keras_transformer.errors import UserError
from keras_transformer.formats.files import InputFile, read_lines
from keras_transformer.formats.languages import compatible, describe_direction
from keras_transformer.formats.report import Languages, Report, excerpt
from keras_transformer.progress import say


@dataclass(frozen=True)
class CorpusSelection:
    """The corpora that a user named, and how to read them. Each field is the flag of about that name."""

    source: Path | None = None
    target: Path | None = None
    files: Sequence[Path] | None = None
    dataset: str | None = None
    languages: Languages | None = None
    encoding: str | None = None
    columns: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        if (self.source is None) != (self.target is None):
            given, missing = ("--source", "--target") if self.target is None else ("--target", "--source")
            raise UserError(f"{given} needs {missing} too. For one file with both languages, use --corpus.")
        if self.columns and not self.files:
            raise UserError("--columns picks the columns of a table. Pass the table with --corpus.")

    @property
    def given(self) -> bool:
        return bool(self.source or self.files or self.dataset)

    def open(self, split: str = "train") -> list[ParallelCorpus]:
        """The --source and --target pair, then each --corpus, then `split` of the --dataset."""
        if not self.given:
            raise UserError("No corpus given. Pass --source F --target F, or --corpus F, or --dataset NAME.")
        languages, encoding, columns = self.languages, self.encoding, self.columns
        opened = []
        if self.source and self.target:
            sides = self.source, self.target
            opened.append(ParallelCorpus.from_files(*sides, languages=languages, encoding=encoding))
        for path in self.files or ():
            corpus = ParallelCorpus.from_file(path, languages=languages, encoding=encoding, columns=columns)
            first = declared_languages(opened)
            if first and first != corpus.languages and first[::-1] == corpus.languages and not columns:
                # The first corpus sets the direction, whatever order a later file lists its languages in.
                corpus = ParallelCorpus.from_file(path, languages=first, encoding=encoding)
            opened.append(corpus)
        if self.dataset:
            opened.append(ParallelCorpus.from_dataset(self.dataset, split, languages=languages))
        return opened

    def open_for(self, stored: Languages | None, split: str = "train") -> list[ParallelCorpus]:
        """Like `open`, but turned to a model's `stored` direction where the user has not set one."""

        def opened(wanted: Languages | None) -> list[ParallelCorpus]:
            return replace(self, languages=wanted).open(split)

        return _in_direction(opened, stored, self.languages, fixed=bool(self.columns or self.source))

    def all_pairs(self, model: object, split: str = "test") -> tuple[list[tuple[str, str]], str | None]:
        """Pairs to measure `model` on, with none cleaned away, and the target language if it is known."""
        stored = getattr(model, "languages", None)
        found = self.open_for(stored, split)
        pairs: list[tuple[str, str]] = []
        for corpus in found:
            report = Report()
            pairs += (pair[:2] for pair in corpus.read(report))
            for line in report.lines():
                say(f"{corpus.name}: {line}")
        if not pairs:
            raise UserError(f"{found[0].name} has no pairs.")
        return pairs, (declared_languages(found) or stored or (None, None))[1]


def _in_direction(
    opened: Callable[[Languages | None], list[ParallelCorpus]],
    stored: Languages | None,
    languages: Languages | None,
    fixed: bool,
) -> list[ParallelCorpus]:
    """The corpora in the model's `stored` direction, unless the user gave `languages` or `fixed` the sides.

    `opened` opens them for the given languages, or for None as they declare themselves.
    """
    try:
        found = opened(languages)
    except UserError:  # a file with three languages, say, of which the model names two
        if languages or not stored:
            raise
        found = opened(stored)
    declared = declared_languages(found)
    if stored and declared and not all(map(compatible, stored, declared)):
        if not (languages or fixed) and all(map(compatible, stored, declared[::-1])):
            return opened(stored)
        say("Note: the model translates {} to {}, and the corpus is {} to {}.".format(*stored, *declared))
    return found


class ValidationChoice(NamedTuple):
    """What a run validates on: whole corpora, and a slice held out of some of its training corpora."""

    validation: list[ParallelCorpus]
    hold_out_of: list[ParallelCorpus]


def choose_validation(
    corpora: list[ParallelCorpus], given: list[ParallelCorpus], dataset: str | None
) -> ValidationChoice:
    """The `given` validation corpora if there are any. If not, each of the training `corpora` gives a slice.

    The exception is a `dataset`, the last of the corpora, that has a validation split of its own.
    """
    if given:
        return ValidationChoice(given, [])
    own = find_split(dataset, "validation", corpora[-1].languages) if dataset else None
    return ValidationChoice([], list(corpora)) if own is None else ValidationChoice([own], corpora[:-1])


def find_split(dataset: str, split: str, languages: Languages | None) -> ParallelCorpus | None:
    """A split of a named data set, or None if it has no such split."""
    from keras_transformer.data.datasets import MissingSplit  # slow to import

    try:
        return ParallelCorpus.from_dataset(dataset, split, languages=languages)
    except MissingSplit:
        return None


def read_glossary(
    path: Path,
    encoding: str | None,
    stored: Languages | None,
    languages: Languages | None = None,
    columns: tuple[str, str] | None = None,
) -> dict[str, str]:
    """The terms in a JSON object or in any corpus format, turned to the model's `stored` direction."""

    def opened(wanted: Languages | None) -> list[ParallelCorpus]:
        if path.suffix.lower() == ".json":
            return [ParallelCorpus.from_pairs(_json_object(path, encoding).items())]
        return [ParallelCorpus.from_file(path, languages=wanted, encoding=encoding, columns=columns)]

    corpus = _in_direction(opened, stored, languages, fixed=bool(columns))[0]
    glossary, report = dict[str, str](), Report()
    for pair in corpus.read(report):
        if not (pair.source and pair.target):
            report.skip("blank on one or both sides", pair)
        elif glossary.setdefault(pair.source, pair.target) != pair.target:
            both = f"{glossary[pair.source]!r} and as {pair.target!r}"
            raise UserError(f"{path} translates {pair.source!r} as {both}. Keep one.")
    if not glossary:
        raise UserError(f"{path} has no terms. Give two columns: a source term, and its translation.")
    # A term that never matches makes no noise, so show how the file was read.
    first = " -> ".join(map(excerpt, next(iter(glossary.items()))))
    summary = (
        f"Glossary entries: {len(glossary):,}{describe_direction(corpus.languages)}. The first is {first}."
    )
    say("\n  ".join([summary, *report.lines()]))
    return glossary


def _json_object(path: Path, encoding: str | None) -> dict[str, str]:
    try:
        terms = json.loads("\n".join(read_lines(InputFile.at(path), encoding)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(terms, dict) or not all(isinstance(term, str) for term in terms.values()):
        raise UserError(f'{path} must hold one object of terms, as in {{"dog": "Hund"}}.')
    return terms
