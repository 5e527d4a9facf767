"""A corpus tokenised once, into files that are memory-mapped."""

import itertools
import tempfile
import warnings
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.errors import Adapted, UserError
from keras_transformer.languages.directions import TaskPrompt
from keras_transformer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from keras_transformer.data.corpus import ParallelCorpus

Item = TypeVar("Item")
Ids = list[int] | np.ndarray
IdPair = tuple[Ids, Ids]

_SIDES = ("source", "target")
_DTYPE = "<i4"
_IDS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Encoding:
    """How a pair of texts becomes two lists of ids."""

    source: Tokenizer
    target: Tokenizer
    max_length: int  # subwords on each side, counting the end token
    prompt: TaskPrompt = TaskPrompt()  # noqa: RUF009 (it is immutable)
    tag: int | None = None  # an id that goes first in each source, as the tag of back-translations does

    def ids(self, sources: list[str], targets: list[str]) -> tuple[list[list[int]], list[list[int]]]:
        prompt, lead = self.prompt, [] if self.tag is None else [self.tag]
        prefixed = [prompt.prefix + source for source in sources]
        return (
            [lead + prompt.source_ids(ids) for ids in self.source.encode(prefixed)],
            [prompt.target_ids(ids) for ids in self.target.encode(targets)],
        )


class EncodedSide:
    """The ids of one side's sentences, end to end, with their prompt and without start and end tokens."""

    def __init__(self, folder: Path, name: str) -> None:
        ids = folder / f"{name}.ids"
        self.lengths = np.fromfile(folder / f"{name}.lengths", _DTYPE)
        self.starts = np.cumsum(self.lengths, dtype="int64") - self.lengths
        if ids.stat().st_size != 4 * self.lengths.sum(dtype="int64"):
            raise OSError(f"{ids} is damaged")
        self.ids = np.asarray(np.memmap(ids, _DTYPE, mode="r")) if ids.stat().st_size else np.zeros(0, _DTYPE)

    def sentence(self, index: int) -> np.ndarray:
        start = self.starts[index]
        return self.ids[start : start + self.lengths[index]]

    def ids_within(self, vocab_size: int, specials: tuple[int, ...]) -> bool:
        """Whether every id is in the vocabulary, and none is one of `specials`."""
        parts = (self.ids[start : start + _IDS_AT_ONCE] for start in range(0, len(self.ids), _IDS_AT_ONCE))
        return not any(((ids < 0) | (ids >= vocab_size) | np.isin(ids, specials)).any() for ids in parts)


class EncodedCorpus:
    """Both sides of a corpus, as `encode_corpus` wrote them."""

    def __init__(self, folder: Path) -> None:
        self.source, self.target = (EncodedSide(folder, name) for name in _SIDES)

    def __len__(self) -> int:
        return len(self.source.lengths)

    def pair(self, index: int) -> IdPair:
        return self.source.sentence(index), self.target.sentence(index)


def encode_corpus(
    pairs: Iterable[Pair], encoding: Encoding, folder: Path, report: Report, withheld: Container[str] = ()
) -> EncodedCorpus:
    """Tokenise into `folder`. A pair with a blank, over-long or `withheld` side is left out, and reported."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        files = [
            [stack.enter_context((folder / f"{name}.{kind}").open("wb")) for kind in ("ids", "lengths")]
            for name in _SIDES
        ]
        for chunk in chunks(_usable(pairs, withheld, report), 10_000):
            sides = encoding.ids([pair.source for pair in chunk], [pair.target for pair in chunk])
            lengths = np.array([[len(ids) for ids in side] for side in sides], _DTYPE)
            fits = lengths.max(axis=0) < encoding.max_length
            for index in np.flatnonzero(~fits):
                report.skip(f"longer than {encoding.max_length} pieces", chunk[index])
            for side, side_lengths, (ids_file, lengths_file) in zip(sides, lengths, files, strict=True):
                kept = itertools.chain.from_iterable(itertools.compress(side, fits))
                ids_file.write(np.fromiter(kept, _DTYPE).tobytes())
                lengths_file.write(side_lengths[fits].tobytes())
    return EncodedCorpus(folder)


def encode_temporarily(corpus: "ParallelCorpus", encoding: Encoding) -> EncodedCorpus:
    """Tokenise into temporary files. Their memory maps stay readable after they are deleted."""
    report = Report()
    with tempfile.TemporaryDirectory(prefix="keras-transformer-", ignore_cleanup_errors=True) as folder:
        encoded = encode_corpus(corpus.read(report), encoding, Path(folder), report)
    if not len(encoded):
        raise UserError("\n".join([f"{corpus.name} has no pair to make batches of.", *report.lines()]))
    if report.skipped:
        warnings.warn("\n".join([f"{corpus.name}:", *report.lines()]), Adapted, stacklevel=3)
    return encoded


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Lists of `size` items, and a last one that may be shorter."""
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def _usable(pairs: Iterable[Pair], withheld: Container[str], report: Report) -> Iterator[Pair]:
    for pair in pairs:
        if not (pair.source and pair.target):
            report.skip("blank on one or both sides", pair)
        elif pair.source in withheld or pair.target in withheld:
            report.skip("one side is in a validation set", pair)
        else:
            yield pair
