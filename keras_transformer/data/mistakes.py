"""Plain mistakes in training data, caught before the first step: swapped, copied or shifted sides."""

import filecmp
import statistics
from collections.abc import Sequence

import numpy as np
import regex

from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.errors import UserError, argument
from keras_transformer.languages.detection import foreign_language
from keras_transformer.languages.tags import Languages, primary
from keras_transformer.progress import counted

_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|\p{L}+")
_PHRASE = regex.compile(r"\p{L}\W* \W*\p{Ll}|^\p{Ll}+ \p{L}|\p{Lo}{4}")  # not a name, such as North Dakota
_SAMPLE = 300  # pairs
_MANY_COPIES = 0.2  # Above this share, even a name is more likely untranslated than the same in both.
_MOST_SHARED_WORDS = 0.5  # of a text and its translation into another language

# The lengths of a text and of its translation correlate at about 0.9, and those of unrelated lines at 0.
_WINDOW, _LEAST_WINDOW, _FURTHEST_SHIFT = 100, 30, 10  # lines
_UNRELATED, _RELATED = 0.3, 0.7
_LEAST_SPREAD, _LEAST_LENGTH = 0.25, 30  # Only sentences whose logarithmic lengths vary this much can tell.
_MOST_MISALIGNED = 0.25

_COPY = "the target is a copy of the source"
_MISALIGNED = "among lines that do not translate each other"


def check_two_sides(corpus: ParallelCorpus) -> None:
    are_sides = len(corpus.files) == 2 and len(corpus.file_names) < 2
    if are_sides and filecmp.cmp(corpus.files[0], corpus.files[1], shallow=False):
        raise UserError(f"{corpus.name} has the same text on both sides. Name its translation as the target.")


