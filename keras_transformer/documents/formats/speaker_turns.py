"""Who says what in subtitles: a cue's lines as speakers' turns, and the turns that make one sentence."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from keras_transformer.documents.segments import (
    Anchor,
    Close,
    Inline,
    Marked,
    MarkTable,
    Open,
    decode_entities,
    joined,
    visible,
)

_MAX_PAUSE = 1.5  # seconds between two cues of one sentence
_MAX_JOINED = 8  # cues in one segment
_MAX_OVERLAP = 0.1  # seconds; cues that are shown together for longer are different speakers'

# Ruby text, a tag, a WebVTT time stamp, or an override such as {\an8}.
TAG = re.compile(r"(<rt>[^<>\n]*+</rt>|</?[A-Za-z][^<>\n]*+>|<\d[\d:.]*+>|\{\\[^{}\n]*+\})")

# Dashes, music notes, bullets and marks of direction that may lead a line, and are not translated.
_LEADING_SIGNS = re.compile(r"(?:[\s♪♫•\u200e\u200f]|[-–—](?!\d)|>>++|(?:&gt;){2,}+|&(?:nbsp|lrm|rlm);)*+")
_SPEAKER_LABEL = re.compile(  # as in "MARY (whispering): "
    r"([^\W\d_][\w.'’-]*+(?: [\w#][\w.'’-]*+){0,2})(?: ?[(\[][^()\[\]]{1,30}[)\]])?:(?:\s++|$)"
)
_NEW_SPEAKER = re.compile(r"[-–—](?!\d)|[♪♫\[(]|>>")
_VOICE = re.compile(r"<v[ .][^<>]*+>")
_SOUND = re.compile(r"[-–— ]*+[\[(][^\[\]()]*+[\])]")
_CLOSERS = "\"'”’“»«)]」』 "
_STOPS = tuple(".!?…。！？؟।♪♫")
_SENTENCE_END = re.compile(r"[.!?…؟।][\"'”’“»«)]?(?:\s|$)|[。！？]")
_ELLIPSES = ("...", "…")
# English words that no sentence ends with, and ones that have a capital only at the start of a sentence.
_LEADS_ON = re.compile(
    "a|an|the|and|but|or|nor|that|if|when|while|because|since|until|unless|although|though|whether|than|as|"
    "which|who|whom|what|where|how|why|before|after|of|my|your|our|their|think|thought|said|guess|hope|wish"
)
_TOLD = re.compile(r"\b(?:told|tell|promised?) (?:you|him|her|them)$")
_NO_NAME = re.compile(
    "I|We|You|He|She|It|They|The|A|An|This|That|These|Those|There|Here|My|Your|His|Her|Our|Their|And|But|So|"
    "Then|Now|What|Who|Where|When|Why|How|Yes|No|Oh|Well|Let|Do|Don|Is|Are|Can|Please"
)


@dataclass
class Cue:
    """One subtitle: its start and end in seconds, and the indices of its lines of text."""

    start: float
    end: float
    lines: list[int] = field(default_factory=list)


@dataclass
class SpeakerTurn:
    """One speaker's lines in one cue. The marks `before` and `after` the `content` stay where they are."""

    cue: Cue
    lines: list[int]
    text: str  # as a viewer reads it
    before: Marked
    content: Marked
    after: Marked
    line_count: int  # how many lines the content takes
    tags_each_line: bool  # a tag is closed at the end of a line, and opened again on the next
    stands_alone: bool  # it is never joined to another turn
    voice: str  # WebVTT's <v Name> tag, or empty


def read_turns(lines: list[str], cues: Sequence[Cue], marks: MarkTable) -> list[SpeakerTurn]:
    """The turns that have words or numbers, in the file's order."""
    texts = {index: _displayed(lines[index]) for cue in cues for index in cue.lines}
    # Rolling captions repeat a cue's last line at the top of the next. Both must get the same translation.
    rolling: set[int] = set()
    for cue, following in pairwise(cues):
        if cue.lines and following.lines and texts[cue.lines[-1]] == texts[following.lines[0]]:
            rolling |= {cue.lines[-1], following.lines[0]}
    turns = []
    for cue in cues:
        groups: list[list[int]] = []
        for index in cue.lines:
            if (
                groups
                and groups[-1][-1] == index - 1
                and rolling.isdisjoint((index - 1, index))
                and not _VOICE.search(lines[index])
                and _continues_turn(texts[index - 1], texts[index])
            ):
                groups[-1].append(index)
            else:
                groups.append([index])
        for group in groups:
            raw = "\n".join(lines[index].strip() for index in group)
            turn = _parse_turn(cue, group, raw, " ".join(texts[index] for index in group), marks)
            turn.stands_alone = turn.stands_alone or group[0] in rolling
            if any(map(str.isalnum, visible(turn.content))):
                turns.append(turn)
    return turns


