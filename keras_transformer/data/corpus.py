"""A parallel corpus, read lazily from wherever it is kept."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_transformer.checks import as_path, check_size
from keras_transformer.data.corpus_folders import open_folder
from keras_transformer.data.encoded import EncodedCorpus, Encoding, encode_temporarily
from keras_transformer.data.readers.collection import Collection
from keras_transformer.data.readers.corpora import (
    GivenPairs,
    ParallelText,
    as_pairs,
    check_is_lines,
    open_file,
)
from keras_transformer.data.readers.report import (
    Approved,
    Holds,
    Pair,
    Reader,
    ReadOptions,
    Report,
    approved_pairs,
    holds,
    row_languages,
)
from keras_transformer.errors import UserError, argument, either
from keras_transformer.files.folders import names_several, short_name
from keras_transformer.files.reading import InputFile, check_encoding
from keras_transformer.languages.choosing import find_direction
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest
from keras_transformer.languages.tags import (
    Languages,
    SeveralLanguages,
    ShortTags,
    compatible,
    named_direction,
    short_tags,
)
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.trained_on import TrainedOn, length_of_sources
from keras_transformer.text.tokenizer import PublishedTokenizer, Tokenizer

MAX_LENGTH = 256  # a pair with more subwords on either side is left out

_Path = str | os.PathLike[str]


class ParallelCorpus:
    """Pairs of source and target text, in NFC and without surrounding space. Each iteration reads afresh.

    `languages` are the source's and the target's, if they were given or the files declare them.
    """

    def __init__(self, reader: Reader, name: str, files: tuple[Path, ...], options: ReadOptions) -> None:
        """Use one of the `from_` constructors."""
        self._reader = reader
        self._length: int | None = None
        self.name = name
        self.files = files
        self.languages = reader.languages
        # A table's rows may name their languages. That stays out of `identity`, which stored runs compare.
        self.row_languages = row_languages(reader)
        encoding = check_encoding(options.encoding) if options.encoding else None
        # Together with the files' content, this determines the pairs. A run stores it as `read_as` and
        # compares it on resuming, so not one character of it may change.
        self.identity = (
            f"{reader.kind}; Options(languages={self.languages!r}, encoding={encoding!r}, "
            f"columns={options.columns!r})"
        )

    @classmethod
    def from_files(
        cls, source: _Path, target: _Path, *, languages: Languages | None = None, encoding: str | None = None
    ) -> "ParallelCorpus":
        """Two text files, in which line N of one translates line N of the other.

        Or else two documents, which are paired by their structure, or two folders or globs of either.
        """
        from keras_transformer.documents.corpora.translations import open_translations

        options, paths = _options(languages, encoding), (as_path(source), as_path(target))
        if found := open_translations(*paths, options):
            return cls._of(found, " + ".join(map(short_name, paths)), options)
        first, second = InputFile.at(source), InputFile.at(target)
        for file in second, first:
            check_is_lines(file.unzipped())
        name = f"{first.path.name} + {second.path.name}"
        return cls(ParallelText(first, second, options), name, (first.path, second.path), options)

    @classmethod
    def from_file(
        cls,
        path: _Path,
        *,
        languages: Languages | None = None,
        encoding: str | None = None,
        columns: Sequence[str | int] | None = None,
    ) -> "ParallelCorpus":
        """A TSV, CSV, XLSX, JSON Lines, TMX, XLIFF, TBX, PO or MO file, a zip, or a folder or glob of such.

        `columns` picks the source and target of a table or of JSON Lines, by name or by number from 1.
        """
        path, options = as_path(path), _options(languages, encoding, columns)
        if not names_several(path):
            return cls(open_file(InputFile.at(path), options), path.name, (path,), options)
        from keras_transformer.documents.corpora.translations import open_site

        if not (found := open_folder(path, options) or open_site(path, options)):
            raise UserError(
                f"{path} has no corpus in it, such as a TMX, XLIFF, PO, MO or TSV file, and no documents "
                "whose paths name two languages. For a folder and its translation, use "
                f"{either('from_files', '--source and --target')}."
            )
        return cls._of(found, short_name(path), options)

    @classmethod
    def _of(cls, files: Collection, name: str, options: ReadOptions) -> "ParallelCorpus":
        return cls(files, name, tuple(path for part in files.parts for path in part.paths), options)

    @classmethod
    def all_from_file(
        cls, path: _Path, *, source: str | None = None, encoding: str | None = None
    ) -> list["ParallelCorpus"]:
        """A corpus from the source to each other language of a file or a folder. Two languages give one.

        `source` is by default the language that the file declares as its source, or else its first.
        """
        try:
            corpus = cls.from_file(path, encoding=encoding)
        except SeveralLanguages as several:
            if source and not several.has(source):
                raise UserError(f"The source {source!r:.40} is not among the languages. {several}") from None
            return [
                cls.from_file(path, languages=two, encoding=encoding) for two in several.directions(source)
            ]
        if not (source and corpus.languages) or compatible(source, corpus.languages[0]):
            return [corpus]
        return [cls.from_file(path, languages=(source, corpus.languages[0]), encoding=encoding)]

    @classmethod
    def from_pairs(
        cls, pairs: Iterable[tuple[str, str]], *, languages: Languages | None = None
    ) -> "ParallelCorpus":
        """Pairs from Python. An iterator, which can be read only once, is kept as a list."""
        kept = list(pairs) if isinstance(pairs, Iterator) else pairs
        options = _options(languages)
        return cls(GivenPairs("pairs", lambda: kept, options.languages), "pairs", (), options)

    @classmethod
    def from_dataset(
        cls, name: str, split: str = "train", *, languages: Languages | None = None
    ) -> "ParallelCorpus":
        """One split of a named dataset."""
        from keras_transformer.data.datasets import Dataset  # this import is slow

        options = _options(languages)
        dataset = Dataset(name, split, options.languages)
        reader = GivenPairs(f"dataset {dataset.identity}; split={split}", dataset.pairs, dataset.languages)
        return cls(reader, f"{name} ({split})", (), options)

    def read(self, report: Report) -> Iterator[Pair]:
        """The pairs with their line numbers. What the file holds besides is counted in `report`."""
        return as_pairs(self._reader.rows(report))

    def by_file(self, report: Report) -> Iterator[tuple[Holds, Iterator[Pair]]]:
        """Like `read`, with what kind of text each file holds."""
        if isinstance(self._reader, Collection):
            return ((kind, as_pairs(rows)) for kind, rows in self._reader.by_file(report))
        return iter([(holds(self._reader), self.read(report))])

    @property
    def file_names(self) -> list[str]:
        """Of a corpus of many files or of documents, each one's path inside its folder. Otherwise none."""
        return [part.name for part in self._reader.parts] if isinstance(self._reader, Collection) else []

    def split_files(self) -> tuple["ParallelCorpus", "ParallelCorpus"] | None:
        """Of a corpus of many files, most of them, and a few to hold out."""
        if not (isinstance(self._reader, Collection) and (split := self._reader.split())):
            return None
        most, few = (self._of(own, self.name, ReadOptions()) for own in split)
        return most, few

    def as_translated(self, split: bool = True) -> "ParallelCorpus":
        """The pairs as `train` gets them. Without languages they may not be prose, and stay as they are."""
        from keras_transformer.documents.corpora.model_text import ForTraining

        if not self.languages:
            return self
        return ParallelCorpus(ForTraining(self, split), self.name, self.files, ReadOptions())

    def approved(self, report: Report) -> Iterator[Approved]:
        """The pairs that a translation memory takes, exactly as the file has them."""
        return approved_pairs(self._reader, report)

    def batches(
        self,
        tokenizer: Tokenizer,
        tokens: int = 2048,
        *,
        target_tokenizer: Tokenizer | None = None,
        seed: int = 0,
    ) -> Any:
        """Shuffled batches of about `tokens` tokens, for `fit` or to iterate over, one pass an epoch."""
        return packed_batches(self, tokenizer, target_tokenizer, tokens, seed)

    def dataset(
        self,
        tokenizer: Tokenizer,
        batch_size: int = 64,
        *,
        target_tokenizer: Tokenizer | None = None,
        config: TransformerConfig | None = None,
        seed: int = 0,
    ) -> Any:
        """A shuffled `tf.data.Dataset` of `((source_ids, decoder_input_ids), target_ids)`, one pair a row.

        `config` gives the ids of the padding, start and end tokens, if they are not the default ones.
        """
        from keras_transformer.data.batching import bucketed  # this loads Keras

        check_size("batch_size", batch_size)
        check_size("seed", seed, smallest=0)
        if config is None and isinstance(tokenizer, PublishedTokenizer):
            raise UserError(
                "An imported model has special ids of its own. Pass config=translator.model.config."
            )
        config = config or TransformerConfig()
        encoding = _encoding(tokenizer, target_tokenizer, config.position_limit or MAX_LENGTH)
        encoded = encode_temporarily(self.as_translated(), encoding)
        dataset = bucketed(encoded, batch_size, config, seed)
        dataset.trained_on = _trained_on(self, encoded, encoding)
        return dataset

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return (pair[:2] for pair in self.read(Report()))

    def __len__(self) -> int:
        if self._length is None:
            self._length = sum(1 for _ in self._reader.rows(Report()))
        return self._length

    def __repr__(self) -> str:
        return f"<ParallelCorpus {self.name}>"


