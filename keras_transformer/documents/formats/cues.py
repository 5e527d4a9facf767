"""Finding the cues of an SRT or WebVTT file, by line: subtitle libraries renumber cues and drop comments."""

import re
from dataclasses import dataclass, field

from keras_transformer.errors import UserError

_TIME = r"(?:(\d{1,9}):)?(\d\d?):(\d\d?)(?:[,.:](\d+))?"
TIMING = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
_BROKEN_TIMING = re.compile(r"\s*\d+:\d+:\d+[,.]\d|\s*\d[\d:,.\s]*+-++>")
_VTT_BLOCK = re.compile(r"WEBVTT|(NOTE|STYLE|REGION)(\s|$)")


@dataclass
class Cue:
    """When a cue starts and ends, in seconds, and the indices of its lines of text."""

    start: float
    end: float
    lines: list[int] = field(default_factory=list)


def find_cues(lines: list[str], name: object, webvtt: bool) -> tuple[list[Cue], list[int]]:
    """The cues, and the indices of the lines that have words but belong to no cue, header or comment."""
    if webvtt and not next(filter(str.strip, lines), "").startswith("WEBVTT"):
        raise UserError(f"{name}, line 1: a WebVTT file starts with the line WEBVTT. Add it.")
    cues: list[Cue] = []
    strays = []
    in_cue = in_comment = False
    after_blank = True
    for index, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=False)):
        text = line.strip()
        if timing := TIMING.match(line):
            cues.append(Cue(_seconds(*timing.groups()[:4]), _seconds(*timing.groups()[4:])))
            in_cue, in_comment = True, False
        elif not text:
            # An empty line ends a WebVTT cue that has text. Other text after one can only be that cue's.
            if webvtt and not line:
                in_cue, in_comment = in_cue and not cues[-1].lines, False
        elif webvtt and after_blank and _VTT_BLOCK.match(text):
            in_cue, in_comment = False, True
        elif _is_cue_name(text, following, after_blank, webvtt) or (in_comment and not after_blank):
            in_cue = False
        elif _BROKEN_TIMING.match(line) and (after_blank or not in_cue):
            example = "00:00:01.000 --> 00:00:02.500" if webvtt else "00:00:01,000 --> 00:00:02,500"
            raise UserError(
                f"{name}, line {index + 1}: {text!r:.60} is not a valid timing. Write it like {example}."
            )
        elif in_cue:
            cues[-1].lines.append(index)
        elif not in_comment and any(map(str.isalpha, text)):
            strays.append(index)
        after_blank = not text
    if not cues and not webvtt and any(map(str.strip, lines)):
        raise UserError(f"{name} has no subtitle timings. If it is plain text, rename it to end in .txt.")
    return cues, strays


def _is_cue_name(text: str, following: str, after_blank: bool, webvtt: bool) -> bool:
    """Whether a line is a cue's number or, in WebVTT, its name, which may be any text without an arrow."""
    before_timing = bool(TIMING.match(following))
    if webvtt and after_blank and before_timing and "-->" not in text:
        return True
    return text.isdecimal() and (after_blank or before_timing)


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return int(hours or 0) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction or 0}")
