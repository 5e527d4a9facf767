"""Bringing each file of an output up to date: translated, copied or removed, and never at a person's cost."""

import errno
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import NamedTuple

from keras_transformer import atomic
from keras_transformer.documents.file import KINDS, DocumentFile, document_kind
from keras_transformer.documents.job import TEXT, Job, ShowProgress, summary
from keras_transformer.documents.limits import MAX_CHARACTERS
from keras_transformer.documents.report import Origin, Review, Text
from keras_transformer.documents.updates.merge import Merge, Merged
from keras_transformer.documents.updates.pages import likeness
from keras_transformer.documents.updates.record import Entry, Record, digest, file_digest, json_bytes
from keras_transformer.documents.updates.reusing import Earlier
from keras_transformer.errors import UserError
from keras_transformer.files.reading import Input, preview
from keras_transformer.progress import logger

_SAME_PAGE = 0.5  # the share of its lines that a page must keep to count as moved
_MERGES = {
    **dict.fromkeys(["Markdown", "HTML", "SRT", "WebVTT", TEXT], ("pages", "PageMerge")),
    "JSON": ("messages", "JsonMerge"),
    "PO": ("gettext", "PoMerge"),
    "XLIFF": ("xliff", "XliffMerge"),
    "DOCX": ("word", "WordMerge"),
}


class FileFailed(UserError):
    """One file cannot be read or written. An error of the model would come again with the next one."""


class Task(NamedTuple):
    """A file to bring up to date."""

    name: str  # in the record
    source: Path | None  # None for a stream
    output: Path
    in_folder: bool = False  # A folder's files keep their modes.