def check_corpus(corpus: object) -> None:
    if not isinstance(corpus, ParallelCorpus):
        raise UserError(f"corpus is a {type(corpus).__name__}. Make one with ParallelCorpus.from_pairs, say.")


def packed_batches(
    corpus: ParallelCorpus,
    source: Tokenizer,
    target: Tokenizer | None,
    tokens: int,
    seed: int,
    directions: Directions | None = None,
    split: bool = True,
) -> Any:
    """`ParallelCorpus.batches`, with the prompt that a model of those `directions` takes for this corpus."""
    from keras_transformer.data.padded import CorpusBatches  # this loads Keras

    check_corpus(corpus)
    check_size("tokens", tokens, smallest=2)
    check_size("seed", seed, smallest=0)
    prompt = direction_of(corpus, directions or Directions()).prompt
    encoding = replace(_encoding(source, target, tokens), prompt=prompt)
    encoded = encode_temporarily(corpus.as_translated(split), encoding)
    batches = CorpusBatches(encoded, tokens, seed, marked=prompt.target_mark is not None)
    batches.lacks_special_ids = isinstance(source, PublishedTokenizer)
    batches.trained_on = _trained_on(corpus, encoded, encoding)
    if directions is None:  # `fit` will warn if the model expects a prefix or tags
        batches.unprompted_source = source.decode([encoded.source.sentence(0)])[0]
    return batches


