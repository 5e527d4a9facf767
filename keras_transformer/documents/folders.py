"""Translating the prose in a folder into another folder, under the same names, and copying the rest."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from keras_transformer.documents.file import KINDS, PLAIN
from keras_transformer.documents.job import Job
from keras_transformer.documents.lines import TITLE
from keras_transformer.documents.outputs import FileFailed, Outputs, Task
from keras_transformer.documents.prose_files import is_dependency, is_prose, is_unsupported_prose
from keras_transformer.documents.updates.record import recording
from keras_transformer.errors import UserError, listing
from keras_transformer.progress import Progress, counted, logger

_HIDDEN = (".", "~$")  # Word names the lock file of an open document with ~$.


class SomeFailed(UserError):
    """Some files of a folder have failed, and the others are done."""


class Folder:
    """The files under `source` to translate, copy or leave out. They are listed before a model is loaded."""

    def __init__(self, source: Path, output: Path, excluded: Sequence[str] = ()) -> None:
        self._source, self._output = source, output
        if output.resolve().is_relative_to(source.resolve()):
            raise UserError(f"{output} is the input folder or inside it. Give -o a folder outside {source}.")
        if output.exists() and not output.is_dir():
            raise UserError(f"{output} is a file, but {source} is a folder. Give -o the name of a folder.")
        if not output.parent.is_dir():
            raise UserError(f"The folder {output.parent} does not exist. Create it, or give -o another path.")
        if not os.access(output if output.exists() else output.parent, os.W_OK):
            raise UserError(f"{output} cannot be written. Give -o another path.")
        self._files: list[Path] = []  # These lists and this set hold paths relative to the folder.
        self._left_out: list[Path] = []
        self._other_languages: list[Path] = []
        self._failed: list[Path] = []
        self._copied: set[Path] = set()  # the files and folders that are copied, whatever they hold
        self._unreadable: list[OSError] = []
        self._unused_globs = dict.fromkeys(excluded)
        self._globs = excluded
        for folder, subfolders, files in os.walk(source, onerror=self._unreadable.append):
            self._sort(Path(folder), subfolders, files)
        if not any(path.suffix.lower() in (*KINDS, *PLAIN) for path in self._files):
            raise UserError(f"{source} has no file to translate. Those end in {listing([*PLAIN, *KINDS])}.")
        for glob in self._unused_globs:
            logger.warning(f"--exclude {glob} matches nothing in {source}.")

    def _sort(self, folder: Path, subfolders: list[str], files: list[str]) -> None:
        """Add one folder's entries to the lists, and keep in `subfolders` only those to walk into."""
        inner = set(subfolders)
        subfolders.clear()
        for name in sorted([*inner, *files]):
            path = folder / name
            relative = path.relative_to(self._source)
            # A link may lead in a circle, or bring a private file into a folder that is to be published.
            leads_out = path.is_symlink() and (name in inner or not self._holds(path))
            if name.startswith(_HIDDEN) or leads_out or not (name in inner or path.is_file()):
                self._left_out.append(relative)
                continue
            is_excluded = self._is_excluded(relative)
            is_foreign = name in inner and os.access(path, os.X_OK) and is_dependency(path)
            if is_excluded or is_foreign or relative.parent in self._copied:
                self._copied.add(relative)
            if name in inner:
                subfolders.append(name)
            else:
                self._files.append(relative)

    def _is_excluded(self, relative: Path) -> bool:
        """A glob may name a file or a folder: by its name, or by its path from the folder or from here."""
        names = (relative.name, relative.as_posix(), (self._source / relative).as_posix())
        found = False
        for glob in self._globs:
            pattern = str(PurePosixPath(glob))
            if any(fnmatchcase(name, one) for name in names for one in (pattern, pattern.replace("**/", ""))):
                self._unused_globs.pop(glob, None)
                found = True
        return found

    def _holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._source.resolve())

    def translate(self, job: Job, overwrite: bool) -> None:
        """Bring the output up to date. If some files fail, raise after doing the rest."""
        for error in self._unreadable:
            logger.error(f"{error.filename} cannot be read: {error.strerror}.")
            self._failed.append(Path(error.filename).relative_to(self._source))
        documents, others = self._tasks(job)
        with recording(self._output.resolve(), True, job.settings if overwrite else None) as record:
            outputs = Outputs(job, record)
            # A folder that cannot be read would pass for one whose files are gone.
            vanished = [] if self._unreadable else outputs.vanished(self._source, self._output)
            outputs.follow_renames(vanished, documents + others)
            for task in vanished:
                with self._going_on(task):
                    outputs.remove(task)
            with Progress(TITLE, len(documents) + len(others)) as progress:
                for done, task in enumerate(documents):
                    with self._going_on(task):
                        outputs.translate(task, partial(_show, progress.update, done, task.name))
                    progress.update(done + 1, "files")
                for done, task in enumerate(others, len(documents) + 1):
                    with self._going_on(task):
                        outputs.copy(task)
                    progress.update(done, "files")
        self._summarise(outputs, [task.name for task in others])

    def _tasks(self, job: Job) -> tuple[list[Task], list[Task]]:
        """The files to translate, and those to copy."""
        sources = [job.asked.source] if job.asked.source else [source for source, _ in job.directions.pairs()]
        documents, others = list[Task](), list[Task]()
        for relative in self._files:
            task = Task(relative.as_posix(), self._source / relative, self._output / relative, in_folder=True)
            with self._going_on(task):
                if self._holds(
                    task.output
                ):  # A link may lead there, or the output may hold the input folder.
                    raise FileFailed(f"{task.output} is inside the input folder, so it is not written.")
                path = self._source / relative
                is_readable = os.access(path, os.R_OK)  # Copying says why it is not.
                is_document = (
                    relative not in self._copied and is_readable and is_prose(path, self._source, sources)
                )
                if is_document and job.is_for_another_language(path):
                    self._copied.add(relative)
                    self._other_languages.append(relative)
                    is_document = False
                (documents if is_document else others).append(task)
        return documents, others

    @contextmanager
    def _going_on(self, task: Task) -> Iterator[None]:
        try:
            yield
        except FileFailed as error:
            logger.error(error)
            self._failed.append(Path(task.name))

    def _summarise(self, outputs: Outputs, copied: list[str]) -> None:
        # These have a suffix that is translated elsewhere, so their copying may be a surprise.
        doubtful = [
            name
            for name in copied
            if Path(name).suffix.lower() in (*KINDS, *PLAIN) and Path(name) not in self._copied
        ]
        if doubtful:
            logger.info(
                f"copied, as not recognisably prose (name one alone to translate it): {listing(doubtful)}"
            )
        if refused := [
            name for name in copied if is_unsupported_prose(name) and Path(name) not in self._copied
        ]:
            logger.warning(f"copied untranslated, as the format is not supported: {listing(refused)}")
        if self._other_languages:
            logger.info(f"copied, as catalogues for other languages: {listing(self._other_languages)}")
        if self._left_out:
            logger.warning(f"left out, as hidden, a link or not a file: {listing(self._left_out)}")
        counts = outputs.counts
        more = [
            f"{counts[what]:,} {what}" for what in ("up to date", "kept as edited", "removed") if counts[what]
        ]
        done = [f"{counted(counts['translated'], 'file')} translated", f"{counts['copied']:,} copied", *more]
        logger.info(f"{self._output}: {', '.join(done)}")
        if self._failed:
            raise SomeFailed(
                f"{counted(len(self._failed), 'file')} failed, as said above: {listing(self._failed)}."
            )


def _show(update: Callable[[int, str], None], files: int, name: str, done: int, total: int) -> None:
    update(files, f"files, and {done:,}/{total:,} texts of {name}")
