"""What subtitles need after a merge: people's own times move with the source's, and cues count on."""

import re

from keras_transformer.documents.formats.subtitles import TIMING
from keras_transformer.documents.updates.blocks import Parts, Unit

_TIME = re.compile(r"(?:(\d{1,9}):)?(\d\d?):(\d\d?)([,.])(\d{3})")
_NUMBER = re.compile(r"\d+")


def cue_parts(block: str) -> Parts:
    """A cue's number counts as the space before it, since it changes whenever a cue is added above."""
    number = match[0] if (match := re.match(r"\d+[ \t]*\n", block)) else ""
    lines = block.removeprefix(number).split("\n")
    count = next((index for index, line in enumerate(lines[:2], 1) if TIMING.match(line)), 0)
    lead = "\n".join(lines[:count])
    return number, lead, block.removeprefix(number + lead)


def mend_cues(units: list[Unit]) -> None:
    """A cue that a person added moves as far as the one before it."""
    shifts = [_shift(unit) for unit in units]
    shift = next((one for one in shifts if one is not None), 0)
    numbers = [int(found[0]) for unit in units if unit.machine and (found := _NUMBER.search(unit.machine[0]))]
    number = min(numbers, default=1)
    for unit, own in zip(units, shifts, strict=True):
        shift = shift if own is None else own
        if unit.text is None:
            continue
        gap, timing, *words = unit.text
        if shift and (own is None or timing != (unit.machine or unit.text)[1]) and unit.present is not None:
            timing = _shifted(timing, shift)
        gap, count = _NUMBER.subn(str(number), gap)
        number += count
        unit.text = (gap, timing, *words)
        unit.machine = unit.machine and (gap, *unit.machine[1:])


def _shift(unit: Unit) -> int | None:
    """How many milliseconds later its source begins than it did."""
    old, new = (parts and _TIME.search(parts[1]) for parts in (unit.earlier_source, unit.source))
    return _milliseconds(new) - _milliseconds(old) if old and new else None


def _milliseconds(time: re.Match[str]) -> int:
    return ((int(time[1] or 0) * 60 + int(time[2])) * 60 + int(time[3])) * 1000 + int(time[5])


def _shifted(timing: str, shift: int) -> str:
    def later(time: re.Match[str]) -> str:
        seconds, milliseconds = divmod(max(_milliseconds(time) + shift, 0), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{time[4]}{milliseconds:03}"

    return _TIME.sub(later, timing)
