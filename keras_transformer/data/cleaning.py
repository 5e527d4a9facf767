"""Dropping pairs that would harm training or flatter a score, and keeping the rest on disk."""

import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from hashlib import blake2b
from pathlib import Path
from types import MappingProxyType
from unicodedata import normalize

from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.encoded import chunks
from keras_transformer.data.readers.corpora import is_plain_text
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.errors import UserError
from keras_transformer.files.folders import names_several
from keras_transformer.files.reading import InputFile, read_lines
from keras_transformer.languages.tags import Languages
from keras_transformer.text.bpe import Sample

MAX_CHARACTERS = 5000
MAX_RATIO = 3
_RATIO_SLACK = 20  # a short phrase can rightly have a translation many times as long

# Han, kana and Hangul syllables: one of them says as much as two or three Latin letters.
_DENSE = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U0003ffff]+")
_DENSE_WEIGHT = 2.5
_BREAKS = re.compile("[\0\t-\r\x1c-\x1e\x85\u2028\u2029]+")


def clean(
    pairs: Iterable[Pair],
    report: Report,
    exclude: Mapping[str, Iterable[tuple[str, str]]] = MappingProxyType({}),
    seen: set[int] | None = None,
) -> Iterator[Pair]:
    """The pairs fit to train on, each side on one line. The others are counted in `report`.

    `exclude` maps a reason to the pairs to drop for it, in either direction. An excluded pair with one blank
    side drops every pair that has its other side. `seen` has the hashes of the pairs kept so far.
    """
    banned_pairs, banned_sides = _index(exclude)
    seen = set() if seen is None else seen
    for pair in pairs:
        source, target, line = pair
        if not (source.isprintable() and target.isprintable()):
            source, target = one_line(source), one_line(target)
            pair = Pair(source, target, line)
        reason = _flaw(source, target)
        if not reason:
            key = _key(source, target)
            reason = banned_pairs.get(key)
            if banned_sides and not reason:
                reason = banned_sides.get(_key(source)) or banned_sides.get(_key(target))
            if not reason and key in seen:
                reason = "duplicate"
        if reason:
            report.skip(reason, pair)
        else:
            seen.add(key)
            yield pair


def exclusion_test(exclude: Mapping[str, Iterable[tuple[str, str]]]) -> Callable[[tuple[str, str]], bool]:
    """A function that says whether `clean` would drop a pair as excluded. It reads `exclude` on first use."""
    index = cache(partial(_index, exclude))

    def is_excluded(pair: tuple[str, str]) -> bool:
        pairs, sides = index()
        source, target = map(one_line, pair)
        return _key(source, target) in pairs or _key(source) in sides or _key(target) in sides

    return is_excluded


class Spool:
    """Cleaned pairs that wait to be tokenised, in an unnamed temporary file that no crash leaves behind."""

    def __init__(
        self, name: str, folder: Path, pairs: Iterable[Pair], report: Report, sample: Sample | None = None
    ) -> None:
        """Store `pairs`, and add them to `sample`. Raises if there are none, with the reasons in `report`."""
        self.name, self.report, self.count = name, report, 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`drain` closes it)
        for chunk in chunks(pairs, 10_000):
            pickle.dump(list(map(tuple, chunk)), self._file)  # plain tuples pickle faster than named ones
            self.count += len(chunk)
            if sample:
                sample.extend(pair[:2] for pair in chunk)
        if not self.count:
            raise self.nothing_left()

    def __iter__(self) -> Iterator[Pair]:
        self._file.seek(0)
        while self._file.peek(1):
            yield from map(Pair._make, pickle.load(self._file))

    def drain(self) -> Iterator[Pair]:
        """Read the pairs for the last time, and free their space on disk."""
        with self._file:
            yield from self

    def nothing_left(self) -> UserError:
        return UserError("\n  ".join([f"{self.name} has no pair to train on.", *self.report.lines()]))


def read_exclusions(
    path: Path, languages: Languages | None, encoding: str | None, each_text: bool = False
) -> Iterable[tuple[str, str]]:
    """The pairs of a corpus file, or the lines of a text in one language as pairs with a blank side.

    With `each_text`, a corpus's texts in every language are excluded one by one, as such lines are.
    """
    if not names_several(path) and is_plain_text(file := InputFile.at(path), encoding):
        return [(line, "") for line in read_lines(file.unzipped(), encoding)]
    if each_text:
        corpora = ParallelCorpus.all_from_file(path, encoding=encoding)
        return [(text, "") for corpus in corpora for pair in corpus for text in pair]
    return ParallelCorpus.from_file(path, languages=languages, encoding=encoding)


def _flaw(source: str, target: str) -> str | None:
    """The reason to drop a pair, if it has one."""
    if not source or not target or source.isspace() or target.isspace():
        return "blank on one or both sides"
    if len(source) > MAX_CHARACTERS or len(target) > MAX_CHARACTERS:
        return f"longer than {MAX_CHARACTERS:,} characters"
    first, second = length_in_letters(source), length_in_letters(target)
    if first > MAX_RATIO * second + _RATIO_SLACK or second > MAX_RATIO * first + _RATIO_SLACK:
        return f"lengths mismatched, with a ratio above {MAX_RATIO}"
    return None


def length_in_letters(text: str) -> float:
    """The length in Latin letters, roughly."""
    if text.isascii() or not _DENSE.search(text):
        return len(text)
    others = len(_DENSE.sub("", text))
    return others + _DENSE_WEIGHT * (len(text) - others)


def _index(exclude: Mapping[str, Iterable[tuple[str, str]]]) -> tuple[dict[int, str], dict[int, str]]:
    """The reason to drop each excluded pair, and each excluded single text, by its hash."""
    pairs: dict[int, str] = {}
    sides: dict[int, str] = {}
    for reason, excluded in exclude.items():
        for pair in excluded:
            source, target = (one_line(normalize("NFC", side)) for side in pair[:2])
            if source and target:
                pairs.setdefault(_key(source, target), reason)
                pairs.setdefault(_key(target, source), reason)
            elif source or target:
                sides.setdefault(_key(source or target), reason)
    return pairs, sides


def one_line(text: str) -> str:
    return _BREAKS.sub(" ", text).strip()


def _key(source: str, target: str = "") -> int:
    """A hash that, unlike `hash`, is the same in every process.

    One is kept for each pair. It has 60 bits, because a longer integer takes Python more than 32 bytes.
    """
    digest = blake2b(f"{source}\n{target}".encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 4
