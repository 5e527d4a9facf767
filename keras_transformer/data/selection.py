"""From the files and names that a user gave to corpora: their direction, and validation and test sets."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from keras_transformer.data.corpus import ParallelCorpus, declared_languages, direction_of, likely_languages
from keras_transformer.data.readers.report import Report
from keras_transformer.errors import UserError, argument
from keras_transformer.languages.choosing import find_direction, offering
from keras_transformer.languages.directions import Directions
from keras_transformer.languages.tags import (
    Languages,
    SeveralLanguages,
    compatible,
    describe_direction,
    distinct_tags,
    primary,
    reversed_tags,
    whole_tags,
)
from keras_transformer.progress import counted, logger

Item = TypeVar("Item")


class TestSet(NamedTuple):
    """Pairs in one direction."""

    pairs: list[tuple[str, str]]
    languages: Languages | None

    @property
    def target(self) -> str | None:
        return self.languages[1] if self.languages else None


@dataclass(frozen=True)
class CorpusSelection:
    """The corpora that a user named, and how to read them. Each field holds one flag's value."""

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

    def open(
        self,
        split: str = "train",
        known: Sequence[Languages] = (),
        several: Literal["refuse", "all", "known"] = "refuse",
    ) -> list[ParallelCorpus]:
        """The --source and --target pair, then each --corpus, then `split` of the --dataset.

        A corpus is turned round if only its reverse is among the `known` directions. A file of `several`
        languages is refused, or gives all pairs from its source, or the known pairs if it has any.
        """
        if not self.given:
            raise UserError("No corpus given. Pass --source F --target F, or --corpus F, or --dataset NAME.")
        languages, offered = self.languages, offering(known) if known else None
        opened: list[ParallelCorpus] = []

        def read(path: Path) -> list[ParallelCorpus]:
            try:
                return [self._file(path, languages)]
            except SeveralLanguages as found:
                if several == "refuse":
                    raise
                held = [pair for pair in known if all(map(found.has, pair))] if several == "known" else []
                return [self._file(path, pair) for pair in held or found.directions()]

        def turned(corpus: ParallelCorpus, earlier: Sequence[ParallelCorpus]) -> Languages | None:
            """An earlier corpus or the model sets the direction, whatever order a file lists languages in."""
            if not corpus.languages or languages or self.columns:
                return None
            own, back = corpus.languages, reversed_tags(corpus.languages)
            if offered and (find_direction(own, offered) or find_direction(back, offered)):
                return None if find_direction(own, offered) else back
            declared = [one.languages for one in earlier]
            return back if back in declared and own not in declared else None

        if self.source and self.target:
            sides = self.source, self.target
            opened.append(ParallelCorpus.from_files(*sides, languages=languages, encoding=self.encoding))
        for path in self.files or ():
            for corpus in read(path):
                back = turned(corpus, opened)
                opened.append(self._file(path, back) if back else corpus)
        if self.dataset:
            corpus = ParallelCorpus.from_dataset(self.dataset, split, languages=languages)
            back = turned(corpus, ())
            opened.append(
                ParallelCorpus.from_dataset(self.dataset, split, languages=back) if back else corpus
            )
        return opened

    def _file(self, path: Path, languages: Languages | None) -> ParallelCorpus:
        return ParallelCorpus.from_file(
            path, languages=languages, encoding=self.encoding, columns=self.columns
        )

    def open_for_training(self, parent: Directions) -> list[ParallelCorpus]:
        """A parent of one direction takes just that from a file of several languages."""
        if parent.has_choice or not parent.languages:
            # The reverse of one of its directions is a new one, so no corpus is turned to suit it.
            pairs = set(parent.pairs())
            return self.open(known=[pair for pair in parent.pairs() if pair[::-1] in pairs], several="all")
        stored = parent.languages
        with suppress(UserError):  # Naming the model's languages may make a table readable.
            found = self.open(known=[stored], several="known")
            if any(set(map(primary, one.languages or stored)) != set(map(primary, stored)) for one in found):
                return found
        return self.open_for(stored)

    def open_for(self, stored: Sequence[str] | None, split: str = "train") -> list[ParallelCorpus]:
        """Like `open`, but turned to a model's `stored` direction where the user has not set one."""
        if not stored:
            return self.open(split)
        turned = replace(self, languages=(stored[0], stored[1]))
        try:
            found = self.open(split)
        except UserError:  # The file may have three languages, of which the model names two.
            if self.languages:
                raise
            found = turned.open(split)
        declared = declared_languages(found)
        if declared and not all(map(compatible, stored, declared)):
            users_choice = self.languages or self.columns or self.source
            if not users_choice and all(map(compatible, stored, declared[::-1])):
                return turned.open(split)
            logger.info(
                "Note: the model translates {} to {}, and the corpus is {} to {}.".format(*stored, *declared)
            )
        return found

    def open_validation(
        self,
        opened: list[ParallelCorpus],
        source: Path | None,
        target: Path | None,
        files: list[Path] | None,
        parent: Directions,
    ) -> list[ParallelCorpus]:
        """The validation files that the user named, if any, read like the `opened` training corpora."""
        if not (source or files):
            return []
        named = replace(
            self,
            source=source,
            target=target,
            files=files,
            dataset=None,
            columns=self.columns if files else None,
        )
        trained = [whole_tags(one) for one in map(likely_languages, opened) if one]
        names = distinct_tags(trained)
        known = list(dict.fromkeys((names[one], names[other]) for one, other in trained))
        if len(known) > 1 or (known and parent.has_choice):
            return named.open(known=known, several="known")
        return replace(named, languages=self.languages or declared_languages(opened)).open()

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
        from keras_transformer.data.datasets import MissingSplit  # It is slow to import.

        try:
            return ParallelCorpus.from_dataset(self.dataset, split, languages=opened[-1].languages)
        except MissingSplit:
            return None

    def test_sets(self, directions: Sequence[Languages], split: str = "test") -> list[TestSet]:
        """Pairs to measure a model of those `directions` on, in order and as the files have them."""
        sets = [
            TestSet([pair[:2] for pair in all_pairs(corpora, ParallelCorpus.read)], languages)
            for corpora, languages in self.test_corpora(directions, split)
        ]
        for pairs, languages in (one for one in sets if one.languages and len(directions) > 1):
            logger.info(f"Reading {counted(len(pairs), 'pair')}{describe_direction(languages)}.")
        return sets

    def test_corpora(
        self, directions: Sequence[Languages], split: str = "test"
    ) -> list[tuple[list[ParallelCorpus], Languages | None]]:
        """The corpora that make up each test set, and its direction."""
        if len(directions) < 2:
            stored = directions[0] if directions else None
            found = self.open_for(stored, split)
            return [(found, declared_languages(found) or stored)]
        offered = offering(directions)

        def direction(corpus: ParallelCorpus) -> Languages | None:
            languages = likely_languages(corpus)
            if languages and languages[0] != languages[1]:
                return direction_of(corpus, offered).languages
            option = argument("languages", "SRC", "TGT")
            logger.info(
                f"Note: {corpus.name} states no direction, so the model uses its default. Give {option}."
            )
            return None

        corpora = self._offered_only(self.open(split, directions, several="all"), offered)
        return [(list(own), languages) for languages, own in itertools.groupby(corpora, direction)]

    @staticmethod
    def _offered_only(found: list[ParallelCorpus], offered: Directions) -> Iterator[ParallelCorpus]:
        """A file of several languages may have more than the model, as long as one pair fits."""
        fitting = [one for one in found if one.languages and find_direction(one.languages, offered)]
        for corpus in found:
            if corpus in fitting or all(one.name != corpus.name for one in fitting):
                yield corpus
            else:
                name = corpus.name + describe_direction(corpus.languages)
                logger.info(f"Note: leaving out {name}, which the model does not translate.")


def all_pairs(
    corpora: Sequence[ParallelCorpus], read: Callable[[ParallelCorpus, Report], Iterable[Item]]
) -> list[Item]:
    """What `read` gives of each corpus. It says what was skipped, and raises if that is everything."""
    pairs: list[Item] = []
    for corpus in corpora:
        report = Report()
        pairs += read(corpus, report)
        for line in report.lines():
            logger.info(f"{corpus.name}: {line}")
    if not pairs:
        raise UserError(f"{corpora[0].name} has no pairs.")
    return pairs
