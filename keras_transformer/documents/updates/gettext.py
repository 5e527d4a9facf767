"""Merging a gettext catalogue with its template, as msgmerge does, but with no guess at a changed message."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.report import Review
from keras_transformer.documents.updates.catalogues import CatalogueMerge, Message
from keras_transformer.documents.updates.merge import Key
from keras_transformer.errors import UserError
from keras_transformer.files.gettext import Entry, read_entries

_IS_NOTE = re.compile(r"\s*#(?![.:,|~])").match
_IS_EXTRACTED = re.compile(r"\s*#[.:]").match  # The program's source decides these lines.
_IS_MESSAGE = re.compile(r"\s*(?:#\||[^#\s])").match


class PoMerge(CatalogueMerge):
    """A person's translation of a message that is gone becomes obsolete, and returns if the message does."""

    def messages(self, file: DocumentFile) -> dict[Key, Message]:
        return {
            _key(entry): Message(
                entry.line,
                "\n".join(entry.sources),
                tuple(filter(None, entry.targets)),
                "fuzzy" if "fuzzy" in entry.flags else "",
                frozenset(line.strip() for line in entry.lines if _IS_NOTE(line)),
            )
            for entry in _entries(file)
            if entry.sources
        }

    def combined(
        self,
        source: DocumentFile,
        present: DocumentFile,
        kept: Collection[Key],
        emptied: Collection[Key],
        reviews: dict[Key, Review],
    ) -> DocumentFile:
        new, old = _entries(source), _entries(present)
        others = [
            (entry, _revived(entry, present.name))
            for entry in old
            if not entry.sources and entry.header is None
        ]
        own = {_key(live): live for _, live in others if live and any(live.targets)}
        own |= {_key(entry): entry for entry in old if entry.sources and _key(entry) in kept}
        has_own = {_key(entry) for entry in new if entry.sources and any(entry.targets)}.difference(emptied)
        written = [entry.lines for entry in old + new if entry.header is not None][:1]
        used = set()
        for entry in (entry for entry in new if entry.sources):
            theirs = own.get(key := _key(entry))
            if key in emptied:
                entry, theirs = _emptied(entry), theirs and _emptied(theirs)
            if theirs and (key in kept or key not in has_own):
                written.append(_with_translation(entry, theirs))
                if theirs.sources != entry.sources and any(theirs.targets):
                    reviews[key] = Review.SET_ASIDE
                used.add(id(theirs))
            else:
                written.append(entry.lines)
        keys = {_key(entry) for entry in new if entry.sources}
        for entry in old:
            if entry.sources and _key(entry) in kept and _key(entry) not in keys:
                written.append(_obsolete(entry))
                reviews[_key(entry)] = Review.SET_ASIDE
        known = keys | own.keys() | {_key(live) for _, live in others if live}
        written += [
            entry.lines
            for entry in new
            if entry.obsolete and (live := _revived(entry, source.name)) and _key(live) not in known
        ]
        for entry, live in others:
            if not (live and _key(live) in keys):
                written.append(entry.lines)
            elif id(live) not in used:  # msgfmt refuses an obsolete entry that has a live twin.
                written.append(_as_notes(entry.lines))
        text = "\n\n".join(filter(None, ("\n".join(lines).strip("\n") for lines in written))) + "\n"
        return present.with_content(text, source.name)


def _entries(file: DocumentFile) -> list[Entry]:
    return list(read_entries(str(file.content).split("\n"), file.name))


def _key(entry: Entry) -> Key:
    return entry.context or "", entry.sources[0]


def _revived(entry: Entry, name: object) -> Entry | None:
    """An obsolete entry as a live one, if it can be read as one."""
    lines = [re.sub(r"^\s*#~ ?", "", re.sub(r"^\s*#~\|", "#|", line)) for line in entry.lines]
    with suppress(UserError):
        return next((live for live in read_entries(lines, name) if live.sources), None)
    return None


def _with_translation(entry: Entry, theirs: Entry) -> list[str]:
    """The source's `entry`, with a person's notes and translation."""
    notes = [line for line in theirs.lines if _IS_NOTE(line)]
    notes += [line for line in entry.lines if _IS_NOTE(line) and line not in notes]
    if (
        theirs.sources != entry.sources
    ):  # It has gained, lost or changed its plural, so the forms may not fit.
        old = [line for line in theirs.lines if _IS_MESSAGE(line)] if any(theirs.targets) else []
        return [*notes, *_as_notes(old), *(line for line in entry.lines if not _IS_NOTE(line))]
    if entry.lines == theirs.lines:
        return entry.lines
    flags = ["fuzzy"] if "fuzzy" in theirs.flags else []
    flags += [flag for flag in entry.flags if flag != "fuzzy"]
    return [
        *notes,
        *filter(_IS_EXTRACTED, entry.lines),
        *([f"#, {', '.join(flags)}"] if flags else []),
        *filter(_IS_MESSAGE, theirs.lines),
    ]


def _emptied(entry: Entry) -> Entry:
    start = next(index for index, line in enumerate(entry.lines) if line.lstrip().startswith("msgstr"))
    keywords = [line.split()[0] for line in entry.lines[start:] if line.lstrip().startswith("msgstr")]
    lines = [*entry.lines[:start], *(f'{keyword} ""' for keyword in keywords)]
    return replace(entry, lines=lines, targets=("",) * len(keywords))


def _obsolete(entry: Entry) -> list[str]:
    lines = (line.strip() for line in entry.lines if not _IS_EXTRACTED(line))
    return [
        f"#~{line[1:]}" if line.startswith("#|") else line if line.startswith("#") else f"#~ {line}"
        for line in lines
        if line
    ]


def _as_notes(lines: list[str]) -> list[str]:
    return [line if _IS_NOTE(line) else f"# {line.strip()}" for line in lines if line.strip()]