def group_by_sentence(turns: Sequence[SpeakerTurn], marks: MarkTable) -> Iterator[list[SpeakerTurn]]:
    """Group the turns that are translated together, because a sentence runs from each into the next."""
    common = {word for turn in turns for word in re.findall(r"\w+", turn.text) if word.islower()}
    start = 0
    while start < len(turns):
        stop = start + 1
        while stop < len(turns) and _continues_sentence(turns[stop - 1], turns[stop], common):
            if stop - start == _MAX_JOINED:  # cut at a comma, if there is one
                stop = max(range(start + 1, stop + 1), key=lambda end: (turns[end - 1].text[-1] == ",", end))
                break
            stop += 1
        group = list(turns[start:stop])
        if any(_SENTENCE_END.search(turn.text) for turn in group):
            for turn, following in pairwise(group):
                _set_ellipses_aside(turn, following, marks)
            yield group
        else:  # without punctuation, as in automatic captions, nothing tells where a sentence ends
            yield from ([turn] for turn in group)
        start = stop


def _decoded(prose: str) -> str:
    return re.sub(r"[ \t\n\r]+", " ", decode_entities(prose))


def _displayed(line: str) -> str:
    return _decoded(TAG.sub("", line)).strip().strip("\u200e\u200f")


def _starts_turn(text: str) -> bool:
    label = _SPEAKER_LABEL.match(text)
    return bool(_NEW_SPEAKER.match(text) or (label and (label[1].isupper() or label[1].istitle())))


def _continues_turn(above: str, text: str) -> bool:
    """Whether a line of a cue continues the turn of the line `above` it."""
    if _starts_turn(text) or _SOUND.fullmatch(above):
        return False
    ending = above.rstrip(_CLOSERS).rpartition(" ")[2]
    # A capital after "Mr." or "U.S." starts no sentence.
    ended = ending.endswith(("!", "?")) or (
        ending.endswith(".") and ending[:-1].isalpha() and ending.islower()
    )
    return not (ended and text[:1].isupper())


def _continues_sentence(turn: SpeakerTurn, following: SpeakerTurn, common: set[str]) -> bool:
    """Whether a sentence runs from one cue into the next. `common` has the file's lower-case words."""
    if turn.cue is following.cue or turn.stands_alone or following.stands_alone:
        return False
    if not -_MAX_OVERLAP <= following.cue.start - turn.cue.end <= _MAX_PAUSE:
        return False
    if _starts_turn(following.text) or following.voice not in ("", turn.voice) or _SOUND.fullmatch(turn.text):
        return False
    if turn.text.endswith(_ELLIPSES):
        return following.text.startswith(_ELLIPSES) or following.text[0].islower()
    if turn.text.rstrip(_CLOSERS).endswith((*_STOPS, "-", "–", "—")):
        return False
    first = re.search(r"\w+|$", following.text)[0]  # type: ignore[index]
    if not first[:1].isupper() or turn.text.endswith(","):
        return True
    if turn.text.isupper() or following.text.isupper():
        return turn.text.isupper() and following.text.isupper()
    last = turn.text.rpartition(" ")[2]
    if first == "I":  # It has its capital anywhere, so only the word before it can tell.
        return bool(_LEADS_ON.fullmatch(last) or _TOLD.search(turn.text))
    # A capitalised name continues the sentence, unless the cue before is a title or the text of a sign.
    return first.lower() not in common and not _NO_NAME.fullmatch(first) and last.islower()


