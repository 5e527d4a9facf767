"""`TranslationMemory`: which entries there are for a direction, and which of them suit a text best."""

import copy
import os
import threading
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rapidfuzz.distance import Levenshtein

from keras_transformer.checks import check_size, well_formed
from keras_transformer.data.corpus import ParallelCorpus, check_corpus, likely_languages
from keras_transformer.data.corpus_files import serves
from keras_transformer.data.readers.report import Approved, Report
from keras_transformer.errors import Adapted, UserError, listing
from keras_transformer.languages.detection import foreign_language
from keras_transformer.languages.tags import Languages, whole_tags
from keras_transformer.memory import cache
from keras_transformer.memory.examples import choose_examples
from keras_transformer.memory.fitting import fitted
from keras_transformer.memory.forms import Form
from keras_transformer.memory.index import Entry, Index, pair_digest
from keras_transformer.progress import tracked
from keras_transformer.text.sentences import whole_sentences

NEARLY = 0.99  # The highest similarity of a match that is not exact, as when only a capital differs.
_JUST_NOW = 2**62  # The date of an added entry, which is newer than any file's.


@dataclass(frozen=True)
class Match:
    """An entry, and how like a text its source is: the share of their words that need no edit.

    At 1.0, `target` translates that text itself, with its tags, numbers, placeholders and access key.
    """

    source: str
    target: str
    similarity: float


class _Ranked(NamedTuple):
    """Of two entries that suit a text equally, the one with the higher `rank` counts."""

    similarity: float
    rank: tuple[int, ...]
    entry: Entry


