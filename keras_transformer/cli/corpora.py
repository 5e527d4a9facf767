"""From the flags that name a corpus to its pairs, in the right direction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from keras_transformer.data.corpus import ParallelCorpus, declared_languages
from keras_transformer.errors import UserError
from keras_transformer.formats.languages import compatible
from keras_transformer.formats.report import Report
from keras_transformer.progress import say

Languages = tuple[str, str] | None


@dataclass(frozen=True)
class CorpusFlags:
    source: Path | None = None
    target: Path | None = None
    files: Sequence[Path] | None = None
    dataset: str | None = None
    languages: Languages = None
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

    def open_for(self, stored: Languages, split: str = "train") -> list[ParallelCorpus]:
        """The same, for a model with that `stored` direction."""

        def opened(wanted: Languages) -> list[ParallelCorpus]:
            return replace(self, languages=wanted).open(split)

        return in_direction(opened, stored, self.languages, pinned=bool(self.columns or self.source))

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


def in_direction(
    opened: Callable[[Languages], list[ParallelCorpus]], stored: Languages, languages: Languages, pinned: bool
) -> list[ParallelCorpus]:
    """The corpora in the model's `stored` direction, unless `languages` or `pinned` sides say otherwise."""
    try:
        found = opened(languages)
    except UserError:  # a file with three languages, say, of which the model names two
        if languages or not stored:
            raise
        found = opened(stored)
    declared = declared_languages(found)
    if stored and declared and not all(map(compatible, stored, declared)):
        if not (languages or pinned) and all(map(compatible, stored, declared[::-1])):
            return opened(stored)
        say("Note: the model translates {} to {}, and the corpus is {} to {}.".format(*stored, *declared))
    return found


def direction(languages: Languages) -> str:
    """The end of a message."""
    return ", {} to {}".format(*languages) if languages else ""
