"""Translating every document in a folder into another folder, under the same names."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from keras_transformer import atomic
from keras_transformer.documents.file import KINDS, PLAIN, DocumentFile, document_kind
from keras_transformer.documents.job import Job
from keras_transformer.errors import UserError, listing
from keras_transformer.files.reading import Input
from keras_transformer.progress import counted, logger

_HIDDEN = (".", "~$")  # Word names the lock file of an open document with ~$.


class Folder:
    """The files under `source` to translate, copy or leave out. They are listed before a model is loaded."""

    def __init__(self, source: Path, output: Path) -> None:
        self._source, self._output = source, output
        if output.resolve().is_relative_to(source.resolve()):
            raise UserError(f"{output} is the input folder or inside it. Give -o a folder outside {source}.")
        if output.exists() and not output.is_dir():
            raise UserError(f"{output} is a file, but {source} is a folder. Give -o the name of a folder.")
        if not output.parent.is_dir():
            raise UserError(f"The folder {output.parent} does not exist. Create it, or give -o another path.")
        if not os.access(output if output.exists() else output.parent, os.W_OK):
            raise UserError(f"{output} cannot be written. Give -o another path.")
        self._documents: list[Path] = []  # These three lists hold paths relative to the folder.
        self._others: list[Path] = []
        self._left_out: list[Path] = []
        self._unreadable: list[OSError] = []
        for folder, subfolders, files in os.walk(source, onerror=self._unreadable.append):
            self._sort(Path(folder), subfolders, files)
        if not self._documents:
            raise UserError(f"{source} has no file to translate. Those end in {listing([*PLAIN, *KINDS])}.")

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
            elif name in inner:
                subfolders.append(name)
            elif path.suffix.lower() in (*KINDS, *PLAIN):
                self._documents.append(relative)
            else:
                self._others.append(relative)

    def _holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._source.resolve())

    def translate(self, job: Job, encoding: str | None) -> None:
        """Translate the documents and copy the other files. If some fail, raise after doing the rest."""
        failed = []
        for error in self._unreadable:
            logger.error(f"{error.filename} cannot be read: {error.strerror}.")
            failed.append(Path(error.filename).relative_to(self._source))
        for relative in self._documents:
            try:
                translate = _opened(Input(self._source / relative), job, encoding)
            except UserError as error:
                logger.error(error)
                failed.append(relative)
                continue
            # An error of the model or the server would come again with every file, so it ends the run.
            data = translate()
            if not self._write(relative, partial(Path.write_bytes, data=data)):
                failed.append(relative)
        translated = len(set(self._documents).difference(failed))
        copied: list[Path] = []
        for relative in self._others:
            written = self._write(relative, partial(shutil.copyfile, self._source / relative))
            (copied if written else failed).append(relative)
        if copied:
            logger.warning(f"copied untranslated, as the format is not supported: {listing(copied)}")
        if self._left_out:
            logger.warning(f"left out, as hidden, a link or not a file: {listing(self._left_out)}")
        logger.info(f"{self._output}: {counted(translated, 'file')} translated, {len(copied):,} copied")
        if failed:
            raise UserError(f"{counted(len(failed), 'file')} failed, as said above: {listing(failed)}.")

    def _write(self, relative: Path, write: Callable[[Path], object]) -> bool:
        """Have `write` make one file of the output. If that fails, say why."""
        path = self._output / relative
        if self._holds(path):  # A link may lead there, or the output folder may hold the input folder.
            logger.error(f"{path} is inside the input folder, so it is not written.")
            return False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                raise IsADirectoryError(0, "a folder has that name")
            with atomic.writing(path) as scratch:
                write(scratch)
        except OSError as error:
            logger.error(f"{self._source / relative} cannot be written to {path}: {error.strerror}.")
            return False
        return True


def _opened(source: Input, job: Job, encoding: str | None) -> Callable[[], bytes]:
    """Read and check a file. Returns a function that translates it."""
    if kind := document_kind(source.name, source.suffix, source.head()):
        return job.document(DocumentFile.read(kind, source.chunks(), source.name, encoding))
    batches = job.lines(source, encoding)
    return lambda: "".join(result.text + "\n" for batch in batches for result in batch).encode()
