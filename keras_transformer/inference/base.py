"""`translate`, `search`, `sample` and `score` on top of the serving signatures, wherever those run."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.checks import as_texts, check_choice
from keras_transformer.documents.translating import translate_markup
from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference.long_texts import in_parts, join_parts
from keras_transformer.inference.options import (
    INPUT_TYPES,
    MAX_BEAM_SIZE,
    PROTECT_LINES,
    SIGNATURES,
    UNSET,
    SamplingOptions,
    SearchOptions,
)
from keras_transformer.inference.results import WARNINGS, Hypothesis, PairScore, Translation, Word
from keras_transformer.inference.rows import Language, Row, directed, wishes_of
from keras_transformer.inference.served import ExpectedDirection
from keras_transformer.inference.warnings import review
from keras_transformer.languages.directions import Direction, Directions
from keras_transformer.text.protection import Rules

_NAMED_ROWS = 5  # in a warning
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What a caller needs of one run. A runner may use these to stop early, and may ignore them."""

    n_best: int = MAX_BEAM_SIZE  # how many of the `beam_search` signature's alternatives will be read
    align: bool = True  # whether its alignments and confidences will be read
    timeout: float | None = None  # seconds, after which the caller no longer wants the result
    cancellation: Future[None] | None = None  # cancelled, from any thread, once it is no longer wanted
    background: bool = False  # whether it is long, so that other runs must not queue behind it
    promises: frozenset[ExpectedDirection] = (
        frozenset()
    )  # for a runner whose model may be replaced at any time


class Runner(Protocol):
    """Whatever runs signatures: an engine in this process, a loaded export, or a connection to a server."""

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        """`inputs` holds all of the signature's inputs. Strings are object arrays of bytes, both ways."""