class Outputs:
    """The files that one record describes."""

    def __init__(self, job: Job, record: Record) -> None:
        self._job, self._record = job, record
        self.counts = Counter[str]()  # of files, by what was done with them

    def translate(self, task: Task, progress: ShowProgress, source: Input | None = None) -> None:
        """Update a document. A `source` is needed only if it is a stream."""
        self._record.restrict(_mode(task.source))
        with _own_errors(task):
            if self._is_up_to_date(task):
                return
        file = None
        # Someone may save the output during a long translation. Merging it again then needs no model.
        while True:
            with _own_errors(task):
                source_digest = task.source and file_digest(task.source)
                if file is None or task.source:
                    source = source or Input(task.source)
                    kind = document_kind(source.name, source.suffix, source.head()) or TEXT
                    file = DocumentFile.read(kind, source.chunks(), source.name, self._job.encoding)
            if self._update(task, file, source_digest or digest(file.content), progress):
                return

    def copy(self, task: Task) -> None:
        """Copy a file with its mode, unless someone has changed the copy."""
        assert task.source
        with _own_errors(task):
            wanted, present = file_digest(task.source), file_digest(task.output)
            if wanted is None:
                raise UserError(f"{task.source} is gone.")
            entry, new = self._entry(task, present), Entry(self._path(task), wanted, wanted)
            if (
                present in (None, wanted)
                or self._record.is_overwritten(task.name)
                or _is_ours(entry, present)
            ):
                if (entry, present, _mode(task.output)) != (new, wanted, _mode(task.source)):
                    with (
                        self._record.writing(task.name, new, task.output),
                        _replacing(task, _mode(task.source)) as path,
                    ):
                        shutil.copyfile(task.source, path)
                self.counts["copied"] += 1
            elif entry is None or present is None:
                raise _unknown(task)
            else:
                was_stale = entry.findings and not entry.settings and entry.output == present
                is_stale = entry.source != wanted or was_stale
                texts = [Text(0, "", "", Origin.PERSON, review=Review.CHANGED)] if is_stale else []
                new = replace(
                    entry, source=wanted, output=present, is_edited=True, settings="", findings=texts
                )
                if json_bytes(vars(new)) != json_bytes(vars(entry)):
                    with self._record.writing(task.name, new, task.output):
                        pass
                self._job.report.add(task.source, texts)
                self.counts["kept as edited"] += 1

    def vanished(self, source: Path, folder: Path) -> list[Task]:
        """The recorded files of the output `folder` whose sources in `source` are gone."""
        tasks = [Task(name, source / name, folder / name) for name in self._record.entries]
        return [
            task
            for task in tasks
            if self._record.entries[task.name].source_path == self._path(task)
            and not os.path.lexists(source / task.name)
            and ".." not in Path(task.name).parts
            and task.output.parent.resolve().is_relative_to(folder.resolve())
        ]

    def follow_renames(self, vanished: list[Task], tasks: list[Task]) -> None:
        """Move the translation of a source that has moved, so that people's edits go with it."""
        entries = self._record.entries
        left = [old for old in vanished if old.output.is_file()]
        by_source = {entries[old.name].source: old for old in left}
        # A move often changes a page's links. Only an edited one is worth finding by its likeness.
        edited = [
            old
            for old in left
            if _is_page(old)
            and entries[old.name].state
            and not _is_ours(entries[old.name], file_digest(old.output))
        ]
        for task in tasks if left else ():
            if (
                task.name in entries
                or os.path.lexists(task.output)
                or not os.access(task.source or "", os.R_OK)
            ):
                continue
            assert task.source
            found = by_source.get(file_digest(task.source) or "")
            rivals = [old for old in edited if old.output.suffix == task.output.suffix]
            if rivals and not found and task.source.stat().st_size <= MAX_CHARACTERS:
                text = preview(task.source.read_bytes())
                shares = {old: likeness(entries[old.name].state, text) for old in rivals}
                found = max(
                    (old for old in rivals if shares[old] >= _SAME_PAGE), key=shares.__getitem__, default=None
                )
            if found and found.output.is_file():
                entry = replace(entries[found.name], source_path=self._path(task))
                with self._record.writing(task.name, entry, task.output):
                    _make_folders(task)
                    found.output.rename(task.output)

    def remove(self, task: Task) -> None:
        """Delete the output of a source that is gone, unless someone has changed it."""
        with _own_errors(task):
            present = file_digest(task.output)
            if present is None or _is_ours(self._entry(task, present), present):
                task.output.unlink(missing_ok=True)
                self._record.forget(task.name)
                self.counts["removed"] += present is not None
                with suppress(OSError):
                    for folder in task.output.parents[: len(Path(task.name).parts) - 1]:
                        folder.rmdir()
            else:
                self._job.report.add(task.output, [Text(0, "", "", Origin.PERSON, review=Review.REMOVED)])

    def _is_up_to_date(self, task: Task) -> bool:
        if self._job.report.is_whole or self._record.is_overwritten(task.name) or not task.source:
            return False
        present = file_digest(task.output)
        entry = self._entry(task, present)
        now = (file_digest(task.source), present, self._job.settings)
        if entry is None or (entry.source, entry.output, entry.settings) != now:
            return False
        texts = map(Text.from_record, entry.findings)
        self._job.report.add(task.source, texts, KINDS.get(task.source.suffix.lower()), is_old=True)
        self.counts["up to date"] += 1
        return True

    def _update(self, task: Task, file: DocumentFile, source_digest: str, progress: ShowProgress) -> bool:
        """Returns False, having written nothing, if the output has changed meanwhile."""
        job = self._job
        with _own_errors(task):
            present = file_digest(task.output)
            is_afresh = self._record.is_overwritten(task.name)
            entry = None if is_afresh else self._entry(task, present)
            merge = self._merge(task, file, entry, present)
            earlier = Earlier(self._record, job.model)
            opened = job.open(merge.file, earlier, merge.is_wanted)
            direction = "-".join(opened.languages or ())
            if present and entry and entry.direction and direction and entry.direction != direction:
                raise UserError(
                    f"{task.output} was translated {entry.direction}, and this run is {direction}. "
                    "Give -o another path, or replace it with --overwrite."
                )
        translated = opened.translate(progress)
        with _own_errors(task):
            merged = merge.finish(translated.data)
            if file_digest(task.output) != present:
                return False
            texts = [
                text._replace(line=merge.line(text.line))
                for text, segment in translated.texts
                if not merge.is_replaced(segment)
            ]
            texts += merged.kept
            # What is set aside is in use no longer, so it is reported once.
            findings = [
                text for text in texts if text.needs_attention and text.review is not Review.SET_ASIDE
            ]
            output = digest(merged.data)
            # A catalogue that was changed may have a header or notes of people's, as well as their messages.
            was_changed = merge.has_keys and present and not _is_ours(entry, present) and not is_afresh
            is_edited = bool(merged.kept or was_changed) or merged.data != translated.data
            is_in_place = task.source and present and task.source.samefile(task.output)
            new = Entry(self._path(task), output if is_in_place else source_digest, output, is_edited)
            new = replace(
                new, settings=job.settings, direction=direction, state=merged.state, findings=findings
            )
            self._write(task, replace(new, translations=earlier.used), merged, present)
        job.report.add(file.name, texts, file.kind)
        logger.info(f"{file.name}: {summary(texts, translated.copied, earlier.new)}")
        self.counts["translated"] += 1
        return True

    def _merge(self, task: Task, file: DocumentFile, entry: Entry | None, present: str | None) -> Merge:
        module, name = _MERGES[file.kind]
        merge = getattr(import_module(f"keras_transformer.documents.updates.{module}"), name)
        if present in (None, digest(b"")) or self._record.is_overwritten(task.name):
            return merge(file, None, None)
        state = entry and entry.state
        if state is None and not merge.has_keys:
            # Neither a copy that we made nor a copy of the source is anyone's work.
            if _is_ours(entry, present) or (task.source and present == file_digest(task.source)):
                return merge(file, None, None)
            raise _unknown(task)
        output = Input(task.output)
        return merge(file, DocumentFile.read(file.kind, output.chunks(), output.name), state)

    def _write(self, task: Task, entry: Entry, merged: Merged, present: str | None) -> None:
        if merged.needs_backup:
            names = (task.output.with_stem(f"{task.output.stem}.edited-{number}") for number in count(1))
            backup = next(name for name in names if not os.path.lexists(name))
            with atomic.writing(backup) as scratch:
                shutil.copy(task.output, scratch)
            logger.warning(
                f"Only paragraphs are merged, so {task.output} as it was edited is kept as {backup}."
            )
        with self._record.writing(task.name, entry, task.output):
            if entry.output != present:
                # A translation can be edited, even if its source cannot.
                mode = _mode(task.source) | 0o200 if task.in_folder and present is None else None
                with _replacing(task, mode) as path:
                    path.write_bytes(merged.data)

    def _entry(self, task: Task, present: str | None) -> Entry | None:
        return self._record.entry(task.name, present)

    def _path(self, task: Task) -> str:
        if task.source is None:
            return "-"
        return Path(os.path.relpath(task.source.absolute(), self._record.path.parent)).as_posix()


