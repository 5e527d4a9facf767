"""The memory that a command names: any corpus files and folders, in whichever directions they can serve."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_transformer.checks import as_path
from keras_transformer.data.corpus_files import CorpusFile, corpus_paths, is_blank, is_catalogue, survey
from keras_transformer.data.readers.report import ReadOptions, Report
from keras_transformer.errors import UserError, listing
from keras_transformer.files.folders import names_several, root_of
from keras_transformer.languages.tags import Languages, describe_direction, whole_tags
from keras_transformer.memory import cache
from keras_transformer.memory.index import Index
from keras_transformer.memory.memory import TranslationMemory, read_into
from keras_transformer.progress import logger, tracked

# Each path has indexes of its own, so that a small file of corrections changes at no cost to a large one.
# Every index is searched, though, so with more paths than this, all but the last share theirs.
_MOST_GROUPS = 4


class MemoryFiles(TranslationMemory):
    """`paths`, the oldest first. A direction is indexed when it is first asked for, and then stored.

    A file serves every direction between two of its languages. `languages` are for files that state none.
    """

    def __init__(
        self,
        paths: Sequence[str | Path],
        encoding: str | None = None,
        languages: Languages | None = None,
        columns: tuple[str, str] | None = None,
    ) -> None:
        super().__init__()
        named, options = list(map(as_path, paths)), ReadOptions(None, encoding, columns)
        grouped = [[path] for path in named] if len(named) <= _MOST_GROUPS else [named[:-1], named[-1:]]
        self._groups = [_Group(own, options) for own in grouped]
        self.files = [file for group in self._groups for file in group.files]
        unstated: list[Languages | None] = [None]
        self._held += dict.fromkeys(one for file in self.files for one in file.directions or unstated)
        self._assumed += [whole_tags(languages)] if languages else []
        digests = [group.content.digest for group in self._groups]
        self.fingerprint = hashlib.sha256(repr([digests, self._assumed]).encode()).hexdigest()[:32]

    def _choose(self, languages: Languages | None) -> list[Index]:
        found: list[Index] = []
        for group in self._groups:
            if languages and (stated := [file for file in group.files if file.reaches(languages)]):
                found.append(group.index(stated, languages))
            if unstated := [file for file in group.files if not file.directions]:
                index = group.index(unstated, None) if self._may_assume(languages) else None
                found += [index] if index is not None and self._suits(index, languages) else []
        if found:
            summary = f"Memory entries: {sum(map(len, found)):,}{describe_direction(languages)}."
            logger.info("\n  ".join([summary, *(note for index in found for note in index.notes)]))
        return found


class _Group:
    """Paths that share their indexes."""

    def __init__(self, paths: list[Path], options: ReadOptions) -> None:
        self._origin, self._options = [path.absolute() for path in paths], options
        listed = [corpus_paths(path) for path in paths]
        self._candidates = [own for found, _ in listed for own in found]
        self._named = {(path,) for path in paths}
        # A catalogue's folder may tell its language.
        places = [own[0].absolute().parts[-3:] if is_catalogue(own[0]) else () for own in self._candidates]
        self.content = cache.Content([path for own in self._candidates for path in own], [options, places])
        surveyed = cache.record_of(self._origin, self.content, self._survey)
        self.files = [
            CorpusFile(own, [(source, target) for source, target in found])
            for own, found in zip(self._candidates, surveyed, strict=True)
            if isinstance(found, list)
        ]
        for folder, (_, others) in zip(paths, listed, strict=True):
            if others:
                names = listing(path.relative_to(root_of(folder)) for path in others)
                logger.info(f"In {folder}, these hold no translations for the memory: {names}.")
        for problem in surveyed:
            if problem and isinstance(problem, str):
                logger.warning(f"The memory passes over a file. {problem}")
        for path in paths:
            if names_several(path) and not any(
                file.paths[0].is_relative_to(root_of(path)) for file in self.files
            ):
                raise UserError(f"{path} has no corpus in it, such as a TMX, XLIFF, PO or TSV file.")

    def index(self, files: list[CorpusFile], languages: Languages | None) -> Index:
        def fill(index: Index) -> None:
            report = Report()
            read_into(
                index, (one for file in files for one in file.approved(languages, self._options, report))
            )
            index.notes = report.lines()

        return cache.index_of(self._origin, self.content, languages, fill)

    def _survey(self) -> list[Any]:
        return [self._directions(paths) for paths in tracked(self._candidates, "Opening the memory's files")]

    def _directions(self, paths: tuple[Path, ...]) -> list[Languages] | str:
        """A file's directions, or why it is passed over. A blank one may await its first correction."""
        try:
            return "" if is_blank(paths[0]) else survey(paths, self._options).directions
        except UserError as error:
            if paths in self._named:
                raise
            return str(error)