def _set_ellipses_aside(turn: SpeakerTurn, following: SpeakerTurn, marks: MarkTable) -> None:
    """Keep an ellipsis between two cues of one sentence at their edges, so that the model never sees it."""
    last, first = turn.content[-1], following.content[0]
    if isinstance(last, str) and last.endswith(_ELLIPSES):
        kept = last.rstrip(".… ")
        turn.content = joined([*turn.content[:-1], kept])
        turn.after = (marks.add(Anchor, last[len(kept) :]), *turn.after)
    if isinstance(first, str) and first.startswith(_ELLIPSES):
        kept = first.lstrip(".… ")
        following.content = joined([kept, *following.content[1:]])
        following.before = (*following.before, marks.add(Anchor, first.removesuffix(kept)))


def _parse_turn(cue: Cue, lines: list[int], raw: str, text: str, marks: MarkTable) -> SpeakerTurn:
    parts = _parse_marks(raw, marks, labelled=not text.isupper())
    merged = _merge_lines(parts, marks)
    start, stop = _content_span(merged)
    content = joined([_decoded(part) if isinstance(part, str) else part for part in merged[start:stop]])
    voice = _VOICE.search(raw)
    return SpeakerTurn(
        cue,
        lines,
        text,
        before=merged[:start],
        content=content,
        after=merged[stop:],
        line_count=1 + visible(merged).count("\n"),
        tags_each_line=_count_opens(merged) < _count_opens(parts),
        # A time stamp, or a tag without a partner, must not move to another cue.
        stands_alone=any(isinstance(part, Anchor) for part in content),
        voice=voice[0] if voice else "",
    )


def _count_opens(parts: Sequence[Inline]) -> int:
    return sum(isinstance(part, Open) for part in parts)


def _parse_marks(raw: str, marks: MarkTable, labelled: bool) -> list[Inline]:
    """Parse a turn into prose and marks. Dashes, notes and a speaker's label at its edges become Anchors."""
    tokens = TAG.split(raw)  # tags are at the odd indices
    paired = marks.pair({index: tokens[index] for index in range(1, len(tokens), 2)})
    heads, tails = {}, {}
    for index in range(0, len(tokens), 2):
        token = tokens[index]
        end = _LEADING_SIGNS.match(token).end()  # type: ignore[union-attr]
        if labelled and (label := _SPEAKER_LABEL.match(token, end)) and label[1].isupper():
            end, labelled = label.end(), False
        heads[index], tokens[index] = token[:end], token[end:]
        if tokens[index]:
            break
    for index in range(len(tokens) - 1, -1, -2):
        kept = tokens[index].rstrip(" \t\n♪♫")
        tokens[index], tails[index] = kept, tokens[index][len(kept) :]
        if kept:
            break
    parts: list[Inline] = []
    for index, token in enumerate(tokens):
        if head := heads.get(index):
            parts.append(marks.add(Anchor, head))
        if index % 2:
            parts.append(paired.get(index) or marks.add(Anchor, token))
        elif token:
            parts.append(token)
        if tail := tails.get(index):
            parts.append(marks.add(Anchor, tail))
    return parts


def _merge_lines(parts: Sequence[Inline], marks: MarkTable) -> Marked:
    """Make one span of a tag that is closed at the end of a line and opened again on the next."""
    merged: list[Inline] = []
    earlier: dict[int, int] = {}  # for a tag that is opened again, the id of the first
    for part in parts:
        if isinstance(part, Open) and merged[-1:] == ["\n"] and len(merged) > 1:
            closed = merged[-2]
            if isinstance(closed, Close) and marks[Open(closed.id)] == marks[part]:
                earlier[part.id] = closed.id
                del merged[-2]
                continue
        merged.append(Close(earlier.get(part.id, part.id)) if isinstance(part, Close) else part)
    return joined(merged)


def _content_span(parts: Marked) -> tuple[int, int]:
    """The slice from the first prose to the last, widened to hold both ends of any tag inside it."""
    prose = [index for index, part in enumerate(parts) if isinstance(part, str)]
    if not prose:
        return 0, 0
    inside = {part.id for part in parts[prose[0] : prose[-1]] if isinstance(part, Open | Close)}
    ends = [index for index, part in enumerate(parts) if isinstance(part, Open | Close) and part.id in inside]
    return min(prose + ends), max(prose + ends) + 1