def _is_page(task: Task) -> bool:
    return _MERGES[KINDS.get(task.output.suffix.lower(), TEXT)][0] == "pages"


def _is_ours(entry: Entry | None, present: str | None) -> bool:
    """Whether the file is as we wrote it, with nothing of a person's in it."""
    return bool(entry and entry.output == present and not entry.is_edited)


def _unknown(task: Task) -> UserError:
    return UserError(
        f"{task.output} exists, and there is no record that we wrote it, so it may hold a person's work. "
        "Give -o another path, or replace it with --overwrite."
    )


@contextmanager
def _own_errors(task: Task) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise FileFailed(*error.args) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # The next file would fail too.
            raise UserError(
                f"{task.output} cannot be written: {error.strerror}. Make room, and run it again."
            ) from None
        cause = "a folder has that name" if isinstance(error, IsADirectoryError) else error.strerror
        raise FileFailed(
            f"{task.source or 'The input'} cannot be written to {task.output}: {cause}."
        ) from None


def _replacing(task: Task, mode: int | None) -> AbstractContextManager[Path]:
    _make_folders(task)
    return atomic.writing(task.output if task.in_folder else task.output.resolve(), mode, alone=True)


def _make_folders(task: Task) -> None:
    """Make those that lead to a folder's file, each as private as its source."""
    if task.in_folder and task.source:
        for depth in reversed(range(len(Path(task.name).parts))):
            if not (folder := task.output.parents[depth]).is_dir():
                folder.mkdir(_mode(task.source.parents[depth]) | 0o700)


def _mode(path: Path | None) -> int:
    try:
        return path.stat().st_mode & 0o777 if path else 0o600
    except OSError:
        return 0o600
