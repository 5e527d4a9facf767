"""Reusing what earlier runs have translated, so that unchanged source never reaches the model again."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_transformer.documents.outcomes import Outcome, approvals
from keras_transformer.documents.segments import Segment, visible
from keras_transformer.documents.updates.record import Record, digest
from keras_transformer.inference.requests import Request

_SEGMENTS = 256  # An interrupted run loses at most this many, or those with this many characters.
_CHARACTERS = 50_000

Asked = tuple[Segment, Request]  # The request gives the direction, the glossary and the memory.


class Earlier:
    """The translations in a record, for one file of one run. `model` names the model and its options."""

    def __init__(self, record: Record | None = None, model: str = "") -> None:
        self._record, self._model = record, model
        self.used: dict[str, Any] = {}  # what the record must keep for this file
        self.new = 0  # how many segments were not reused

    def outcomes(
        self,
        asked: Sequence[Asked],
        translate: Callable[[list[Asked]], list[Outcome]],
        done: Callable[[int], None],
    ) -> list[Outcome]:
        """Earlier outcomes, and for the rest those of `translate`. `done` hears how many there are so far."""
        keys = [_key(*one) for one in asked]
        found: dict[str, Outcome] = {}
        missing: dict[str, Asked] = {}
        for key, one in zip(keys, asked, strict=True):
            if key not in found and key not in missing:
                if outcome := self._stored(key, *one):
                    found[key] = outcome
                else:
                    missing[key] = one
        self.new += sum(key in missing for key in keys)
        batch: list[str] = []
        size = 0
        for number, key in enumerate(missing, 1):
            batch.append(key)
            size += len(visible(missing[key][0].content))
            if len(batch) == _SEGMENTS or size >= _CHARACTERS or number == len(missing):
                new = dict(zip(batch, translate([missing[key] for key in batch]), strict=True))
                self.remember([missing[key] for key in batch], [*new.values()])
                found |= new
                done(len(asked) - len(missing) + number)
                batch, size = [], 0
        return [found[key] for key in keys]

    def remember(self, asked: Sequence[Asked], outcomes: Sequence[Outcome]) -> None:
        if self._record is None:
            return
        new = {}
        for (segment, like), outcome in zip(asked, outcomes, strict=True):
            marks = [part for part in segment.content if not isinstance(part, str)]
            places = {mark: index for index, mark in enumerate(marks)}
            content = outcome.content and [
                part if isinstance(part, str) else places[part] for part in outcome.content
            ]
            score = outcome.score and round(outcome.score, 4)
            stored = [content, outcome.match, score, [*outcome.warnings], outcome.problem]
            stored += [_terms(segment, like), approvals(segment, like)]
            # Another model may succeed where this one has failed.
            new[_key(segment, like) + (self._model if content is None else "")] = stored
        self._keep(new)

    def approved(self, like: Request, source: str, context: str | None, target: str | None) -> str | None:
        """`target` is the memory's answer for a whole message. A run with no memory gets the last one's."""
        if self._record is None:
            return target
        key = digest(repr((like.direction.languages, source, context)))
        if like.memory is None:
            target = self._record.translations.get(key)
        if target is not None:
            self._keep({key: target})
        return target

    def _keep(self, translations: dict[str, Any]) -> None:
        assert self._record
        self.used |= translations
        known = self._record.translations
        self._record.remember({key: one for key, one in translations.items() if known.get(key) != one})

    def _stored(self, key: str, segment: Segment, like: Request) -> Outcome | None:
        known = self._record.translations if self._record else {}
        for own in key, key + self._model:
            if own not in known:
                continue
            content, match, score, warnings, problem, terms, approved = known[own]
            # What people have approved since outranks an earlier run. Leaving out a flag withdraws nothing.
            has_terms = {*_terms(segment, like)} <= {*terms}
            if has_terms and (like.memory is None or approvals(segment, like) == approved):
                self.used[own] = known[own]
                marks = [part for part in segment.content if not isinstance(part, str)]
                content = content and tuple(
                    part if isinstance(part, str) else marks[part] for part in content
                )
                return Outcome(content, match, score, tuple(warnings), problem)
        return None


def _key(segment: Segment, like: Request) -> str:
    return digest(repr((like.direction.languages, *segment._replace(line=0, key=()))))


def _terms(segment: Segment, like: Request) -> list[str]:
    return sorted("\t".join(term) for term in like.glossary.for_text(visible(segment.content)).terms)