class TranslationMemory:
    """Approved translations, for the `memory` of `Translator.translate`. Threads may share one.

    Args:
        corpus: a `ParallelCorpus`, or a list of them in any directions, the oldest first. One that states no
            languages is for the direction in which it is first used.
    """

    def __init__(self, corpus: ParallelCorpus | Sequence[ParallelCorpus] = ()) -> None:
        by_direction: dict[Languages | None, list[ParallelCorpus]] = {}
        corpora: Any = corpus if isinstance(corpus, list | tuple) else [corpus]
        for one in corpora:
            check_corpus(one)
            languages = one.row_languages or likely_languages(one)
            by_direction.setdefault(languages and whole_tags(languages), []).append(one)
        self._held = list(by_direction)  # The directions, the default first.
        self._own = {languages: _index_of(corpora) for languages, corpora in by_direction.items()}
        self._added: dict[Languages | None, tuple[Index, list[Approved]]] = {}  # The list is not yet indexed.
        self._chosen: dict[Languages | None, list[Index]] = {}
        self._assumed: list[Languages] = []  # The direction of entries that state none, once it is known.
        self._lacking: set[Languages] = set()
        self._left_out: dict[str, set[int]] = {}
        self._check: Callable[[], None] | None = None
        self._locks: dict[int, threading.Lock] = {}

    def lookup(
        self,
        text: str,
        count: int = 1,
        *,
        target_language: str | None = None,
        source_language: str | None = None,
    ) -> list[Match]:
        """The `count` best matches, best first. Without languages, in the first corpus's direction."""
        check_size("count", count)
        text, languages = _checked("text", text), self._direction(source_language, target_language)
        exact = self._exact(text, languages, "")
        found = [Match(exact[0].source, exact[1], 1.0)] if exact else []
        if len(found) < count:
            near = self._near(Form.readings(text)[0], languages, count, only_whole=True)
            others = (one for one in near if not (exact and one.entry.source == exact[0].source))
            found += (Match(entry.source, entry.target, similarity) for similarity, _, entry in others)
        return found[:count]

    def add(
        self,
        source: str,
        target: str,
        *,
        target_language: str | None = None,
        source_language: str | None = None,
    ) -> None:
        """Approve a translation, from the next call on. No file changes. Languages are as for `lookup`."""
        entry = Approved(_checked("source", source), _checked("target", target), date=_JUST_NOW)
        if not (entry.source and entry.target):
            raise UserError("An entry needs text on both sides.")
        with self._lock():
            try:
                languages = self._direction(source_language, target_language)
            except UserError:
                if not (source_language and target_language):
                    raise
                languages = whole_tags((source_language, target_language))
            if languages not in self._held:
                self._held.append(languages)
            if languages not in self._added:
                self._added[languages] = Index(), []
            self._added[languages][1].append(entry)

    def exact(self, text: str, languages: Languages | None, context: str | None = None) -> str | None:
        """The approved translation in the form of `text`, with its outer space, or None if there is none."""
        found = self._exact(_normal(text), languages, _normal(context or ""))
        before, _, after = text.partition(text.strip() or " ")
        return found and before + found[1] + after

    def examples(self, text: str, languages: Languages | None) -> list[Match]:
        """The near matches that are good enough to guide a model, best first, in the form of `text`."""
        form = Form.readings(_normal(text))[0]
        near = self._near(form, languages, 0)
        chosen = choose_examples(form.words, [(one.similarity, one.entry.words.split(" ")) for one in near])
        return [
            Match(*fitted(form, entry.source, entry.target, languages)[:2], similarity)
            for similarity, _, entry in (near[index] for index in chosen)
        ]

    def without_own(self, pairs: Sequence[tuple[str, str]], texts: Sequence[str] = ()) -> Self:
        """A view for a test: the source of each pair does not find that pair, though other texts do.

        `texts` are what is translated in place of each source. Neither they nor their sentences find it.
        """
        view = copy.copy(self)
        view._left_out = {}  # noqa: SLF001
        left_out = view._left_out  # noqa: SLF001
        for (source, target), text in zip(pairs, texts or [source for source, _ in pairs], strict=True):
            digest = pair_digest(_normal(source), _normal(target))
            for asked in {source, text, *whole_sentences(text)}:
                left_out.setdefault(_normal(asked), set()).add(digest)
        return view

    def interruptible(self, check: Callable[[], None]) -> Self:
        """A view that calls `check` before each lookup, which raises if the result is no longer wanted."""
        view = copy.copy(self)
        view._check = check  # noqa: SLF001
        return view

    def indexes(self, languages: Languages | None) -> list[Index]:
        """Those for a direction, the oldest first. None stands for a model whose languages are not known."""
        languages = languages or next(filter(None, [*self._assumed, *self._held]), None)
        if languages not in self._chosen:
            with self._lock():
                if languages not in self._chosen:
                    self._chosen[languages] = self._choose(languages)
        if not self._added:
            return self._chosen[languages]
        with self._lock():
            for index, waiting in self._added.values():
                if waiting:
                    index.read(waiting, keep=True)
                    waiting.clear()
            return self._chosen[languages] + [
                index
                for held, (index, _) in self._added.items()
                if (_fits(held, languages) if held else self._assume(languages))
            ]

    def warn_if_lacking(self, languages: Languages | None) -> None:
        """A memory that is given for a text, and has nothing in its direction, was probably a mistake."""
        if languages and self._held and languages not in self._lacking and not self.indexes(languages):
            self._lacking.add(languages)
            message = f"The memory has no entries from {' to '.join(languages)}. It has: {self._listing()}."
            warnings.warn(message, Adapted, stacklevel=2)

    def __copy__(self) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_locks": {}, "_chosen": {}}

    def _choose(self, languages: Languages | None) -> list[Index]:
        return [
            index
            for held, index in self._own.items()
            if (_fits(held, languages) if held else self._suits(index, languages))
        ]

    def _suits(self, index: Index, languages: Languages | None) -> bool:
        """Whether entries that state no languages may be in these. They are not if they are clearly not."""
        is_foreign = languages and foreign_language(index.sample, [languages[1]])
        return not is_foreign and self._assume(languages)

    def _assume(self, languages: Languages | None) -> bool:
        """Entries that state no languages are for the first direction that they are used in."""
        if languages and not self._assumed:
            self._assumed.append(languages)
        return self._may_assume(languages)

    def _may_assume(self, languages: Languages | None) -> bool:
        return all(_fits(assumed, languages) for assumed in self._assumed)

    def _listing(self) -> str:
        return listing(
            " to ".join(held) if held else "entries that state no languages, and are taken for others"
            for held in self._held
        )

    def _lock(self) -> threading.Lock:
        """A forked child needs its own, since a thread that it lacks may have held the parent's."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _direction(self, source: str | None, target: str | None) -> Languages | None:
        for side, name in ("source", source), ("target", target):
            if not (name is None or (isinstance(name, str) and name.strip())):
                raise UserError(f"{side}_language is {name!r}. Give a code, such as 'de'.")
        for held in self._held:
            if not (source or target) or (held and _fits(held, (source or held[0], target or held[1]))):
                return held
        if None in self._held or not self._held:
            return whole_tags((source, target)) if source and target else None
        raise UserError(f"The memory has no such direction. It has: {self._listing()}.")

    def _exact(self, text: str, languages: Languages | None, context: str) -> tuple[Entry, str] | None:
        for form in Form.readings(text) if text else ():
            found = [(place, entry) for place in self._places(languages) for entry in place[1].alike(form)]
            ranked = [
                (self._rank(entry, place, text, context), entry)
                for place, entry in found
                if entry.pair not in self._left_out.get(form.whole, ())
            ]
            seen = set()
            for _, entry in sorted(ranked, reverse=True):
                if entry.source not in seen:  # An entry that was corrected must not come back.
                    seen.add(entry.source)
                    result = fitted(form, entry.source, entry.target, languages)
                    if result.is_exact:
                        return entry, result.target
        return None

    def _near(
        self, form: Form, languages: Languages | None, count: int, only_whole: bool = False
    ) -> list[_Ranked]:
        """At least `count` candidates, best first. Of several with one source, only the one that counts."""
        scored = []
        for place in self._places(languages) if form.has_prose else ():
            for entry in place[1].near(form, count):
                if entry.pair not in self._left_out.get(form.whole, ()) and (
                    entry.is_whole or not only_whole
                ):
                    similarity = Levenshtein.normalized_similarity(form.words, entry.words.split(" "))
                    if similarity > 0:
                        scored.append((min(similarity, NEARLY), place, entry))
        ranked = (
            _Ranked(share, self._rank(entry, place, form.whole, ""), entry) for share, place, entry in scored
        )
        best: dict[str, _Ranked] = {}
        for one in sorted(ranked, reverse=True):
            best.setdefault(one.entry.source, one)
        return list(best.values())

    def _places(self, languages: Languages | None) -> Iterator[tuple[int, Index, int]]:
        """Each index, with its number and the newest date in those before it."""
        if self._check:
            self._check()
        newest = 0
        for number, index in enumerate(self.indexes(languages)):
            yield number, index, newest
            newest = max(newest, index.newest)

    @staticmethod
    def _rank(entry: Entry, place: tuple[int, Index, int], text: str, context: str) -> tuple[int, ...]:
        """Context decides first, then having the very same source, and then recency."""
        number, index, newest_before = place
        age = index.age(entry)
        date = age.date if age.is_dated else max(age.date, newest_before)
        suits = 2 if entry.context == context else not entry.context
        return entry.is_whole, suits, entry.source == text, date, number, age.place


def read_into(index: Index, entries: Iterable[Approved]) -> None:
    """Have the index hold these entries, in the form in which texts are looked up."""
    normal = (
        Approved(_normal(one.source), _normal(one.target), _normal(one.context), one.date) for one in entries
    )
    index.read(tracked((one for one in normal if one.source and one.target), "Indexing the memory"))


def _index_of(corpora: list[ParallelCorpus]) -> Index:
    def fill(index: Index) -> None:
        read_into(index, (one for corpus in corpora for one in corpus.approved(Report())))

    if not all(corpus.files for corpus in corpora):
        fill(index := Index())
        return index
    files = [path.absolute() for corpus in corpora for path in corpus.files]
    content = cache.Content(files, [corpus.identity for corpus in corpora])
    return cache.index_of(files, content, corpora[0].identity, fill)


def _fits(held: Languages | None, wanted: Languages | None) -> bool:
    return not (held and wanted) or all(map(serves, held, wanted))


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", well_formed(text)).strip()


def _checked(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise UserError(f"The {name} is {type(text).__name__}. Pass one string: 'A dog runs.'.")
    return _normal(text)
