"""TMX, and XLIFF 1.2 and 2: units that hold one text in several languages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from xml.etree.ElementTree import Element

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Languages, Options, Row
from keras_transformer.formats.choices import listing, matching, missing_languages, only_languages
from keras_transformer.formats.files import InputFile
from keras_transformer.formats.languages import normal_tag
from keras_transformer.formats.report import Report, excerpt
from keras_transformer.formats.xml_units import Unit, read_units, text_of

_SAMPLE_UNITS = 2000
_MAX_TAGS = 100


class _Segment(NamedTuple):
    tags: tuple[str, ...]  # "" where the file does not say
    texts: tuple[str, ...]
    line: int
    source: str | None  # the declared source language
    unfit: str | None = None  # why it is no translation


class _Memory(ABC):
    kind: str

    def __init__(self, file: InputFile, options: Options) -> None:
        self._file, self._encoding = file, options.encoding
        self.languages = options.languages or self._own_languages()

    @abstractmethod
    def _segments(self) -> Iterator[_Segment]: ...

    def rows(self, report: Report) -> Iterator[Row]:
        seen: set[str] = set()
        paired = False
        for tags, texts, line, _, unfit in self._segments():
            sources, targets = self._places(tags)
            if len({normal_tag(tags[index]) for index in sources}) > 1:
                raise self._ambiguous(line, [tags[index] for index in sources])
            if len({normal_tag(tags[index]) for index in targets}) > 1:
                raise self._ambiguous(line, [tags[index] for index in targets])
            if sources and targets and sources != targets:
                paired = True
                source, target = texts[sources[0]], texts[targets[0]]
                if not unfit and source.strip() and target.strip():
                    yield source, target, line
                    continue
                reason = unfit or "untranslated, or nothing but formatting"
            else:
                if len(seen) < _MAX_TAGS:
                    seen.update(filter(None, tags))
                reason = "a unit lacking one of the languages"
            report.skip(reason, f"line {line}: {excerpt(next(filter(None, texts), ''))} ({listing(tags)})")
        if seen and not paired and self.languages:
            raise missing_languages(self._file, self.languages, sorted(seen))

    def _places(self, tags: tuple[str, ...]) -> tuple[list[int], list[int]]:
        return _places(tags, self.languages) if self.languages else ([0], [1])

    def _own_languages(self) -> Languages | None:
        """Those of the first units, reading on while these have no translation."""
        combinations: dict[tuple[str, ...], None] = {}
        source = None
        translated = False
        for count, segment in enumerate(self._segments(), 1):
            combinations[tuple(filter(None, segment.tags))] = None
            source = source or segment.source
            translated = translated or len(segment.tags) > 1
            if count >= _SAMPLE_UNITS and translated:
                break
        if not combinations:
            raise UserError(f"{self._file} has no translation units. Check that the export included some.")
        if self.kind == "XLIFF" and all(len(set(tags)) < 2 for tags in combinations):
            return None  # it marks source and target, even without naming their languages
        return only_languages(self._file, list(combinations), source)

    def _ambiguous(self, line: int, tags: list[str]) -> UserError:
        return UserError(
            f"{self._file}, line {line}: this unit has {listing(tags)}. Choose with --languages SRC TGT."
        )


class Tmx(_Memory):
    kind = "TMX"

    def _segments(self) -> Iterator[_Segment]:
        for unit, line, context in read_units(self._file, self._encoding, ("tu",)):
            variants = unit.findall("tuv")
            yield _Segment(
                tuple([variant.get("xml:lang") or variant.get("lang", "") for variant in variants]),
                tuple([text_of(variant.find("seg")) for variant in variants]),
                line,
                unit.get("srclang") or context.get("srclang"),
            )


class Xliff(_Memory):
    kind = "XLIFF"

    def _places(self, tags: tuple[str, ...]) -> tuple[list[int], list[int]]:
        if self.languages and (not all(tags) or tags[0] == tags[1]):
            backwards = matching(tags[:1], self.languages[1]) and not matching(tags[:1], self.languages[0])
            return ([1], [0]) if backwards else ([0], [1])
        return super()._places(tags)

    def _segments(self) -> Iterator[_Segment]:
        for unit in read_units(self._file, self._encoding, ("trans-unit", "unit")):
            for part in unit.element.findall("segment") or [unit.element]:
                yield from self._aligned(unit, part)

    def _aligned(self, unit: Unit, part: Element) -> Iterator[_Segment]:
        source, target, context = part.find("source"), part.find("target"), unit.context
        marks = {} if target is None else target.attrib
        tags = (
            context.get("source-language") or context.get("srcLang", ""),
            context.get("target-language") or context.get("trgLang") or marks.get("xml:lang", ""),
        )
        unfit = None
        if unit.element.get("translate", context.get("translate")) == "no":
            unfit = "marked as not to be translated"
        elif marks.get("state") in ("new", "needs-translation"):
            unfit = "marked as not yet translated"
        # XLIFF 1.2 tools align sentences inside a paragraph with numbered marks.
        sources, targets = _sentences(part.find("seg-source")), _sentences(target)
        sides = [(sources[key], targets.get(key)) for key in sources] if targets else []
        for first, second in sides or [(source, target)]:
            yield _Segment(tags, (text_of(first), text_of(second)), unit.line, tags[0], unfit)


def _sentences(element: Element | None) -> dict[str | None, Element | None]:
    marks = () if element is None else element.iter("mrk")
    return {mark.get("mid"): mark for mark in marks if mark.get("mtype") == "seg"}


@lru_cache(maxsize=256)
def _places(tags: tuple[str, ...], languages: Languages) -> tuple[list[int], list[int]]:
    return matching(tags, *languages), matching(tags, *reversed(languages))
