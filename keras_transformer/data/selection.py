"""From the files and names that a user gave to corpora: their direction, validation sets and glossaries."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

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
    files: list[Path] | None = None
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

    def open_for(self, stored: Sequence[str] | None, split: str = "train") -> list[ParallelCorpus]:
        """Like `open`, but turned to a model's `stored` direction where the user has not set one."""
        if not stored:
            return self.open(split)
        turned = replace(self, languages=(stored[0], stored[1]))
        try:
            found = self.open(split)
        except UserError:  # a file with three languages, say, of which the model names two
            if self.languages:
                raise
            found = turned.open(split)
        declared = declared_languages(found)
        if declared and not all(map(compatible, stored, declared)):
            users_choice = self.languages or self.columns or self.source
            if not users_choice and all(map(compatible, stored, declared[::-1])):
                return turned.open(split)
            say("Note: the model translates {} to {}, and the corpus is {} to {}.".format(*stored, *declared))
        return found

    def open_validation(
        self, opened: list[ParallelCorpus], source: Path | None, target: Path | None, files: list[Path] | None
    ) -> list[ParallelCorpus]:
        """The validation files that the user named, if any, read like the `opened` training corpora."""
        if not (source or files):
            return []
        languages, columns = self.languages or declared_languages(opened), self.columns if files else None
        return CorpusSelection(source, target, files, None, languages, self.encoding, columns).open()

    def default_validation(
        self, opened: list[ParallelCorpus]
    ) -> tuple[list[ParallelCorpus], list[ParallelCorpus]]:
        """A data set's own validation split if it has one, and the corpora that must give a slice instead."""
        own = self.other_split(opened, "validation")
        return ([], opened) if own is None else ([own], opened[:-1])

    def other_split(self, opened: list[ParallelCorpus], split: str) -> ParallelCorpus | None:
        """Another split of the data set, which is the last of `opened`. None if there is no such thing."""
        if not self.dataset:
            return None
        from keras_transformer.data.datasets import MissingSplit  # slow to import

        try:
            return ParallelCorpus.from_dataset(self.dataset, split, languages=opened[-1].languages)
        except MissingSplit:
            return None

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


def read_glossary(
    path: Path,
    encoding: str | None,
    stored: Languages | None,
    languages: Languages | None = None,
    columns: tuple[str, str] | None = None,
) -> dict[str, str]:
    """The terms in a JSON object or in any corpus format, turned to the model's `stored` direction."""
    if path.suffix.lower() == ".json":
        corpus = ParallelCorpus.from_pairs(_json_object(path, encoding).items())
    else:
        selection = CorpusSelection(files=[path], languages=languages, encoding=encoding, columns=columns)
        [corpus] = selection.open_for(stored)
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
