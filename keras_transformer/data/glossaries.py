"""A glossary file: a JSON object, TBX or any corpus format, with terms for one direction or for several."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.corpus_files import CorpusFile, is_blank, serves, survey
from keras_transformer.data.readers.report import Pair, ReadOptions, Report
from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError, excerpt
from keras_transformer.files.reading import InputFile, preview, read_lines
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest
from keras_transformer.languages.tags import Languages, describe_direction, named_direction
from keras_transformer.progress import logger
from keras_transformer.text.glossary import Glossary


@dataclass
class GlossaryFile:
    """A glossary file, with the flags that say how to read it. Each direction reads it once."""

    path: Path
    encoding: str | None = None
    languages: Languages | None = None
    columns: tuple[str, str] | None = None
    _read: dict[Direction, Glossary] = field(default_factory=dict)

    def terms(self, direction: Direction, directions: Directions) -> Glossary:
        """For a user who named the file for this text, so it is an error if it has no terms for it."""
        if direction in self._read:
            return self._read[direction]
        own, languages = direction.languages, self.languages
        if directions.has_choice and own:
            if languages and directions.choose(LanguageRequest(*languages)) != direction:
                raise UserError(
                    f"--languages gives the glossary as {' to '.join(languages)}, "
                    f"so it has no terms for {' to '.join(own)}."
                )
            languages = languages or own  # A glossary in other languages is then refused.
        glossary = read_glossary(self.path, self.encoding, own, languages, self.columns)
        if own and any(set(glossary.terms) == set(other.terms) for other in self._read.values()):
            logger.warning(f"{self.path} gives {' to '.join(own)} the same terms as another direction")
        self._read[direction] = glossary
        return glossary


def read_glossary(
    path: Path,
    encoding: str | None,
    stored: Languages | None,
    languages: Languages | None = None,
    columns: tuple[str, str] | None = None,
) -> Glossary:
    """The terms in the model's `stored` direction."""
    if path.suffix.lower() == ".json":
        corpus = ParallelCorpus.from_pairs(_json_object(path, encoding).items())
    else:
        selection = CorpusSelection(files=[path], languages=languages, encoding=encoding, columns=columns)
        [corpus] = selection.open_for(stored)
        if corpus.row_languages and stored and not languages:
            corpus = ParallelCorpus.from_file(path, languages=stored, encoding=encoding, columns=columns)
    report = Report()
    terms = _terms(path, corpus.read(report), report, has_homonyms=_is_tbx(path))
    if not terms:
        raise UserError(f"{path} has no terms. Give two columns: a source term, and its translation.")
    return _announced(terms, corpus.languages, report)


class TermList:
    """A glossary file for a server, which has texts in many directions: it may have no terms for some.

    If it states no languages, it is for the direction `assumed`.
    """

    def __init__(self, path: Path, assumed: Languages | None) -> None:
        self._path, self._assumed = path, assumed
        self._is_blank, self._is_json = is_blank(path), path.suffix.lower() == ".json"
        if self._is_blank or self._is_json:
            named = named_direction(path.name)
            self._file = CorpusFile((path,), [named] if named else [])
        else:
            self._file = survey((path,), ReadOptions())
        self.directions = self._file.directions
        self._read: dict[Languages | None, Glossary] = {}

    def terms(self, languages: Languages | None) -> Glossary:
        if languages not in self._read:
            report = Report()
            pairs = (
                Pair(source.strip(), target.strip(), 0) for source, target in self._pairs(languages, report)
            )
            # Read the other way, synonyms give one term several translations.
            is_turned = not any(all(map(serves, own, languages or own)) for own in self.directions)
            has_homonyms = _is_tbx(self._path) or (is_turned and bool(self.directions))
            terms = _terms(self._path, pairs, report, has_homonyms)
            self._read[languages] = _announced(terms, languages, report) if terms else Glossary()
        return self._read[languages]

    def _pairs(self, languages: Languages | None, report: Report) -> Iterable[tuple[str, str]]:
        if self.directions and not self._is_json:
            languages = languages or self.directions[0]
            fits = self._file.reaches(languages)
        else:
            own = self.directions[0] if self.directions else self._assumed
            fits = not languages or (own is not None and all(map(serves, own, languages)))
        if self._is_blank or not fits:
            return ()
        if self._is_json:
            return _json_object(self._path, None).items()
        return (pair[:2] for pair in self._file.approved(languages, ReadOptions(), report))


def _is_tbx(path: Path) -> bool:
    return bool(re.search(r"<(?:martif|tbx)[\s>]", preview(InputFile.at(path).head())))


def _terms(path: Path, pairs: Iterable[Pair], report: Report, has_homonyms: bool) -> dict[str, str]:
    """A term base lists each meaning of a word. Only a sentence could choose, so such a word is left out."""
    terms, ambiguous = dict[str, str](), dict[str, str]()
    for pair in pairs:
        if not (pair.source and pair.target):
            report.skip("blank on one or both sides", pair if pair.line else pair[:2])
        elif terms.setdefault(pair.source, pair.target) != pair.target:
            both = f"{terms[pair.source]!r} and as {pair.target!r}"
            if not has_homonyms:
                raise UserError(f"{path} translates {pair.source!r} as {both}. Keep one.")
            ambiguous[pair.source] = f"{pair.source!r} as {both}"
    for source, example in ambiguous.items():
        report.skip("a term with several translations", example)
        del terms[source]
    return terms


def _announced(terms: dict[str, str], languages: Languages | None, report: Report) -> Glossary:
    # Nothing warns of a term that never matches, so show how the file was read.
    first = " -> ".join(map(excerpt, next(iter(terms.items()))))
    summary = f"Glossary entries: {len(terms):,}{describe_direction(languages)}. The first is {first}."
    logger.info("\n  ".join([summary, *report.lines()]))
    return Glossary.from_mapping(terms)


def _json_object(path: Path, encoding: str | None) -> dict[str, str]:
    try:
        terms = json.loads("\n".join(read_lines(InputFile.at(path), encoding)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(terms, dict) or not all(isinstance(term, str) for term in terms.values()):
        raise UserError(f'{path} must hold one object of terms, as in {{"dog": "Hund"}}.')
    return terms
