"""The three-way merge of a sequence of blocks, such as paragraphs, cues or the items of an array.

For each block we remember its source, the model's translation, and what the output holds. First the present
output is compared with that, which finds what people have edited, added and deleted. Then the new source is,
which finds what to translate anew. People's text follows its source block, wherever that moves.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from keras_transformer.documents.report import Origin, Review, Text
from keras_transformer.documents.segments import Segment
from keras_transformer.documents.updates.pairing import Paragraph, partners

# A block's text in parts, which are merged one by one: the space before it, its opening syntax (a list's
# marker, a start tag, a cue's timing), and then one or more with its words, such as the cells of a row.
Parts = tuple[str, ...]

_SPACE = re.compile("[ \t\n]+")  # A no-break space is a typographer's choice, so it counts as text.
_WORD = re.compile(r"[^\W_]+")


class Block(NamedTuple):
    """A block of a file."""

    line: int
    parts: Parts


@dataclass
class Unit:
    """What is known of one block of the output."""

    source: Parts | None  # None if a person added the block
    machine: Parts | None  # the translation that a person started from, or else the latest
    text: Parts | None  # None if a person deleted the block
    review: Review | None = None
    # These two are not stored. They are its places among the source's blocks and the present output's.
    fresh: int | None = None
    present: int | None = None

    @classmethod
    def from_record(cls, stored: list[Any]) -> "Unit":
        if len(stored) == 2:
            return cls(tuple(stored[0]), tuple(stored[1]), tuple(stored[1]))
        source, machine, text = (None if parts is None else tuple(parts) for parts in stored[:3])
        return cls(source, machine, text, stored[3] and Review(stored[3]))

    def as_record(self) -> list[Any]:
        if self.text == self.machine and not self.review:
            return [self.source, self.text]
        return [self.source, self.machine, self.text, self.review]

    @property
    def is_edited(self) -> bool:
        """Whether a person has changed more than its spacing."""
        return _differ(self.text, self.machine, 1)


def merged(
    before: Sequence[Unit], present: Sequence[Block], sources: Sequence[Block], machine: Sequence[Block]
) -> list[Unit]:
    """The new output's units, in order. `machine` has the translation of each of the `sources`."""
    units = _with_edits(before, present)
    known = [number for number, unit in enumerate(units) if unit.source is not None]
    found = partners(
        [_paragraph(units[number].source or ()) for number in known],
        [_paragraph(block.parts) for block in sources],
        moves=True,
        exact={place for place, number in enumerate(known) if units[number].review is Review.REMOVED},
    )
    places = {known[place]: index for index, place in found.items()}

    # What has no place in the source stays behind the block that it followed, or else before the next one.
    behind: dict[int, list[Unit]] = defaultdict(list)
    leading: list[Unit] = []
    homeless = leading
    for number, unit in enumerate(units):
        if number in places:
            homeless = behind[places[number]]
        elif unit.text is not None and unit.is_edited:
            homeless.append(replace(unit, review=Review.REMOVED if unit.source else None))
    first = next(iter(behind), 0)

    result = [] if sources else leading
    for index, (source, new) in enumerate(zip(sources, machine, strict=True)):
        unit = Unit(source.parts, new.parts, new.parts)
        if index in found:
            unit = _updated(units[known[found[index]]], source.parts, new.parts)
        result += [*(leading if index == first else []), replace(unit, fresh=index), *behind.get(index, [])]
    return result


def _with_edits(before: Sequence[Unit], present: Sequence[Block]) -> list[Unit]:
    """The units, with the text that the output has now."""
    shown = [number for number, unit in enumerate(before) if unit.text is not None]
    found = partners(
        [_paragraph(before[number].text or ()) for number in shown],
        [_paragraph(block.parts) for block in present],
    )
    units: list[Unit] = []
    done = 0
    for index, block in enumerate(present):
        if index not in found:
            units.append(Unit(None, None, block.parts, present=index))
            continue
        number = shown[found[index]]
        units += _deleted(before[done:number])
        unit, done = replace(before[number], text=block.parts, present=index), number + 1
        if unit.review and block.parts[1:] != (before[number].text or ())[1:]:  # Any edit ends a review.
            is_own = unit.review is Review.REMOVED
            unit = Unit(None, None, block.parts, present=index) if is_own else replace(unit, review=None)
        units.append(unit)
    return [*units, *_deleted(before[done:])]


