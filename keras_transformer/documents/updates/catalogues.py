"""Merging by key, for the formats that hold both languages: whose each message is, and which have gone stale.

People's translations go into the new source before it is translated. So only what is still missing is filled,
and the output's own header chooses the language and its plural forms.
"""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.report import Origin, Review, Text
from keras_transformer.documents.updates.merge import Key, Merge, Merged
from keras_transformer.errors import UserError
from keras_transformer.languages.tags import compatible


class Message(NamedTuple):
    """A PO entry or an XLIFF unit, as far as it is compared."""

    line: int
    source: str
    targets: tuple[str, ...]  # those that are not empty: plural forms, or sentences
    status: str  # A person who only approves a translation has made it their own.
    notes: frozenset[str]

    @property
    def translation(self) -> list[str]:
        return [*self.targets, self.status] if self.targets else []


class _Known(NamedTuple):
    """A message as the last run left it."""

    source: str | None  # None if the source had no such message
    translation: list[str]
    origin: str  # The origin is the source if that had a translation of its own.
    notes: list[str]  # the source's
    review: str | None


class CatalogueMerge(Merge):
    """A format gives `messages` and `combined`."""

    has_keys = True

    def __init__(self, source: DocumentFile, present: DocumentFile | None, state: Any) -> None:
        # This also refuses a file past the limits, before all of it is parsed.
        wanted, own = source.stated().target, present.stated().target if present else None
        if present and wanted and own and not compatible(wanted, own):
            raise UserError(f"{source.name} is for {wanted:.40}, but {present.name} is for {own:.40}.")
        self._known = {tuple(key): _Known(*stored) for key, stored in state or []}
        self._sources = self.messages(source)
        self._present = self.messages(present) if present else {}
        self._kept = {key for key in self._present if self._is_kept(key)}
        self._reviews = {key: review for key in self._kept if (review := self._review(key))}
        self.file, self._combined, self._lines = source, self._sources, list[tuple[int, int]]()
        self._is_in_place = present is not None and present.content == source.content
        if present is None:
            return
        # The model's earlier translations are made again, mostly from the record, so that a new term or
        # entry of the memory counts. These are in a source that is filled in place, or kept for their notes.
        given = self._sources | {key: self._present[key] for key in self._kept if key in self._sources}
        emptied = {key for key, one in given.items() if self._is_models(key, one)}
        self.file = self.combined(source, present, self._kept, emptied, self._reviews)
        self._combined = self.messages(self.file)
        self._lines = sorted((self._combined[key].line, one.line) for key, one in self._sources.items())

    def messages(self, file: DocumentFile) -> dict[Key, Message]:
        raise NotImplementedError

    def combined(
        self,
        source: DocumentFile,
        present: DocumentFile,
        kept: Collection[Key],
        emptied: Collection[Key],
        reviews: dict[Key, Review],
    ) -> DocumentFile:
        """The source, with the `kept` messages of the present output, and no translation for the `emptied`.

        Where the format cannot hold a stale translation as one, its review becomes SET_ASIDE.
        """
        raise NotImplementedError

    def line(self, line: int) -> int:
        index = bisect_right(self._lines, line, key=lambda pair: pair[0])
        return self._lines[index - 1][1] + line - self._lines[index - 1][0] if index else line

    def finish(self, fresh: bytes) -> Merged:
        final = self.messages(DocumentFile.read(self.file.kind, [fresh], self.file.name))
        origins = {key: self._origin(key, message) for key, message in final.items()}
        texts = [self._text(key, origins) for key in self._kept]
        texts += [
            Text(message.line, message.source, "\n".join(message.targets), Origin.PERSON)
            for key, message in self._sources.items()
            if key not in self._kept and origins.get(key) is Origin.SOURCE
        ]
        state = []
        for key, message in final.items():
            source, review = self._sources.get(key), self._reviews.get(key)
            review = None if review is Review.SET_ASIDE else review
            notes = sorted(source.notes) if source else []
            if self._is_in_place:  # Then the source's notes may be a translator's.
                notes = self._known[key].notes if key in self._known else []
            state.append(
                [key, _Known(source and source.source, message.translation, origins[key], notes, review)]
            )
        return Merged(fresh, state, [text for text in texts if text])

    def _is_models(self, key: Key, message: Message) -> bool:
        known = self._known.get(key)
        return bool(known and (known.origin, known.translation) == (Origin.MODEL, message.translation))

    def _own_notes(self, key: Key) -> frozenset[str]:
        """The notes that people have added to the output."""
        present, source, known = self._present.get(key), self._sources.get(key), self._known.get(key)
        if present is None:
            return frozenset()
        return present.notes.difference(known.notes if known else (), source.notes if source else ())

    def _is_kept(self, key: Key) -> bool:
        present, source, known = self._present[key], self._sources.get(key), self._known.get(key)
        if self._own_notes(key):
            return True
        if not present.targets or self._is_models(key, present):
            return False
        # A translation that was the source's own follows the source, unless it would be lost that way.
        is_sources = known and (known.origin, known.translation) == (Origin.SOURCE, present.translation)
        return not (is_sources and source and source.targets)

    def _review(self, key: Key) -> Review | None:
        present, source, known = self._present[key], self._sources.get(key), self._known.get(key)
        if not present.targets or (source and self._is_models(key, present)):
            return None
        earlier = Review(known.review) if known and known.review else None
        earlier = earlier if known and known.translation == present.translation else None
        if source is None:
            return Review.REMOVED if earlier or not known or known.source is not None else None
        is_unchanged = known is None or known.translation == present.translation
        was_for = known.source if known and known.source is not None and is_unchanged else present.source
        if was_for != source.source:
            return Review.CHANGED
        return earlier if earlier is Review.CHANGED else None

    def _origin(self, key: Key, final: Message) -> Origin:
        source, given = self._sources.get(key), self._combined.get(key)
        if source is None or given is None:
            return Origin.PERSON
        if {*given.targets}.isdisjoint(final.targets):
            return Origin.MODEL
        return Origin.SOURCE if key not in self._kept and given.targets == source.targets else Origin.PERSON

    def _text(self, key: Key, origins: Mapping[Key, Origin]) -> Text | None:
        present, source, review = self._present[key], self._sources.get(key), self._reviews.get(key)
        if not present.targets or not (review or origins.get(key) is Origin.PERSON):
            return None
        line, text = (source.line if source else 0), "\n".join(present.targets)
        return Text(line, (source or present).source, text, Origin.PERSON, review=review)