class BaseTranslator:
    """The methods that `Translator`, `Client` and a loaded export share."""

    _rows_per_call = 1024  # the more rows an engine can sort by length, the less it pads
    _known_directions = Directions()

    def __init__(self, runner: Runner, directions: Directions | None = None) -> None:
        self.runner, self._known_directions = runner, directions or Directions()

    def translate(self, texts: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each text, with the options of `search`. It warns of what is lost."""
        found = self.search(texts, **options)
        for code, count in Counter(code for one in found for code in one.warnings).items():
            rows = [f"texts[{row}]" for row, one in enumerate(found) if code in one.warnings][:_NAMED_ROWS]
            more = f" and {count - len(rows):,} more" if count > len(rows) else ""
            warnings.warn(f"In {', '.join(rows)}{more}, {WARNINGS[code]} ({code}).", Adapted, stacklevel=2)
        return [translation.text for translation in found]

    def search(
        self,
        texts: Iterable[str],
        *,
        n_best: int = 1,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        max_length: int | None = None,
        no_repeat_ngram: int | None = None,
        split: bool = True,
        target_prefix: str | Sequence[str] | None = None,
        glossary: Mapping[str, str] | None = None,
        align: bool = False,
        protect: bool | None = None,
        format: str = "text",
        target_language: Language = None,
        source_language: Language = None,
    ) -> list[Translation]:
        """Translations with scores. An option left out takes the value stored with the model.

        Args:
            n_best: how many alternatives to give. A search finds no more than its beam is wide.
            no_repeat_ngram: forbids any run of so many pieces to occur twice in a sentence.
            split: whether to translate sentence by sentence, if the model's own setting allows it.
            target_prefix: how the translations begin; one for all texts, or one each.
            glossary: source terms, and the translations that must then appear.
            align: whether to fill `words`, with confidences and alignments.
            protect: whether to copy what must not change, such as addresses and unreadable characters.
            format: "text", or "html" or "markdown", of which only the prose is translated.
            target_language: chooses among the `directions`; one for all texts, or one each. A tag at the
                start of a text, such as `>>de<<`, comes first.
            source_language: likewise.
        """
        check_choice("format", format, ("text", "html", "markdown"))
        options = SearchOptions(
            n_best=n_best,
            beam_size=beam_size,
            length_penalty=length_penalty,
            max_length=max_length,
            no_repeat_ngram=no_repeat_ngram,
            split=split,
            target_prefix=target_prefix or None,
            glossary=glossary or None,
            align=align,
            protect=protect,
        )
        texts, languages = as_texts(texts), (source_language, target_language)
        if format == "text":
            return self._directing(lambda: self._search(self._directed(texts, *languages), options))
        if n_best > 1 or target_prefix or align:
            raise UserError(f"n_best, target_prefix and align need plain text, but format is {format!r}.")
        options = replace(options, protect=protect is not False)  # code and the like rely on stand-ins
        return self._directing(lambda: self._search_markup(texts, languages, format, options))

    def _search_markup(
        self, texts: list[str], languages: tuple[Language, Language], format: str, options: SearchOptions
    ) -> list[Translation]:
        directions = self._directions

        def search(segments: list[str], direction: Direction, align: bool) -> list[Translation]:
            rows = [Row(segment, directions.tag(direction), direction.languages) for segment in segments]
            return self._search(rows, replace(options, align=align))

        return translate_markup(wishes_of(texts, *languages, lambda: directions), format, search, directions)

    def _search(self, given: list[Row], options: SearchOptions) -> list[Translation]:
        def run(own: list[Row]) -> list[Translation]:
            parts, rows = [row.text for row in own], _tagged(own)
            values, glossaries = {**vars(options), "text": rows}, _glossaries(parts, options.glossary)
            if options == SearchOptions():
                return self._reviewed(parts, self._best_only("serving_default", own, values), glossaries)
            if prefix := options.target_prefix:
                one_each = [prefix] * len(rows) if isinstance(prefix, str) else prefix
                values["target_prefix"] = _one_per_row(rows, one_each, "target prefixes")
            first = "" if options.protect is None else PROTECT_LINES[options.protect] + "\n"
            values["glossary"] = _encode(first + lines for lines in glossaries)
            wanted = RunOptions(n_best=options.n_best, align=bool(options.align))
            found = [_translation(row, wanted) for row in self._rows("beam_search", own, values, wanted)]
            found = [_shifted(one, -len(row.tag)) for row, one in zip(own, found, strict=True)]
            return self._reviewed(parts, found, glossaries)

        whole = not options.split or options.target_prefix
        found = run(given) if whole else _in_parts(given, run, bool(options.align))
        return [_shifted(one, row.start) for row, one in zip(given, found, strict=True)]

    def sample(
        self,
        texts: Iterable[str],
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        target_language: Language = None,
        source_language: Language = None,
    ) -> list[Translation]:
        """A random translation of each text, which depends only on that text and these options."""
        options = SamplingOptions(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)

        def run(rows: list[Row]) -> list[Translation]:
            found = self._best_only("sample", rows, {**vars(options), "text": _tagged(rows)})
            return self._reviewed([row.text for row in rows], found, [""] * len(rows))

        texts, languages = as_texts(texts), (source_language, target_language)
        return self._directing(lambda: _in_parts(self._directed(texts, *languages), run, align=False))

    def score(
        self,
        texts: Iterable[str],
        targets: Iterable[str],
        *,
        target_language: Language = None,
        source_language: Language = None,
    ) -> list[PairScore]:
        """How likely the model finds each target as the translation of its text."""
        texts, targets = as_texts(texts), as_texts(targets, "targets")

        def run() -> list[PairScore]:
            rows = self._directed(texts, source_language, target_language)
            tagged = _tagged(rows)
            values = {"text": tagged, "target": _one_per_row(tagged, targets, "targets")}
            return [
                PairScore(float(row["log_probability"]), int(row["length"]), bool(row["truncated"]))
                for row in self._rows("score", rows, values, RunOptions())
            ]

        return self._directing(run)

    @property
    def directions(self) -> list[tuple[str, str]]:
        """Each source and target language that it translates between, the default first."""
        return self._latest_directions().pairs()

    def _latest_directions(self) -> Directions:
        return self._directions

    @property
    def _directions(self) -> Directions:
        """This may take a request to a server."""
        return self._known_directions

    @property
    def _languages(self) -> tuple[str, str] | None:
        """The default direction's, if they are at hand."""
        return self._known_directions.languages

    @property
    def _rules(self) -> Rules | None:
        """The model's, where its vocabulary is at hand."""
        return None

    def _directing(self, work: Callable[[], _Result]) -> _Result:
        """Do `work`, which may look `_directions` up. Where those can change, it may be done again."""
        return work()

    def _directed(self, texts: Iterable[str], source: Language, target: Language) -> list[Row]:
        directions = cache(lambda: self._directions)
        return directed(wishes_of(texts, source, target, directions), directions, self._languages)

    def _reviewed(
        self, texts: list[str], found: list[Translation], glossaries: list[str]
    ) -> list[Translation]:
        rules = self._rules
        return [review(*row, rules) for row in zip(texts, found, glossaries, strict=True)]

    def _best_only(self, signature: str, rows: list[Row], values: dict[str, Any]) -> list[Translation]:
        found = []
        for row in self._rows(signature, rows, values, RunOptions()):
            best = Hypothesis(row["translation"].decode(), float(row["score"]))
            found.append(Translation(best.text, best.score, bool(row["truncated"]), (best,)))
        return found

    def _rows(
        self, signature: str, rows: list[Row], values: dict[str, Any], options: RunOptions
    ) -> Iterator[dict[str, Any]]:
        """Each row's outputs. An input's value is one for all rows, one a row, or None for the default."""
        promises = frozenset((row.tag, row.languages) for row in rows if row.tag or row.languages)
        options = replace(options, promises=promises)
        count, columns = len(rows), {}
        for name in SIGNATURES[signature]:
            kind = INPUT_TYPES[name]
            dtype = object if kind == "string" else kind
            value = UNSET[kind] if values[name] is None else values[name]
            columns[name] = np.full(count, np.array(value, dtype), dtype)
        for start in range(0, count, self._rows_per_call):
            inputs = {name: column[start : start + self._rows_per_call] for name, column in columns.items()}
            outputs = self.runner.run(signature, inputs, options)
            for row in zip(*outputs.values(), strict=True):
                yield dict(zip(outputs, row, strict=True))


def directions_of(translator: BaseTranslator) -> Directions:
    """The whole record, of which `translator.directions` shows the pairs."""
    return translator._directions  # noqa: SLF001


def _in_parts(
    rows: list[Row], run: Callable[[list[Row]], list[Translation]], align: bool
) -> list[Translation]:
    """A text that is too long for a signature is sent in parts."""
    by_row = [in_parts(row.text, align, row.languages and row.languages[0], len(row.tag)) for row in rows]
    found = iter(
        run([row._replace(text=one) for row, parts in zip(rows, by_row, strict=True) for one in parts])
    )
    return [join_parts(parts, [next(found) for _ in parts]) for parts in by_row]


def _shifted(found: Translation, by: int) -> Translation:
    """With its words' places in the source moved by so many characters."""
    if not (by and found.words):
        return found
    words = (replace(w, source_start=w.source_start + by, source_end=w.source_end + by) for w in found.words)
    return replace(found, words=tuple(words))


def _tagged(rows: list[Row]) -> np.ndarray:
    return _encode(row.tag + row.text for row in rows)


def _encode(texts: Iterable[str], what: str = "texts") -> np.ndarray:
    return np.array([text.encode(errors="replace") for text in as_texts(texts, what)], dtype=object)


def _one_per_row(rows: np.ndarray, texts: Iterable[str], what: str) -> np.ndarray:
    others = _encode(texts, what)
    if len(others) != len(rows):
        raise UserError(f"There are {len(rows)} texts and {len(others)} {what}; give one of each.")
    return others


def _glossaries(texts: list[str], glossary: Mapping[str, str] | None) -> list[str]:
    """For each row, only the entries that could match, so that a large glossary makes small requests."""
    if glossary is None:
        return [""] * len(texts)
    if not isinstance(glossary, Mapping):
        raise UserError("glossary takes a dict from source terms to their translations: {'dog': 'Hund'}.")
    entries = []
    for pair in glossary.items():
        if not all(isinstance(term, str) and term.strip() for term in pair):
            raise UserError(f"The glossary entry {pair!r} needs text on both sides.")
        source, target = (" ".join(term.split()) for term in pair)
        entries.append((_folded(source), f"{source}\t{target}\n"))
    return ["".join(line for term, line in entries if term in text) for text in map(_folded, texts)]


def _folded(text: str) -> str:
    """Only its letters and digits, since an engine may change the rest before it looks for terms."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def _translation(row: dict[str, Any], wanted: RunOptions) -> Translation:
    """One row of the `beam_search` signature's outputs."""
    texts, scores = row["translations"], row["scores"].tolist()
    ranked = tuple(Hypothesis(texts[k].decode(), scores[k]) for k in range(min(row["count"], wanted.n_best)))
    found = Translation(ranked[0].text, ranked[0].score, bool(row["truncated"]), ranked)
    if not wanted.align:
        return found
    padded = zip(row["alignments"].tolist(), row["confidences"].tolist(), strict=True)
    words = tuple(Word(*[*spans, confidence]) for spans, confidence in padded if confidence >= 0)
    return replace(found, words=words)