def reads_reversed(pairs: Sequence[Sequence], known: Sequence[Sequence]) -> bool:
    """Whether the sources of `pairs` have the words of the `known` targets, and the other way round."""
    ours, theirs = (_words(known[:: len(known) // 2000 + 1], side) for side in (0, 1))
    only = set(ours) - set(theirs), set(theirs) - set(ours)
    words = _words(pairs[:_SAMPLE], 0), _words(pairs[:_SAMPLE], 1)
    right, wrong = (
        sum(word in only[side ^ turn] for side in (0, 1) for word in words[side]) for turn in (0, 1)
    )
    return wrong > 3 * right + 5


def _words(pairs: Sequence[Sequence], side: int) -> list[str]:
    return [word for pair in pairs for word in _WORD.findall(pair[side].lower())]


class Screen:
    """Looks at a corpus's pairs as they are read, a stretch at a time, and passes on those that are sound.

    `languages` are the corpus's or else the run's. `earlier` are pairs that the run has for this direction.
    """

    def __init__(
        self, corpus: ParallelCorpus, languages: Languages | None, earlier: Sequence[Sequence], report: Report
    ) -> None:
        check_two_sides(corpus)
        self._corpus, self._languages, self._earlier, self._report = corpus, languages, earlier, report
        self._is_translation = bool(languages and primary(languages[0]) != primary(languages[1]))
        self._is_reversed = False
        self._count = self._misaligned = 0
        self._first_misaligned = ""

    def __call__(self, pairs: list[Pair]) -> list[Pair]:
        if not self._count:
            self._check_direction(pairs)
        self._count += len(pairs)
        if self._is_reversed:
            pairs = [Pair(target, source, line) for source, target, line in pairs]
        return self._without_copies(self._aligned(pairs))

    def finish(self) -> None:
        """Where much of a corpus is misaligned, the user can mend it, and would not want to lose it."""
        if self._misaligned > _MOST_MISALIGNED * self._count:
            raise UserError(
                f"In {self._corpus.name}, about {self._misaligned:,} of {counted(self._count, 'line')} do "
                f"not translate each other, going by their lengths. {self._first_misaligned}"
            )

    def _check_direction(self, pairs: list[Pair]) -> None:
        if self._earlier and not self._corpus.languages and reads_reversed(pairs, self._earlier):
            self._is_reversed = True
            self._report.note("Turned round, since its sides are the reverse of the earlier corpora's.")
        elif self._languages and self._is_translation:
            source, target = map(primary, self._languages)
            texts = (" ".join(pair[:2][side] for pair in pairs[:_SAMPLE]) for side in (0, 1))
            if all(map(_is_in, texts, (target, source), (source, target))):
                raise UserError(
                    f"{self._corpus.name} should be {source} to {target}, but reads as {target} to "
                    f"{source}. Swap its sides, or correct its names or {argument('languages')}."
                )

    def _without_copies(self, pairs: list[Pair]) -> list[Pair]:
        """A copy is right where the task is within one language, such as to correct spelling."""
        copies = [pair for pair in pairs if pair.source == pair.target and any(map(str.isalpha, pair.source))]
        others = [pair for pair in pairs if pair.source != pair.target] if copies else []
        if not copies or not (_changes_language(others) if others else self._is_translation):
            return pairs
        are_many = len(copies) > _MANY_COPIES * len(pairs)
        dropped = {pair for pair in copies if are_many or _PHRASE.search(pair.source)}
        for pair in filter(dropped.__contains__, copies):
            self._report.skip(_COPY, pair)
        return [pair for pair in pairs if pair not in dropped]

    def _aligned(self, pairs: list[Pair]) -> list[Pair]:
        if len(pairs) < _LEAST_WINDOW:
            return pairs
        lengths = np.log1p([[len(source), len(target)] for source, target, _ in pairs])
        kept: list[Pair] = []
        for rows in np.array_split(np.arange(len(pairs)), max(len(pairs) // _WINDOW, 1)):
            own = pairs[rows[0] : rows[-1] + 1]
            if not (problem := self._misalignment(lengths, rows)):
                kept += own
                continue
            where = f"{self._report.file}, line" if self._report.file else "line"
            self._first_misaligned = self._first_misaligned or f"Near {where} {own[0].line:,}, {problem}."
            self._report.note(self._first_misaligned)
            self._misaligned += len(own)
            for pair in own:
                self._report.skip(_MISALIGNED, pair)
        return kept

    def _misalignment(self, lengths: np.ndarray, rows: np.ndarray) -> str | None:
        """What is wrong with the lines at `rows`, if anything is."""
        own = lengths[rows]
        if own.std(axis=0).min() < _LEAST_SPREAD or _correlation(lengths, rows, 0) > _UNRELATED:
            return None
        shift = max(
            range(-_FURTHEST_SHIFT, _FURTHEST_SHIFT + 1), key=lambda one: _correlation(lengths, rows, one)
        )
        if _correlation(lengths, rows, shift) > _RELATED:
            return (
                f"each translation stands {counted(abs(shift), 'line')} {'below' if shift > 0 else 'above'} "
                "its source: look for a missing or extra line before there"
            )
        are_sentences = len(rows) >= _WINDOW and np.expm1(np.median(own)) >= _LEAST_LENGTH
        # A blank line says nothing by its length.
        if self._is_translation and are_sentences and own.min() > 0:
            return "the two sides are unrelated: check that they belong together, and have the same order"
        return None


def _correlation(lengths: np.ndarray, rows: np.ndarray, shift: int) -> float:
    """Of the sources' lengths at `rows` with the lengths of the targets `shift` lines below them."""
    rows = rows[(rows + shift >= 0) & (rows + shift < len(lengths))]
    sources, targets = lengths[rows, 0], lengths[rows + shift, 1]
    if (are_there := (sources > 0) & (targets > 0)).sum() < _LEAST_WINDOW // 2:
        return 0.0
    sources, targets = (side[are_there] - side[are_there].mean() for side in (sources, targets))
    return float(sources @ targets / (np.linalg.norm(sources) * np.linalg.norm(targets) + 1e-9))


def _is_in(text: str, language: str, instead_of: str) -> bool:
    return foreign_language(text, [instead_of]) == language


def _changes_language(pairs: list[Pair]) -> bool:
    def shared(pair: Pair) -> float:
        source, target = (set(_WORD.findall(text.lower())) for text in pair[:2])
        return len(source & target) / max(len(source), 1)

    return statistics.fmean(map(shared, pairs[:: len(pairs) // _SAMPLE + 1])) < _MOST_SHARED_WORDS
