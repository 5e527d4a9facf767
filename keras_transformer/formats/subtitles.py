"""SRT and WebVTT. Only the lines of cue text change: subtitle libraries renumber cues and drop comments."""

import re
from collections.abc import Sequence

from keras_transformer.errors import UserError
from keras_transformer.formats.markup import Segment, spaces_outside_markup

_MAX_WRAPPED_LINES = 10
_TIME = r"(?:\d+:)?\d\d?:\d\d?(?:[,.:]\d+)?"
TIMING = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
_BROKEN_TIMING = re.compile(r"\s*\d+:\d+:\d+[,.]\d|\s*\d[\d:,.\s]*-+>")
# After any tags: a dialogue dash, a note, a bracket, >> or a voice tag.
_NEW_SPEAKER = re.compile(r"\s*+(?:<[^<>]*+>|\{\\[^{}]*+\})*\s*+(?:[-–—♪♫\[(]|>>|<v[ .])")
_VTT_BLOCK = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_BARE_AMPERSAND = re.compile(r"&(?!#?\w+;)")


class Subtitles:
    """A subtitle file to translate. A segment is one speaker's lines in one cue, since sentences wrap."""

    def __init__(self, lines: list[str], name: object, webvtt: bool) -> None:
        self._lines, self._webvtt = lines, webvtt
        if webvtt and not next(filter(str.strip, lines), "").startswith("WEBVTT"):
            raise UserError(f"{name}, line 1: a WebVTT file starts with the line WEBVTT. Add it.")
        self._spans = self._find_spans(name)
        self.segments = [
            Segment(start + 1, (" ".join(line.strip() for line in lines[start:stop]),))
            for start, stop in self._spans
        ]

    def fits(self, index: int, translations: Sequence[str]) -> bool:
        return "-->" not in translations[0]

    def render(self, translations: Sequence[Sequence[str] | None]) -> list[str]:
        lines: list[str] = []
        position = 0
        for (start, stop), segment, texts in zip(self._spans, self.segments, translations, strict=True):
            if texts is not None and tuple(texts) != segment.texts:
                text = _BARE_AMPERSAND.sub("&amp;", texts[0]) if self._webvtt else texts[0]
                lines += self._lines[position:start] + _wrap(text, min(stop - start, _MAX_WRAPPED_LINES))
                position = stop
        return lines + self._lines[position:]

    def _find_spans(self, name: object) -> list[tuple[int, int]]:
        """For each segment, the index of its first line and of the line after its last."""
        spans: list[tuple[int, int]] = []
        in_cue = any_cue = False
        after_blank = True
        for index, (line, following) in enumerate(zip(self._lines, [*self._lines[1:], ""], strict=False)):
            text = line.strip()
            if TIMING.match(line):
                in_cue = any_cue = True
            elif _BROKEN_TIMING.match(line) and (after_blank or not in_cue):
                example = "00:00:01.000 --> 00:00:02.500" if self._webvtt else "00:00:01,000 --> 00:00:02,500"
                raise UserError(
                    f"{name}, line {index + 1}: {text!r:.60} is not a valid timing. Write it like {example}."
                )
            elif not text:
                # An empty line ends a WebVTT cue. In SRT, text after one can only belong to the cue above.
                in_cue = in_cue and not (self._webvtt and not line)
            elif self._is_label(text, following, after_blank):
                in_cue = False
            elif in_cue and spans and spans[-1][1] == index and not _NEW_SPEAKER.match(line):
                spans[-1] = spans[-1][0], index + 1
            elif in_cue:
                spans.append((index, index + 1))
            after_blank = not text
        if not any_cue and not self._webvtt and any(map(str.strip, self._lines)):
            raise UserError(f"{name} has no subtitle timings. If it is plain text, rename it to end in .txt.")
        return spans

    def _is_label(self, text: str, following: str, after_blank: bool) -> bool:
        """Whether a line is a cue's number or name, or opens a WebVTT comment."""
        if self._webvtt and after_blank and (_VTT_BLOCK.match(text) or TIMING.match(following)):
            return True
        return text.isdecimal() and (after_blank or bool(TIMING.match(following)))


def _wrap(text: str, count: int) -> list[str]:
    """`text` in up to `count` lines of about equal length."""
    lines = []
    while count > 1 and (spaces := spaces_outside_markup(text)):
        cut = min(spaces, key=lambda place: abs(place - len(text) / count))
        lines.append(text[:cut])
        text, count = text[cut + 1 :], count - 1
    return [*lines, text]
