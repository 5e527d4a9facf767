"""What became of each text of a run: the warnings on the screen, --report and --strict."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from keras_transformer.errors import excerpt
from keras_transformer.inference.results import WARNINGS
from keras_transformer.progress import logger


class Origin(enum.StrEnum):
    """Where the text in the output comes from."""

    SOURCE = "source"  # It was left untranslated.
    MODEL = "model"
    MEMORY = "memory"
    PERSON = "person"


class Review(enum.StrEnum):
    """Why a second run needs a person to look at a text."""

    CHANGED = "source changed"
    REMOVED = "source removed"
    RESTORED = "restored"
    SET_ASIDE = "set aside"


_REVIEWS = {
    Review.CHANGED: "the source has changed, and a person's translation of the old one is kept",
    Review.REMOVED: "the source is gone, and a person's translation of it is kept",
    Review.RESTORED: "the source of a deleted text has changed, so its translation is back",
    Review.SET_ASIDE: "the source has changed or is gone, so a person's translation is kept as a comment",
}


class Text(NamedTuple):
    """A paragraph, a message or a line, and its translation."""

    line: int  # in the source, or 0 for a whole file
    source: str
    translation: str
    origin: Origin
    match: float | None = None  # the similarity of the memory's nearest entry
    score: float | None = None
    warnings: tuple[str, ...] = ()  # keys of `WARNINGS`
    problem: str = ""  # why it was left untranslated
    review: Review | None = None

    @classmethod
    def from_record(cls, stored: list[Any]) -> "Text":
        text = cls(*stored)
        review = text.review and Review(text.review)
        return text._replace(origin=Origin(text.origin), warnings=tuple(text.warnings), review=review)

    def messages(self) -> Iterator[str]:
        """What a person must be told about it."""
        if self.review:
            yield f"review: {_REVIEWS[self.review]}" + (
                f": {excerpt(self.translation)}" if self.translation else ""
            )
        if self.origin is Origin.SOURCE:
            why = f", as {self.problem}: {excerpt(self.source)}" if self.source else f": {self.problem}"
            yield f"left untranslated{why}"
        yield from (WARNINGS[code] for code in self.warnings)

    @property
    def needs_attention(self) -> bool:
        return bool(self.review or self.warnings or self.origin is Origin.SOURCE)


class Report:
    """The texts of a run. Only one that is `whole` keeps them, since a stream may have no end."""

    def __init__(self, whole: bool = False, strict: bool = False) -> None:
        self.is_whole, self._is_strict = whole, strict
        self.findings = 0  # how many texts need attention
        self._rows: list[tuple[str, Text]] = []

    def add(self, name: object, texts: Iterable[Text], kind: str | None = None, is_old: bool = False) -> None:
        """Count a file's texts, and warn of them. Of an earlier run's, only reviews are said again."""
        unit = "paragraph" if kind == "DOCX" else "line"
        said = set()
        for text in sorted(texts, key=lambda text: text.line):
            self.findings += text.needs_attention
            if self.is_whole:
                self._rows.append((f"{name}:{text.line}" if text.line else str(name), text))
            for message in text.messages() if not is_old or text.review or self._is_strict else ():
                if not text.line or (text.line, message) not in said:
                    said.add((text.line, message))
                    logger.warning(
                        f"{name}, {unit} {text.line}: {message}" if text.line else f"{name}: {message}"
                    )

    def records(self) -> Iterator[dict[str, Any]]:
        """A record for each text, those most in need of review first."""
        for place, text in sorted(self._rows, key=lambda row: _urgency(row[1])):
            left = ["untranslated"] if text.origin is Origin.SOURCE else []
            record = {"place": place, "source": text.source, "translation": text.translation}
            yield record | {
                "origin": text.origin,
                "match": text.match,
                "score": text.score,
                "warnings": [*(["review"] if text.review else []), *left, *text.warnings],
                "messages": list(text.messages()),
            }


def _urgency(text: Text) -> tuple[Any, ...]:
    """A stale translation misleads, so it comes before a missing one. The model's go by their scores."""
    is_left = text.origin is Origin.SOURCE
    return not text.review, not is_left, not text.warnings, [*Origin].index(text.origin), text.score or 0.0
