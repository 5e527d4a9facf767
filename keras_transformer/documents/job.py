"""What the `translate` command does with its input: each line and document goes in its own direction."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from keras_transformer import __version__
from keras_transformer.data.glossaries import GlossaryFile
from keras_transformer.documents.file import KINDS, STATE_NO_LANGUAGE, DocumentFile
from keras_transformer.documents.lines import translate_lines
from keras_transformer.documents.outcomes import Outcome, Translate, fitted, tagged, translate_segments
from keras_transformer.documents.report import Origin, Report, Text
from keras_transformer.documents.segments import Document, Segment
from keras_transformer.documents.targets import for_model
from keras_transformer.documents.translating import open_document
from keras_transformer.documents.updates.record import digest
from keras_transformer.documents.updates.reusing import Asked, Earlier
from keras_transformer.errors import UserError
from keras_transformer.files.reading import Input
from keras_transformer.inference.options import SearchOptions
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Hypothesis, Translation, warning_codes
from keras_transformer.languages.choosing import for_command, for_text
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest
from keras_transformer.languages.tags import Languages, compatible
from keras_transformer.memory.files import MemoryFiles
from keras_transformer.progress import logger
from keras_transformer.text.glossary import Glossary

TEXT = "text"  # the kind of a `DocumentFile` that holds plain text
ShowProgress = Callable[[int, int], None]  # a function of the texts that are done, and of all in the file


class Translated(NamedTuple):
    """A file's translation."""

    data: bytes
    texts: list[tuple[Text, Segment]]  # Prose that was skipped has an empty segment.
    copied: int = 0


class Opened(NamedTuple):
    """A file that has been checked, and needs only the model."""

    languages: Languages | None
    translate: Callable[[ShowProgress], Translated]


