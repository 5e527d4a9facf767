"""The wording that the server's owner has approved: --memory_file and --glossary_file, kept up to date."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_transformer.data.corpus_files import corpus_paths, is_blank
from keras_transformer.data.glossaries import TermList
from keras_transformer.errors import UserError
from keras_transformer.languages.choosing import find_direction
from keras_transformer.languages.directions import Directions
from keras_transformer.languages.tags import Languages
from keras_transformer.memory.cache import file_states
from keras_transformer.memory.files import MemoryFiles
from keras_transformer.server.core.status import unexpected
from keras_transformer.text.glossary import Glossary

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5  # A file is read once it has been the same at two looks, so that its writer has finished.
_FEW_DIRECTIONS = 16  # A model with more has only those prepared that the files state.


class Wording(NamedTuple):
    """What there is for one direction."""

    memory: MemoryFiles | None = None
    glossary: Glossary = Glossary()


class _Memories:
    """The memory files as they were read once. Those that state no languages are for `default`."""

    def __init__(self, paths: Sequence[Path], default: Languages | None) -> None:
        self.memory = MemoryFiles(paths, languages=default)
        self.stated = [one for file in self.memory.files for one in file.directions]

    def read(self, languages: Languages | None) -> Wording:
        return Wording(self.memory if self.memory.indexes(languages) else None)

    def check_against(self, earlier: "_Memories") -> None:
        """A folder passes over a file that it cannot read, which must not cost the entries that it had."""
        for paths in {one.paths for one in earlier.memory.files} - {one.paths for one in self.memory.files}:
            if all(map(Path.exists, paths)) and not is_blank(paths[0]):
                raise UserError(f"{paths[0]} is no longer a corpus.")


class _Glossary:
    """A glossary file as it was read once."""

    def __init__(self, paths: Sequence[Path], default: Languages | None) -> None:
        self._terms = TermList(paths[0], default)
        self.stated = self._terms.directions

    def read(self, languages: Languages | None) -> Wording:
        return Wording(None, self._terms.terms(languages))

    def check_against(self, earlier: "_Glossary") -> None:
        """Any glossary that can be read will do."""


class _Watched:
    """The memory's files or one glossary, and the last reading of them that succeeded."""

    def __init__(
        self, kind: type[_Memories | _Glossary], paths: Sequence[Path], models: Mapping[str, Directions]
    ) -> None:
        self._kind, self._paths = kind, paths
        self._seen = self._tried = self._state(models)
        self._good, self.readings = self._read(models), 1

    def wording(self, languages: Languages | None) -> Wording:
        files, default, read = self._good
        if languages not in read:
            try:
                # A model whose languages are not known could be any, unless it is the first.
                read[languages] = files.read(languages) if languages or not default else Wording()
            except UserError as error:  # The file's faults are no client's business.
                logger.error("%s", error)
                read[languages] = Wording()
        return read[languages]

    def look(self, models: Mapping[str, Directions]) -> None:
        before, self._seen = self._seen, self._state(models)
        if self._seen != before or self._seen == self._tried:
            return
        self._tried, names = self._seen, ", ".join(map(str, self._paths))
        try:
            new = self._read(models)
            new[0].check_against(self._good[0])  # type: ignore[arg-type]
        except UserError as error:
            logger.error("Keeping %s as last read. %s", names, error)
        else:
            self._good = new
            self.readings += 1
            logger.info("Read %s again", names)

    def _state(self, models: Mapping[str, Directions]) -> object:
        try:
            files = [file for path in self._paths for own in corpus_paths(path)[0] for file in own]
        except UserError as error:
            return str(error)
        return files, file_states(files), _default(models)

    def _read(
        self, models: Mapping[str, Directions]
    ) -> tuple[_Memories | _Glossary, Languages | None, dict[Languages | None, Wording]]:
        """Read all that is likely to be asked for now, so that no client waits for it or finds a fault."""
        default = _default(models)
        files = self._kind(self._paths, default)
        wanted = [default]
        for directions in models.values():
            if len(directions.sources) * len(directions.targets) <= _FEW_DIRECTIONS:
                wanted += directions.pairs()
            else:
                wanted += [
                    found.languages for one in files.stated if (found := find_direction(one, directions))
                ]
        read = {languages: files.read(languages) for languages in dict.fromkeys(wanted)}
        if files.stated and models and not any(one.memory or one.glossary for one in read.values()):
            logger.warning("No model has a direction of %s", ", ".join(map(str, self._paths)))
        return files, default, read


class WordingFiles:
    """Reads the files now, and again whenever they change, until `close`. `models` lists the translators."""

    def __init__(
        self,
        memory_files: Sequence[str | Path] = (),
        glossary_files: Sequence[str | Path] = (),
        models: Callable[[], Mapping[str, Directions]] = dict,
    ) -> None:
        self._models, self._closing = models, threading.Event()
        self._memories = (
            _Watched(_Memories, list(map(Path, memory_files)), models()) if memory_files else None
        )
        # Each is watched by itself, so that a broken one holds back no other. A later file's terms win.
        self._glossaries = [_Watched(_Glossary, [Path(path)], models()) for path in reversed(glossary_files)]
        self._joined: dict[Languages | None, tuple[int, Glossary]] = {}  # with their edition
        self._watched = [*filter(None, [self._memories]), *self._glossaries]
        # Each has a thread, so that a changed term never waits for a large memory.
        for watched in self._watched:
            threading.Thread(target=self._follow, args=(watched,), name="wording", daemon=True).start()

    def __bool__(self) -> bool:
        return bool(self._watched)

    @property
    def edition(self) -> int:
        """It grows with each change, so that a page knows when its translations are out of date."""
        return sum(one.readings for one in self._watched)

    @property
    def has_memory(self) -> bool:
        return self._memories is not None

    def wording(self, languages: Languages | None) -> Wording:
        edition = self.edition
        if languages not in self._joined or self._joined[languages][0] != edition:
            terms = (term for one in self._glossaries for term in one.wording(languages).glossary.terms)
            self._joined[languages] = edition, Glossary(terms)
        memory = self._memories.wording(languages).memory if self._memories else None
        return Wording(memory, self._joined[languages][1])

    def close(self) -> None:
        self._closing.set()

    def _follow(self, watched: _Watched) -> None:
        while not self._closing.wait(POLL_SECONDS):
            try:
                watched.look(self._models())
            except Exception as error:  # If this thread died, no change would ever count again.
                unexpected(error, "reading the memory or the glossary")


def _default(models: Mapping[str, Directions]) -> Languages | None:
    return next((directions.languages for directions in models.values()), None)
