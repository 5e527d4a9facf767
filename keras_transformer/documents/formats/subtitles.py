"""SRT and WebVTT as documents to translate. Only the lines of cue text change.

The cues are found line by line here, because subtitle libraries renumber cues and drop comments.
"""

import html
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from keras_transformer.documents.formats.speaker_turns import (
    TAG,
    Cue,
    SpeakerTurn,
    group_by_sentence,
    read_turns,
)
from keras_transformer.documents.segments import (
    ENTITY,
    Anchor,
    Document,
    Inline,
    Marked,
    MarkTable,
    Segment,
    cut,
    has_letters,
    joined,
    self_contained,
    visible,
    wrap,
)
from keras_transformer.errors import UserError
from keras_transformer.languages.tags import Languages

_TIME = r"(?:(\d{1,9}):)?(\d\d?):(\d\d?)(?:[,.:](\d+))?"
TIMING = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
_BROKEN_TIMING = re.compile(r"\s*\d+:\d+:\d+[,.]\d|\s*\d[\d:,.\s]*+-++>")
_VTT_BLOCK = re.compile(r"WEBVTT|(NOTE|STYLE|REGION)(\s|$)")

_MAX_WRAPPED_LINES = 10
# How far a cut between two cues may move from its place in the source, as a fraction of the sentence. Without
# a limit, a change of word order could put nearly all the words into one cue, too many to read in its time.
_MAX_DRIFT = 0.2
_SPACE = re.compile(r"[ \0\t-\r\x1c-\x1e\x85\u2028\u2029]+")
_TAG_START = re.compile(r"<[A-Za-z/]|\{\\")


class SrtDocument(Document):
    """A subtitle file. A segment is one speaker's lines in one cue, or in several if a sentence runs on.

    An Anchor stands at each boundary between two cues.
    """

    _webvtt = False

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        self._lines = text.split("\n")
        cues, strays = _find_cues(self._lines, name, self._webvtt)
        self.skipped = [(index + 1, "it is in no cue, since it has no timing above it") for index in strays]
        self._marks = MarkTable()
        self._groups = list(group_by_sentence(read_turns(self._lines, cues, self._marks), self._marks))
        self.segments = [Segment(group[0].lines[0] + 1, self._content(group)) for group in self._groups]

    def fits(self, index: int, translation: Marked) -> bool:
        """SRT has no escapes, so a translation must not look like a tag or a timing. Nor may it be blank."""
        if not _SPACE.sub("", visible(translation)).strip():
            return False
        escape = self._escaper(self._groups[index])
        source, prose = escape(visible(self.segments[index].content)), escape(visible(translation))
        if TAG.search(prose) or len(_TAG_START.findall(prose)) > len(_TAG_START.findall(source)):
            return False
        return not any("-->" in text for text in self._texts(index, translation))

    def render(self, translations: Sequence[Marked | None]) -> str:
        lines: list[str] = []
        position = 0
        for index, translation in self.changes(translations).items():
            for turn, text in zip(self._groups[index], self._texts(index, translation), strict=True):
                lines += [*self._lines[position : turn.lines[0]], text]
                position = turn.lines[-1] + 1
        return "\n".join(lines + self._lines[position:])

    def _content(self, group: Sequence[SpeakerTurn]) -> Marked:
        parts = list(group[0].content)
        for turn in group[1:]:
            parts += [" ", self._marks.add(Anchor, ""), *turn.content]
        return joined(parts)

    def _texts(self, index: int, translation: Marked) -> list[str]:
        """The new text of each of a segment's turns."""
        group = self._groups[index]
        # Time stamps must rise, so Anchors keep their order wherever the translation has put them.
        anchors = (part for part in self.segments[index].content if isinstance(part, Anchor))
        parts = _tidied([next(anchors) if isinstance(part, Anchor) else part for part in translation])
        shares = _divide_among_cues(parts, group) if len(group) > 1 else [parts]
        escape = self._escaper(group)
        return [self._text(turn, share, escape) for turn, share in zip(group, shares, strict=True)]

    def _text(self, turn: SpeakerTurn, content: Marked, escape: Callable[[str], str]) -> str:
        lines = wrap([*turn.before, *content, *turn.after], min(turn.line_count, _MAX_WRAPPED_LINES))
        return "\n".join(
            "".join(escape(part) if isinstance(part, str) else self._marks[part] for part in line)
            for line in (self_contained(lines) if turn.tags_each_line else lines)
        )

    def _escaper(self, group: Sequence[SpeakerTurn]) -> Callable[[str], str]:
        """Some SRT files are written with entities. In the others, a player would show them as they are."""
        lines = (self._lines[index] for turn in group for index in turn.lines)
        return partial(html.escape, quote=False) if self._webvtt or any(map(ENTITY.search, lines)) else str


class WebVttDocument(SrtDocument):
    """WebVTT is SRT with a header, escapes and blocks that are no cues."""

    _webvtt = True


def _tidied(parts: Sequence[Inline]) -> Marked:
    """Replace line breaks, which could end the cue, with single spaces, and strip the outer space."""
    tidy = [_SPACE.sub(" ", part) if isinstance(part, str) else part for part in parts]
    for strip, order in ((str.lstrip, range(len(tidy))), (str.rstrip, range(len(tidy) - 1, -1, -1))):
        for index in order:
            if isinstance(part := tidy[index], str):
                tidy[index] = strip(part)
                if tidy[index]:
                    break
    return joined(tidy)


def _divide_among_cues(parts: Marked, group: Sequence[SpeakerTurn]) -> list[Marked]:
    """Divide a sentence among its cues. Each cut falls between two words, near the cue's Anchor."""
    length = len(visible(parts))
    offsets = accumulate(len(part) if isinstance(part, str) else 0 for part in parts)
    aligned = [offset for offset, part in zip(offsets, parts, strict=True) if isinstance(part, Anchor)]
    *ends, total = accumulate(len(visible(turn.content)) + 1 for turn in group)
    places = [
        min(max(offset, (end / total - _MAX_DRIFT) * length), (end / total + _MAX_DRIFT) * length)
        for offset, end in zip(aligned, ends, strict=True)
    ]
    shares = self_contained(cut(parts, places))
    # With fewer words than cues, the last word stays on the screen.
    return shares + [(visible(shares[-1]),)] * (len(group) - len(shares))


def _find_cues(lines: list[str], name: object, webvtt: bool) -> tuple[list[Cue], list[int]]:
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
            # An empty line ends a WebVTT cue only once it has text. Until then, text still belongs to it.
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
        elif not in_comment and has_letters(text):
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
