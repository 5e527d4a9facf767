"""A parallel corpus, read lazily from wherever it is kept."""

import codecs
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_transformer.checks import check_size
from keras_transformer.data.encoded import EncodedCorpus, Encoding, encode_temporarily
from keras_transformer.data.readers.corpora import GivenPairs, ParallelText, open_file, read_pairs
from keras_transformer.data.readers.report import (
    Approved,
    Holds,
    Pair,
    Reader,
    ReadOptions,
    Report,
    ReviewedReader,
)
from keras_transformer.errors import UserError, argument
from keras_transformer.files.reading import BYTE_ORDER_MARKS, InputFile, check_encoding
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
        self.row_languages: Languages | None = getattr(getattr(reader, "by_row", None), "stated", None)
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
        """Two text files, plain or compressed, in which line N of one translates line N of the other."""
        first, second = InputFile.at(source), InputFile.at(target)
        options = _options(languages, encoding)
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
        """A TSV, CSV, XLSX, JSON Lines, TMX, XLIFF, TBX or PO file, or a zip.

        `columns` picks the source and target of a table or of JSON Lines, by name or by number from 1.
        """
        file = InputFile.at(path)
        options = _options(languages, encoding, columns)
        try:
            reader = open_file(file, options)
        except UserError as error:
            if isinstance(error, SeveralLanguages) or not (encoding and _is_misread(file, encoding)):
                raise
            raise UserError(
                f"{file} is Unicode, and does not open with {argument('encoding', encoding)}. Leave that "
                "out, even to resume a run that was started with it: each file's encoding is detected."
            ) from error
        return cls(reader, file.path.name, (file.path,), options)

    @classmethod
    def all_from_file(
        cls, path: _Path, *, source: str | None = None, encoding: str | None = None
    ) -> list["ParallelCorpus"]:
        """A corpus from the source to each other language of a file. A bilingual file gives one.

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
        return read_pairs(self._reader, report)

    def by_file(self, report: Report) -> Iterator[tuple[Holds, Iterator[Pair]]]:
        """Like `read`, with what kind of text each file holds."""
        yield getattr(self._reader, "holds", "text"), self.read(report)

    def approved(self, report: Report) -> Iterator[Approved]:
        """The pairs that a translation memory takes, exactly as the file has them."""
        if isinstance(self._reader, ReviewedReader):
            return self._reader.approved(report)
        return (Approved(source, target) for source, target, _ in self._reader.rows(report))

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
        encoded = encode_temporarily(self, encoding)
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


def _is_misread(file: InputFile, encoding: str) -> bool:
    """Whether `encoding` is a legacy one, and the file begins in Unicode that is more than ASCII."""
    if check_encoding(encoding).startswith("utf"):
        return False
    head = file.head()
    if head.startswith(BYTE_ORDER_MARKS):
        return True
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        return False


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
) -> Any:
    """`ParallelCorpus.batches`, with the prompt that a model of those `directions` takes for this corpus."""
    from keras_transformer.data.padded import CorpusBatches  # this loads Keras

    check_corpus(corpus)
    check_size("tokens", tokens, smallest=2)
    check_size("seed", seed, smallest=0)
    prompt = direction_of(corpus, directions or Directions()).prompt
    encoding = replace(_encoding(source, target, tokens), prompt=prompt)
    encoded = encode_temporarily(corpus, encoding)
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
