"""SRT and WebVTT as documents to translate. Only the lines of cue text change."""

import html
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from keras_transformer.documents.formats.cues import TIMING, find_cues
from keras_transformer.documents.formats.loose_tags import Spellings
from keras_transformer.documents.formats.speaker_turns import ENTITY, TAG, Turn, read_turns, sentences
from keras_transformer.documents.formats.wrapping import cut, gaps_near, self_contained, visible, wrap
from keras_transformer.documents.segments import Anchor, Inline, Marked, Segment, joined
from keras_transformer.languages.tags import Languages

__all__ = ["TIMING", "Subtitles"]

_MAX_WRAPPED_LINES = 10
# How far a cue's end may stray from its share of the source, as a part of the sentence. Word order can put
# nearly all the words into one cue, which nobody could then read in its time.
_MAX_DRIFT = 0.2
_SPACE = re.compile(r"[ \0\t-\r\x1c-\x1e\x85\u2028\u2029]+")
_TAG_START = re.compile(r"<[A-Za-z/]|\{\\")


class Subtitles:
    """A segment is one speaker's lines in one cue, or in several if a sentence runs on.

    An Anchor stands at each boundary between two cues.
    """

    def __init__(self, text: str, name: object, languages: Languages | None, webvtt: bool) -> None:
        self._lines = text.split("\n")
        cues, strays = find_cues(self._lines, name, webvtt)
        self.skipped = [(index + 1, "it is in no cue, since it has no timing above it") for index in strays]
        self._spellings = Spellings()
        self._groups = list(sentences(read_turns(self._lines, cues, self._spellings), self._spellings))
        self._webvtt = webvtt
        self.segments: Sequence[Segment] = [
            Segment(group[0].lines[0] + 1, self._content(group)) for group in self._groups
        ]

    def fits(self, index: int, translation: Marked) -> bool:
        """Whether it has words, and none that would be read as a tag or a timing. SRT has no escapes."""
        if not _SPACE.sub("", visible(translation)).strip():
            return False
        escape = self._escaping(self._groups[index])
        source, prose = escape(visible(self.segments[index].content)), escape(visible(translation))
        if TAG.search(prose) or len(_TAG_START.findall(prose)) > len(_TAG_START.findall(source)):
            return False
        return not any("-->" in text for text in self._texts(index, translation))

    def render(self, translations: Sequence[Marked | None]) -> str:
        lines: list[str] = []
        position = 0
        for index, (segment, translation) in enumerate(zip(self.segments, translations, strict=True)):
            if translation is not None and translation != segment.content:
                for turn, text in zip(self._groups[index], self._texts(index, translation), strict=True):
                    lines += [*self._lines[position : turn.lines[0]], text]
                    position = turn.lines[-1] + 1
        return "\n".join(lines + self._lines[position:])

    def _content(self, group: Sequence[Turn]) -> Marked:
        parts = list(group[0].content)
        for turn in group[1:]:
            parts += [" ", self._spellings.add(Anchor, ""), *turn.content]
        return joined(parts)

    def _texts(self, index: int, translation: Marked) -> list[str]:
        """The new text of each of a segment's turns."""
        group = self._groups[index]
        # Time stamps must rise, so Anchors keep their order wherever the translation has put them.
        anchors = (part for part in self.segments[index].content if isinstance(part, Anchor))
        parts = _tidied([next(anchors) if isinstance(part, Anchor) else part for part in translation])
        shares = _share(parts, group) if len(group) > 1 else [parts]
        escape = self._escaping(group)
        return [self._text(turn, share, escape) for turn, share in zip(group, shares, strict=True)]

    def _text(self, turn: Turn, content: Marked, escape: Callable[[str], str]) -> str:
        lines = wrap([*turn.before, *content, *turn.after], min(turn.height, _MAX_WRAPPED_LINES))
        return "\n".join(
            "".join(escape(part) if isinstance(part, str) else self._spellings[part] for part in line)
            for line in (self_contained(lines) if turn.tags_each_line else lines)
        )

    def _escaping(self, group: Sequence[Turn]) -> Callable[[str], str]:
        """Some SRT files are written with entities. In the others, a player would show them as they are."""
        lines = (self._lines[index] for turn in group for index in turn.lines)
        return partial(html.escape, quote=False) if self._webvtt or any(map(ENTITY.search, lines)) else str


def _tidied(parts: Sequence[Inline]) -> Marked:
    """With single spaces for line breaks, which could end the cue, and with none at the edges."""
    tidy = [_SPACE.sub(" ", part) if isinstance(part, str) else part for part in parts]
    for strip, order in ((str.lstrip, range(len(tidy))), (str.rstrip, range(len(tidy) - 1, -1, -1))):
        for index in order:
            if isinstance(part := tidy[index], str):
                tidy[index] = strip(part)
                if tidy[index]:
                    break
    return joined(tidy)


def _share(parts: Marked, group: Sequence[Turn]) -> list[Marked]:
    """A sentence cut between words near its Anchors, so that each of its cues has some."""
    text = visible(parts)
    offsets = accumulate(len(part) if isinstance(part, str) else 0 for part in parts)
    aligned = [offset for offset, part in zip(offsets, parts, strict=True) if isinstance(part, Anchor)]
    *ends, total = accumulate(len(visible(turn.content)) + 1 for turn in group)
    places = [
        min(max(offset, (end / total - _MAX_DRIFT) * len(text)), (end / total + _MAX_DRIFT) * len(text))
        for offset, end in zip(aligned, ends, strict=True)
    ]
    shares = self_contained(cut(parts, gaps_near(text, places)))
    # With fewer words than cues, the last word stays on the screen.
    return shares + [(visible(shares[-1]),)] * (len(group) - len(shares))