def _trained_on(corpus: ParallelCorpus, encoded: EncodedCorpus, encoding: Encoding) -> TrainedOn:
    sources = [(encoded.source.ids, encoded.source.lengths)]
    length = length_of_sources(sources, encoding.source, [encoding.prompt.prefix])
    if not corpus.languages:
        return TrainedOn(None, length)
    source, target = short_tags(*corpus.languages)
    return TrainedOn((source, target), length)


def direction_of(corpus: ParallelCorpus, directions: Directions) -> Direction:
    """The direction in which a model reads the corpus. Raises if the model has several and none fits."""
    languages = likely_languages(corpus)
    if not (directions.has_choice and languages) or languages[0] == languages[1]:
        return directions.default
    return closest_direction(languages, directions, corpus.name)


def closest_direction(languages: Languages, directions: Directions, name: str) -> Direction:
    """The model's direction for a corpus of those languages. If none fits, the error begins with `name`."""
    try:
        return find_direction(languages, directions) or directions.choose(LanguageRequest(*languages))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def likely_languages(corpus: ParallelCorpus) -> Languages | None:
    """The corpus's languages, or else those in the name of its only file, as in news.en-de.tsv."""
    return corpus.languages or (named_direction(corpus.files[0].name) if len(corpus.files) == 1 else None)


def _encoding(source: Tokenizer, target: Tokenizer | None, max_length: int) -> Encoding:
    if not isinstance(source, Tokenizer):
        raise UserError(
            f"tokenizer has the type {type(source).__name__}. Get one from Tokenizer.train or a Translator."
        )
    return Encoding(source, target or source, min(MAX_LENGTH, max_length))


def declared_languages(corpora: Iterable[ParallelCorpus]) -> Languages | None:
    """The languages of the first corpus that has any, which sets the default direction."""
    return next((corpus.languages for corpus in corpora if corpus.languages), None)


def _options(
    languages: Sequence[str] | None, encoding: str | None = None, columns: Sequence[str | int] | None = None
) -> ReadOptions:
    if encoding:
        check_encoding(encoding)
    two = languages if isinstance(languages, ShortTags) else _two("languages", languages, ("en", "de"))
    return ReadOptions(two, encoding or None, _two("columns", columns, (1, 2)))


def _two(what: str, values: Sequence[str | int] | None, example: tuple) -> tuple[str, str] | None:
    if values is None:
        return None
    if isinstance(values, str) or len(values) != 2 or not all(str(value).strip() for value in values):
        raise UserError(
            f"Give two {what}, the source's and the target's ({argument(what, *example)}), not {values!r}."
        )
    return str(values[0]).strip(), str(values[1]).strip()
