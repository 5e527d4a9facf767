"""What the `translate` command does with a loaded model: each line and document in its own direction."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from keras_transformer.documents.choosing import open_document
from keras_transformer.documents.file import STATE_NO_LANGUAGE, DocumentFile
from keras_transformer.documents.translating import Search, translate_document, translate_lines
from keras_transformer.errors import UserError
from keras_transformer.files.reading import Input
from keras_transformer.inference.results import Translation
from keras_transformer.inference.rows import Prose
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest, split_tag
from keras_transformer.languages.tags import Languages, compatible
from keras_transformer.progress import logger


def settle(
    offered: Directions, asked: LanguageRequest, languages: Languages | None, has_glossary: bool
) -> tuple[Directions, LanguageRequest]:
    """What the model has and what the user asks, once --languages is counted. Refuses what it cannot do."""
    if languages and offered.groups:
        named, asked = offered.choose(LanguageRequest(*languages)), asked.over(LanguageRequest(*languages))
        if offered.choose(asked) != named:
            raise UserError("--languages names another direction than --from and --to. Drop it.")
    elif languages and not offered.languages:
        offered = Directions(languages)
    elif languages and not has_glossary and not all(map(compatible, offered.languages or (), languages)):
        raise UserError(f"The model translates {offered} only. Drop --languages.")
    # Where only one side is named, a tag or a document may yet name the other.
    completions = [asked.over(LanguageRequest(name, name)) for name in (*offered.sources, *offered.targets)]
    if not any(map(offered.find, completions)):
        offered.choose(asked)
    return offered, asked


class Glossary:
    """A glossary file, read once for each direction that needs it.

    `read` takes the model's direction, and the languages to look for in the file. Either may be None.
    """

    def __init__(self, path: Path, read: Callable[..., dict[str, str]], languages: Languages | None) -> None:
        self._path, self._read_file, self._languages = path, read, languages
        self._terms: dict[Direction, dict[str, str]] = {}

    def terms(self, direction: Direction, offered: Directions) -> dict[str, str]:
        if direction not in self._terms:
            self._terms[direction] = self._read(direction, offered)
        return self._terms[direction]

    def _read(self, direction: Direction, offered: Directions) -> dict[str, str]:
        own = direction.languages
        if not (offered.groups and own):
            return self._read_file(own, self._languages)
        if self._languages and offered.choose(LanguageRequest(*self._languages)) != direction:
            raise UserError(
                f"--languages gives the glossary as {' to '.join(self._languages)}, "
                f"so it has no terms for {' to '.join(own)}."
            )
        # With its languages given, a file that names others is refused, and not read for the wrong one.
        terms = self._read_file(own, self._languages or own)
        if terms in self._terms.values():
            logger.warning(f"{self._path} gives {' to '.join(own)} the same terms as another direction")
        return terms


class Job:
    """A loaded model, with the user's options.

    `for_lines` and `for_documents` take texts, and `search`'s arguments for languages and a glossary.
    """

    def __init__(
        self,
        offered: Directions,
        for_lines: Search,
        for_documents: Search,
        asked: LanguageRequest,
        languages: Languages | None,
        glossary: Glossary | None,
    ) -> None:
        self._for_lines, self._for_documents, self._glossary = for_lines, for_documents, glossary
        self._can_be_asked = bool(offered.groups or offered.languages)
        self._offered, self._asked = settle(offered, asked, languages, bool(glossary))
        self._choose = cache(self._offered.choose)
        self._warned = False
        if glossary and (all(self._asked) or not offered.groups):  # nothing else can choose, so read it now
            glossary.terms(self._choose(self._asked), self._offered)

    def document(self, saved: DocumentFile) -> Callable[[], bytes]:
        """Open and check a document. The result translates it."""
        direction, document = open_document(
            saved, self._offered, self._asked, lambda message: logger.warning(f"{message}")
        )
        if self._offered.groups and direction.languages:
            logger.info(f"{saved.name}: {direction.source} to {direction.target}")
        elif self._offered.groups:
            logger.warning(f"{saved.name}: no direction is chosen, so its text is taken as it is. Give --to.")
        elif not (direction.languages or saved.kind in STATE_NO_LANGUAGE or self._warned):
            self._warned = True
            logger.warning(
                "the model's languages are not known, so a language that a document states is "
                "neither checked nor changed. Give them, as in --languages en de."
            )
        options = self._options(LanguageRequest(*direction.languages or ()), direction)

        def search(texts: list[str], align: bool) -> list[Translation]:
            return self._for_documents(list(map(Prose, texts)), align=align, **options)

        return partial(translate_document, saved, document, search)

    def lines(
        self, source: Input, encoding: str | None, show_progress: bool = True
    ) -> Iterator[list[Translation]]:
        """Results as the lines arrive. All of a file's tags are checked before any line is translated."""
        total = sum(map(len, self._checked(source.lines(encoding), source.name))) if source.file else None
        arriving = self._checked(source.lines(encoding), source.name)
        return translate_lines(arriving, source.name, self._search_lines, total if show_progress else None)

    def _checked(self, arriving: Iterable[list[str]], name: str) -> Iterator[list[str]]:
        """The lines, up to the first whose direction the model or the glossary lacks."""
        done = 0
        for lines in arriving:
            for index, line in enumerate(lines if self._offered.groups else ()):
                try:
                    if line.strip():
                        self._options(LanguageRequest(), self._direction(line))
                except UserError as error:
                    yield lines[:index]
                    raise UserError(f"{name}, line {done + index + 1}: {error}") from None
            done += len(lines)
            yield lines

    def _direction(self, line: str) -> Direction:
        return self._choose(split_tag(line)[0].over(self._asked) if self._offered.groups else self._asked)

    def _search_lines(self, lines: list[str]) -> list[Translation]:
        """Directions share a batch, unless each has its own glossary. A blank line needs neither."""
        if not self._warned and any(map(self._has_no_task, lines)):
            self._warned = True
            logger.warning(f"a line names no task or direction. Give --to. The model has: {self._offered}.")
        rows_by_kind: dict[tuple[LanguageRequest, Direction | None], list[int]] = {}
        for row, line in enumerate(lines):
            rows_by_kind.setdefault(self._kind(line), []).append(row)
        found: dict[int, Translation] = {}
        for kind, rows in rows_by_kind.items():
            results = self._for_lines([lines[row] for row in rows], **self._options(*kind))
            found.update(zip(rows, results, strict=True))
        return [found[row] for row in range(len(lines))]

    def _has_no_task(self, line: str) -> bool:
        """T5 takes a line as it is, which is right only if that says what to do, as "summarize: " does."""
        as_it_is = self._offered.groups and line.strip() and not self._direction(line).languages
        return bool(as_it_is) and ":" not in line

    def _kind(self, line: str) -> tuple[LanguageRequest, Direction | None]:
        if self._offered.groups and not line.strip():
            return LanguageRequest(), None
        if not self._glossary:
            return self._asked, None
        direction = self._direction(line)
        return LanguageRequest(*direction.languages or ()), direction

    def _options(self, asked: LanguageRequest, direction: Direction | None) -> dict[str, Any]:
        """`direction` is the glossary's."""
        options: dict[str, Any] = {}
        if self._can_be_asked and any(asked):
            options |= {"source_language": asked.source, "target_language": asked.target}
        if self._glossary and direction:
            options["glossary"] = self._glossary.terms(direction, self._offered)
        return options