@dataclass
class Job:
    """Turns the command's lines and documents into requests, for a model with these `directions`.

    Only `translate` needs the model itself, so a wrong input is refused before one has to load.
    """

    model_name: str  # whatever tells this model from another
    directions: Directions
    translate: Translate
    options: SearchOptions
    asked: LanguageRequest
    languages: Languages | None = None
    encoding: str | None = None
    glossary: GlossaryFile | None = None
    memory: MemoryFiles | None = None
    target_prefix: str = ""
    report: Report = field(default_factory=Report)

    def __post_init__(self) -> None:
        offered = for_model(self.asked, self.directions)
        checked = for_command(self.directions, offered, self.languages, bool(self.glossary))
        # A document can be given Latin letters, whichever the model writes.
        self.asked = checked if offered == self.asked else checked._replace(target=self.asked.target)
        self._warned = False
        # If no input can change the direction, the glossary is checked now.
        if all(checked) or not self.directions.has_choice:
            self._request("", self.directions.choose(checked))

    @cached_property
    def model(self) -> str:
        """A digest of the model and its options."""
        return digest(repr((self.model_name, self.options, self.target_prefix)))

    @cached_property
    def settings(self) -> str:
        """A digest of all that an output depends on, apart from its source."""
        approved = self.glossary and (digest(self.glossary.path.read_bytes()), self.glossary.columns)
        return digest(
            repr(
                (
                    __version__,
                    self.model,
                    self.asked,
                    self.languages,
                    self.encoding,
                    approved,
                    self.memory and self.memory.fingerprint,
                )
            )
        )

    def open(
        self, file: DocumentFile, earlier: Earlier, is_wanted: Callable[[Segment], bool] = lambda _: True
    ) -> Opened:
        """Parse and check a document, of which only the wanted segments will be translated."""
        if file.kind == TEXT:
            lines = str(file.content).removesuffix("\n").split("\n") if file.content else []
            requests = [one for batch in self._requests([lines], str(file.name)) for one in batch]
            used = {request.direction.languages for request in requests if request.text.strip()}
            return Opened(
                used.pop() if len(used) == 1 else None, partial(self._text, file, requests, earlier)
            )
        direction, document = open_document(file, self.directions, self.asked, logger.warning, self.languages)
        if self.directions.has_choice:
            logger.info(f"{file.name}: {direction.source} to {direction.target}")
        elif not (direction.languages or self.languages or file.kind in STATE_NO_LANGUAGE or self._warned):
            self._warned = True
            logger.warning(
                "the model's languages are not known, so a language that a document states is "
                "neither checked nor changed. Give them, as in --languages en de."
            )
        like = self._request("", direction)
        return Opened(direction.languages, partial(self._document, file, document, like, earlier, is_wanted))

    def is_for_another_language(self, path: Path) -> bool:
        """Whether a folder's file is a catalogue for a language that is not asked for, or not offered."""
        kind = KINDS.get(path.suffix.lower())
        if kind not in ("PO", "XLIFF") or not self.directions.languages:
            return False
        try:
            target = DocumentFile.read(kind, Input(path).chunks(), path, self.encoding).stated().target
        except UserError:  # Translating it names the damage.
            return False
        if target is None:
            return False
        try:
            self.directions.choose(for_model(LanguageRequest(self.asked.source, target), self.directions))
        except UserError:
            return True
        return not compatible(target, self.asked.target or target)

    def lines(
        self, source: Input, show_progress: bool = True
    ) -> Callable[[Translate], Iterator[list[Translation]]]:
        """Check and count a file, which may not fit in memory. Returns a function to stream its results."""

        def arriving() -> Iterator[list[Request]]:
            return self._requests(source.lines(self.encoding), source.name)

        total = sum(map(len, arriving())) if source.file else None
        return lambda translate: translate_lines(
            arriving(),
            source.has_more,
            source.name,
            translate,
            lambda text: self.report.add(source.name, [text]),
            total if show_progress else None,
        )

    def _document(
        self,
        file: DocumentFile,
        document: Document,
        like: Request,
        earlier: Earlier,
        is_wanted: Callable[[Segment], bool],
        progress: ShowProgress,
    ) -> Translated:
        segments = document.segments

        def lookup(source: str, context: str | None) -> str | None:
            target = like.memory.exact(source, like.direction.languages, context) if like.memory else None
            return earlier.approved(like, source, context, target)

        filled = document.approve(lookup)
        wanted = [
            index for index, segment in enumerate(segments) if is_wanted(segment) and index not in filled
        ]

        def translate(asked: list[Asked]) -> list[Outcome]:
            return translate_segments([segment for segment, _ in asked], like, self.translate)

        asked = [(segments[index], like) for index in wanted]
        found = dict(
            zip(
                wanted,
                earlier.outcomes(asked, translate, lambda done: progress(done, len(asked))),
                strict=True,
            )
        )
        outcomes = fitted(document, [found.get(index, Outcome(None)) for index in range(len(segments))])
        texts = [
            (Text(line, "", "", Origin.SOURCE, problem=reason), Segment(line, ()))
            for line, reason in document.skipped
        ]
        document.matches.update((index, one.match) for index, one in enumerate(outcomes) if one.match)
        texts += [
            (
                Text(segments[index].line, tagged(segments[index].content), text, Origin.MEMORY, 1.0),
                segments[index],
            )
            for index, text in filled.items()
            if is_wanted(segments[index])
        ]
        for index in wanted:
            segment, outcome = segments[index], outcomes[index]
            source, translation = tagged(segment.content), tagged(outcome.content or ())
            texts.append((Text(segment.line, source, translation, outcome.origin, *outcome[1:]), segment))
        return Translated(file.render(document, [one.content for one in outcomes]), texts, document.copied)

    def _text(
        self, file: DocumentFile, requests: list[Request], earlier: Earlier, progress: ShowProgress
    ) -> Translated:
        """A folder's plain text. Its lines are segments only so that an earlier run's can be reused."""

        def from_engine(asked: list[Asked]) -> list[Outcome]:
            found = self.translate([request for _, request in asked])
            return [Outcome((one.text,), one.match, one.score, warning_codes([one])) for one in found]

        def translate(batch: list[Request]) -> list[Translation]:
            asked = [(Segment(0, (one.text,)), one) for one in batch]
            outcomes = earlier.outcomes(
                asked, from_engine, lambda done: progress(len(lines) + done, len(requests))
            )
            return list(map(_as_translation, outcomes))

        texts: list[Text] = []
        lines: list[str] = []
        for results in translate_lines([requests], lambda: False, str(file.name), translate, texts.append):
            lines += [result.text + "\n" for result in results]
        return Translated("".join(lines).encode(), [(one, Segment(one.line, (one.source,))) for one in texts])

    def _requests(self, arriving: Iterable[list[str]], name: str) -> Iterator[list[Request]]:
        """A request for each line, up to the first whose direction the model or the glossary lacks."""
        done = 0
        for lines in arriving:
            requests: list[Request] = []
            for line in lines:
                try:
                    requests.append(self._line_request(line))
                except UserError as error:
                    yield requests
                    raise UserError(f"{name}, line {done + len(requests) + 1}: {error}") from None
            done += len(lines)
            yield requests

    def _line_request(self, line: str) -> Request:
        if not line.strip():  # A blank line needs no direction, even where the flags leave one open.
            return Request(line, self.directions.default, self.options)
        direction, text = for_text(self.directions, line, self.asked)
        return self._request(text, direction, start=len(line) - len(text))

    def _request(self, text: str, direction: Direction, start: int = 0) -> Request:
        glossary = self.glossary.terms(direction, self.directions) if self.glossary else Glossary()
        return Request(text, direction, self.options, glossary, self.target_prefix, start, memory=self.memory)


def _as_translation(outcome: Outcome) -> Translation:
    text, score = tagged(outcome.content or ()), outcome.score or 0.0
    return Translation(text, score, False, (Hypothesis(text, score),), (), outcome.warnings, outcome.match)


def summary(texts: list[Text], copied: int, new: int | None = None) -> str:
    """What became of a file's texts, in a line. Only so many are `new`, if some came from the record."""
    counts = Counter(
        Origin.SOURCE if "untranslated" in text.warnings and text.translation == text.source else text.origin
        for text in texts
    )
    new = counts[Origin.MODEL] if new is None else min(new, counts[Origin.MODEL])
    more = {
        "reused": counts[Origin.MODEL] - new,
        "from the memory": counts[Origin.MEMORY],
        "kept as people wrote them": counts[Origin.PERSON],
        "copied as not prose": copied,
    }
    parts = [f"{new:,} translated", f"{counts[Origin.SOURCE]:,} left untranslated"]
    return ", ".join([*parts, *(f"{number:,} {what}" for what, number in more.items() if number)])