def _deleted(units: Sequence[Unit]) -> Iterator[Unit]:
    """Deleting a text whose source has changed asks for the model's translation, so it is forgotten."""
    for unit in units:
        if unit.source is not None and unit.review in (None, Review.RESTORED):
            yield Unit(unit.source, unit.machine, None)


def _updated(unit: Unit, source: Parts, fresh: Parts) -> Unit:
    """`unit`, for a source that may have changed, and its translation."""
    assert unit.source is not None and unit.machine is not None
    if unit.text is None:
        if _differ(unit.source, source, 2):
            return Unit(source, fresh, fresh, Review.RESTORED)
        return Unit(source, fresh, None)
    versions = [unit.source, source, unit.machine, unit.text, fresh]
    if len(set(map(len, versions))) > 1:
        versions = [(*parts[:2], "".join(parts[2:])) for parts in versions]
    review = None if unit.review is Review.REMOVED else unit.review
    machine, text = [], []
    for number, (old_source, new_source, base, own, new) in enumerate(zip(*versions, strict=True)):
        is_rewrapped = number > 0 and _squeezed(own) == _squeezed(base)
        if own == base or (is_rewrapped and new != base):
            base = own = new
        elif number and not is_rewrapped and _squeezed(old_source) != _squeezed(new_source):
            review = Review.CHANGED
        machine.append(base)
        text.append(own)
    # Whole parts are stored where they are known, so that the next merge can tell the cells apart again.
    if "".join(text) == "".join(machine) == "".join(fresh):
        return Unit(source, fresh, fresh, review, present=unit.present)
    return Unit(source, tuple(machine), tuple(text), review, present=unit.present)


class KeptBlocks:
    """The blocks of a merge that are not simply the model's."""

    def __init__(self, units: Sequence[Unit], sources: Sequence[Block]) -> None:
        self.texts: list[Text] = []
        self._words: dict[int, list[set[str]]] = defaultdict(list)  # those of each such source, by line
        line = sources[0].line if sources else 1
        for unit in units:
            line = line if unit.fresh is None else sources[unit.fresh].line
            is_own = _differ(unit.text, unit.machine, 2)
            if unit.text is not None and (unit.is_edited or unit.review):
                source, text = ("".join(parts[1:]).strip() for parts in (unit.source or (), unit.text))
                origin = Origin.PERSON if unit.is_edited else Origin.MODEL
                self.texts.append(Text(line, source, text, origin, review=unit.review))
            if is_own and unit.fresh is not None:
                whole = "".join(sources[unit.fresh].parts[1:])
                words = set(_WORD.findall(f"{whole} {html.unescape(whole)}"))
                for covered in range(line, line + whole.count("\n") + 1):
                    self._words[covered].append(words)

    def covers(self, segment: Segment) -> bool:
        """Whether one of them replaces this segment. A line may hold many blocks, so words count too."""
        words = {word for part in segment.content if isinstance(part, str) for word in _WORD.findall(part)}
        return any(4 * len(words & own) >= 3 * len(words) for own in self._words.get(segment.line, ()))


def sources_of(machine: Sequence[Block], sources: Sequence[Block]) -> list[Block]:
    """The source of each translated block. One that seems to have none stands for its own source."""
    if len(machine) == len(sources):
        return list(sources)
    found = partners(*([_outline(block.parts) for block in side] for side in (sources, machine)))
    paired, line = [], 1
    for index, block in enumerate(machine):
        paired.append(sources[found[index]] if index in found else Block(line, block.parts))
        line = paired[-1].line
    return paired


def _outline(parts: Parts) -> Paragraph:
    """What a translation leaves as it is: the syntax, numbers and the ends of sentences."""
    kind = _paragraph(parts).kind
    return Paragraph(kind, kind + "".join(re.findall(r"[\d`\[<{|!?.:]", "".join(parts[2:]))))


def _paragraph(parts: Parts) -> Paragraph:
    kind = re.sub(r"[\d\s]", "", re.sub(r"(?s)(?<=\w)\s.*", "", parts[1]))
    return Paragraph(kind, _squeezed("".join(parts[2:])) or _squeezed(parts[1]))


def _differ(first: Parts | None, second: Parts | None, start: int) -> bool:
    """Whether two versions differ in more than spacing, from their part at `start` on."""
    if first is None or second is None:
        return first is not second
    return _squeezed("".join(first[start:])) != _squeezed("".join(second[start:]))


def _squeezed(text: str) -> str:
    return _SPACE.sub(" ", text).strip(" ")
