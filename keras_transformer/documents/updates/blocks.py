"""The three-way merge of a sequence of blocks, such as paragraphs, cues or the items of an array.

For each block we remember its source, the model's translation, and what the output holds. First the present
output is compared with that, which finds what people have edited, added and deleted. Then the new source is,
which finds what to translate anew. People's text follows its source block, wherever that moves.
"""

import html
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from keras_transformer.documents.report import Origin, Review, Text
from keras_transformer.documents.segments import Segment
from keras_transformer.documents.updates.pairing import Paragraph, partners

# A block's text in parts, which are merged one by one: the space before it, its opening syntax (a list's
# marker, a start tag, a cue's timing), and then one or more with its words, such as the cells of a row.
Parts = tuple[str, ...]

_SPACE = re.compile("[ \t\n]+")  # A no-break space is a typographer's choice, so it counts as text.
_AROUND_SYNTAX = re.compile(r" ?(?:/(?=>))?([<>|]) ?|(-{3,})")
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
    place: int | None = None  # among the source's blocks
    # The rest is not stored.
    present: int | None = None  # its place in the present output
    earlier_source: Parts | None = None

    @classmethod
    def from_record(cls, stored: list[Any]) -> "Unit":
        place, *versions = stored[:4]
        source, text, *machine = (None if parts is None else tuple(parts) for parts in versions)
        review = Review(stored[4]) if machine and stored[4] else None
        return cls(source, machine[0] if machine else text, text, review, place)

    def as_record(self) -> list[Any]:
        is_plain = self.text == self.machine and not self.review
        return [self.place, self.source, self.text, *([] if is_plain else [self.machine, self.review])]

    @property
    def is_edited(self) -> bool:
        """Whether a person has changed more than its spacing."""
        return _differ(self.text, self.machine, 1)


def merged(
    before: Sequence[Unit],
    present: Sequence[Block],
    sources: Sequence[Block],
    machine: Sequence[Block],
    moves: bool = True,
) -> list[Unit]:
    """The new output's units, in order. `machine` has the translation of each of the `sources`.

    Without `moves`, a block that a person has moved counts as deleted and added.
    """
    units = _with_edits(before, present, moves)
    known = [number for number, unit in enumerate(units) if unit.source is not None]
    known.sort(key=lambda number: (units[number].place is None, units[number].place))
    found, moved = partners(
        [_paragraph(units[number].source or ()) for number in known],
        [_paragraph(block.parts) for block in sources],
        moves=True,
        exact={index for index, number in enumerate(known) if units[number].review is Review.REMOVED},
    )
    updated = [
        _updated(units[known[found[place]]], source.parts, new.parts)
        if place in found
        else Unit(source.parts, new.parts, new.parts)
        for place, (source, new) in enumerate(zip(sources, machine, strict=True))
    ]
    places = {known[index]: place for place, index in found.items()}

    # What has no place in the source stays behind the block that it followed, or else before the next one.
    behind: dict[int, list[Unit]] = defaultdict(list)
    leading: list[Unit] = []
    homeless = leading
    for number, unit in enumerate(units):
        if unit.text is not None and number in places:
            homeless = behind[places[number]]
        elif unit.text is not None and unit.is_edited:
            homeless.append(replace(unit, review=Review.REMOVED if unit.source else None, place=None))
    staying = [
        places[number]
        for number, unit in enumerate(units)
        if number in places and places[number] not in moved and None not in (unit.text, unit.place)
    ]
    order = _order(staying, len(sources))
    first = next(iter(behind), 0)
    result = [] if sources else leading
    for place in order:
        result += [*(leading if place == first else []), replace(updated[place], place=place), *behind[place]]
    return result


def _order(staying: list[int], count: int) -> list[int]:
    """The source's places in the output's order. One that is new or has moved follows its predecessor."""
    stays = set(staying)
    run: list[int] = []
    runs: dict[int | None, list[int]] = {None: run}
    for place in range(count):
        if place in stays:
            runs[place] = run = []
        run.append(place)
    return [place for start in [None, *staying] for place in runs[start]]


def _with_edits(before: Sequence[Unit], present: Sequence[Block], moves: bool) -> list[Unit]:
    """The units with the text that the output has now, in its order, and then those that it lacks."""
    shown = [number for number, unit in enumerate(before) if unit.text is not None]
    found, _ = partners(
        [_paragraph(before[number].text or ()) for number in shown],
        [_paragraph(block.parts) for block in present],
        moves=moves,
    )
    units: list[Unit] = []
    for index, block in enumerate(present):
        added = Unit(None, None, block.parts, present=index)
        old = before[shown[found[index]]] if index in found else added
        unit = replace(old, text=block.parts, present=index)
        if old.review and "".join(block.parts[1:]) != "".join(
            (old.text or ())[1:]
        ):  # Any edit ends a review.
            unit = added if old.review is Review.REMOVED else replace(unit, review=None)
        units.append(unit)
    # Deleting a text whose source has changed asks for the model's translation, so such a unit is forgotten.
    left = {shown[index] for index in found.values()}
    return units + [
        Unit(unit.source, unit.machine, None, place=unit.place)
        for number, unit in enumerate(before)
        if number not in left and unit.source is not None and unit.review in (None, Review.RESTORED)
    ]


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
        machine = text = list(fresh)
    return Unit(source, tuple(machine), tuple(text), review, None, unit.present, unit.source)


class KeptBlocks:
    """The blocks of a merge that are not simply the model's."""

    def __init__(self, units: Sequence[Unit], sources: Sequence[Block]) -> None:
        self.texts: list[Text] = []
        self._words: dict[int, list[set[str]]] = defaultdict(list)  # those of each such source, by line
        line = sources[0].line if sources else 1
        for unit in units:
            line = line if unit.place is None else sources[unit.place].line
            is_own = _differ(unit.text, unit.machine, 2)
            if unit.text is not None and (unit.is_edited or unit.review):
                source, text = ("".join(parts[1:]).strip() for parts in (unit.source or (), unit.text))
                origin = Origin.PERSON if unit.is_edited else Origin.MODEL
                self.texts.append(Text(line, source, text, origin, review=unit.review))
            if is_own and unit.place is not None:
                whole = "".join(sources[unit.place].parts[1:])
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
    found, _ = partners(*([_outline(block.parts) for block in side] for side in (sources, machine)))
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
    """Without what a formatter changes: spacing, escapes, a row's outer bars, and the choice of a marker."""
    text = _SPACE.sub(" ", text).replace("_", "*").replace("\\", "")
    text = _AROUND_SYNTAX.sub(lambda match: match[1] or match[2][0], text).strip(" |")
    return re.sub(r"\A[-+](?= |\Z)", "*", text)
