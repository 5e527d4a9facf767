"""What the `translate` command does with its input: each line and document goes in its own direction."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from keras_transformer.data.glossaries import read_glossary
from keras_transformer.documents.file import STATE_NO_LANGUAGE, DocumentFile
from keras_transformer.documents.lines import translate_lines
from keras_transformer.documents.translating import (
    Translate,
    open_document,
    translate_document,
)
from keras_transformer.errors import UserError
from keras_transformer.files.reading import Input
from keras_transformer.inference.options import SearchOptions
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Translation
from keras_transformer.languages.choosing import for_command, for_text
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest
from keras_transformer.languages.tags import Languages
from keras_transformer.progress import logger
from keras_transformer.text.glossary import Glossary


@dataclass
class GlossaryFile:
    """A glossary file, with the flags that say how to read it. Each direction reads it once."""

    path: Path
    encoding: str | None
    languages: Languages | None
    columns: tuple[str, str] | None
    _read: dict[Direction, Glossary] = field(default_factory=dict)

    def terms(self, direction: Direction, directions: Directions) -> Glossary:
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


class Job:
    """Turns the command's lines and documents into requests, for a model with these `directions`.

    Only `translate` needs the model itself, so a wrong input is refused before one has to load.
    """

    def __init__(
        self,
        directions: Directions,
        translate: Translate,
        options: SearchOptions,
        asked: LanguageRequest,
        languages: Languages | None,
        glossary: GlossaryFile | None,
        target_prefix: str,
    ) -> None:
        self._directions, self._translate, self._options = directions, translate, options
        self._asked = for_command(directions, asked, languages, bool(glossary))
        self._languages, self._glossary, self._target_prefix = languages, glossary, target_prefix
        self._warned = False
        # If no input can change the direction, the glossary is checked now.
        if all(self._asked) or not directions.has_choice:
            self._request("", directions.choose(self._asked))

    def document(self, file: DocumentFile) -> Callable[[], bytes]:
        """Open and check a document. Returns a function that translates it."""
        direction, document = open_document(
            file, self._directions, self._asked, logger.warning, self._languages
        )
        if self._directions.has_choice:
            logger.info(f"{file.name}: {direction.source} to {direction.target}")
        elif not (direction.languages or self._languages or file.kind in STATE_NO_LANGUAGE):
            self._warn_once(
                "the model's languages are not known, so a language that a document states is "
                "neither checked nor changed. Give them, as in --languages en de."
            )
        return partial(translate_document, file, document, self._request("", direction), self._translate)

    def lines(
        self, source: Input, encoding: str | None, show_progress: bool = True
    ) -> Iterator[list[Translation]]:
        """Results as the lines arrive. A file may not fit in memory, so a first pass checks and counts it."""
        total = sum(map(len, self._requests(source.lines(encoding), source.name))) if source.file else None
        arriving = self._requests(source.lines(encoding), source.name)
        return translate_lines(
            arriving, source.has_more, source.name, self._translate, total if show_progress else None
        )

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
        directions = self._directions
        if not line.strip():  # A blank line needs no direction, even where the flags leave one open.
            return Request(line, directions.default, self._options)
        direction, text = for_text(directions, line, self._asked)
        return self._request(text, direction, start=len(line) - len(text))

    def _request(self, text: str, direction: Direction, start: int = 0) -> Request:
        glossary = self._glossary.terms(direction, self._directions) if self._glossary else Glossary()
        return Request(text, direction, self._options, glossary, self._target_prefix, start)

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(message)
