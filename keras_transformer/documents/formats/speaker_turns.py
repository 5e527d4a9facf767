"""Who says what in subtitles: a cue's lines as speakers' turns, and the turns that make one sentence."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from keras_transformer.documents.formats.cues import Cue
from keras_transformer.documents.formats.loose_tags import Spellings
from keras_transformer.documents.formats.wrapping import visible
from keras_transformer.documents.segments import Anchor, Close, Inline, Marked, Open, joined

MAX_PAUSE = 1.5  # seconds between two cues of one sentence
MAX_JOINED = 8  # cues in one segment
_MAX_OVERLAP = 0.1  # seconds; cues that are shown together for longer are different speakers'

# Ruby text, a tag, a WebVTT time stamp, or an override such as {\an8}.
TAG = re.compile(r"(<rt>[^<>\n]*+</rt>|</?[A-Za-z][^<>\n]*+>|<\d[\d:.]*+>|\{\\[^{}\n]*+\})")
ENTITY = re.compile(r"&(?:[A-Za-z]\w{1,30}|#\d{1,7}|#[xX][\da-fA-F]{1,6});")

_ORNAMENT = r"(?:[\s♪♫•\u200e\u200f]|[-–—](?!\d)|>>++|(?:&gt;){2,}+|&(?:nbsp|lrm|rlm);)*+"
_ORNAMENTS = re.compile(_ORNAMENT)
_NAME = r"([^\W\d_][\w.'’-]*+(?: [\w#][\w.'’-]*+){0,2})(?: ?[(\[][^()\[\]]{1,30}[)\]])?:(?:\s++|$)"
_LABEL = re.compile(_NAME)
_NEW_SPEAKER = re.compile(r"[-–—](?!\d)|[♪♫\[(]|>>")
_VOICE = re.compile(r"<v[ .][^<>]*+>")
_SOUND = re.compile(r"[-–— ]*+[\[(][^\[\]()]*+[\])]")
_CLOSERS = "\"'”’“»«)]」』 "
_STOPS = tuple(".!?…。！？؟।♪♫")
_SENTENCE_END = re.compile(r"[.!?…؟।][\"'”’“»«)]?(?:\s|$)|[。！？]")
_ELLIPSES = ("...", "…")


@dataclass
class Turn:
    """One speaker's lines in one cue. The marks `before` and `after` the `content` stay where they are."""

    cue: Cue
    lines: list[int]
    text: str  # as a viewer reads it
    before: Marked
    content: Marked
    after: Marked
    height: int  # how many lines the content takes
    tags_each_line: bool  # a tag is closed at the end of a line, and opened again on the next
    alone: bool  # it is never joined to another turn
    voice: str


def read_turns(lines: list[str], cues: Sequence[Cue], spellings: Spellings) -> list[Turn]:
    """The turns that have words or numbers, in the file's order."""
    texts = {index: _as_read(lines[index]) for cue in cues for index in cue.lines}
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
                and _wraps(texts[index - 1], texts[index])
            ):
                groups[-1].append(index)
            else:
                groups.append([index])
        for group in groups:
            raw = "\n".join(lines[index].strip() for index in group)
            turn = _turn(cue, group, raw, " ".join(texts[index] for index in group), spellings)
            turn.alone = turn.alone or group[0] in rolling
            if any(map(str.isalnum, visible(turn.content))):
                turns.append(turn)
    return turns


def sentences(turns: Sequence[Turn], spellings: Spellings) -> Iterator[list[Turn]]:
    """The turns in groups that are translated as one, since a sentence runs from each into the next."""
    common = {word for turn in turns for word in re.findall(r"\w+", turn.text) if word.islower()}
    start = 0
    while start < len(turns):
        stop = start + 1
        while stop < len(turns) and _runs_on(turns[stop - 1], turns[stop], common):
            if stop - start == MAX_JOINED:  # cut at a comma, if there is one
                stop = max(range(start + 1, stop + 1), key=lambda end: (turns[end - 1].text[-1] == ",", end))
                break
            stop += 1
        group = list(turns[start:stop])
        if any(_SENTENCE_END.search(turn.text) for turn in group):
            for turn, following in pairwise(group):
                _set_ellipses_aside(turn, following, spellings)
            yield group
        else:  # without punctuation, as in automatic captions, nothing tells where a sentence ends
            yield from ([turn] for turn in group)
        start = stop


def _decoded(prose: str) -> str:
    return re.sub(r"[ \t\n\r]+", " ", ENTITY.sub(lambda entity: html.unescape(entity[0]), prose))


def _as_read(line: str) -> str:
    return _decoded(TAG.sub("", line)).strip().strip("\u200e\u200f")


def _starts_turn(text: str) -> bool:
    label = _LABEL.match(text)
    return bool(_NEW_SPEAKER.match(text) or (label and (label[1].isupper() or label[1].istitle())))


def _wraps(above: str, text: str) -> bool:
    """Whether a line goes on with what the line `above` it says."""
    if _starts_turn(text) or _SOUND.fullmatch(above):
        return False
    ending = above.rstrip(_CLOSERS).rpartition(" ")[2]
    # A capital after "Mr." or "U.S." starts no sentence.
    ended = ending.endswith(("!", "?")) or (
        ending.endswith(".") and ending[:-1].isalpha() and ending.islower()
    )
    return not (ended and text[:1].isupper())


def _runs_on(turn: Turn, following: Turn, common: set[str]) -> bool:
    """Whether a sentence runs from one cue into the next. `common` has the file's words in small letters."""
    if turn.cue is following.cue or turn.alone or following.alone:
        return False
    if not -_MAX_OVERLAP <= following.cue.start - turn.cue.end <= MAX_PAUSE:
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
    # A capital that is a name's goes on with the sentence, unless the cue before is a title or a sign.
    return first.lower() not in common and turn.text.rpartition(" ")[2].islower()


def _set_ellipses_aside(turn: Turn, following: Turn, spellings: Spellings) -> None:
    """Dots that only say that the sentence goes on stay at the cues' edges, unseen by the model."""
    last, first = turn.content[-1], following.content[0]
    if isinstance(last, str) and last.endswith(_ELLIPSES):
        kept = last.rstrip(".… ")
        turn.content = joined([*turn.content[:-1], kept])
        turn.after = (spellings.add(Anchor, last[len(kept) :]), *turn.after)
    if isinstance(first, str) and first.startswith(_ELLIPSES):
        kept = first.lstrip(".… ")
        following.content = joined([kept, *following.content[1:]])
        following.before = (*following.before, spellings.add(Anchor, first.removesuffix(kept)))


def _turn(cue: Cue, lines: list[int], raw: str, text: str, spellings: Spellings) -> Turn:
    parts = _parts(raw, spellings, labelled=not text.isupper())
    merged = _merge_lines(parts, spellings)
    start, stop = _content_span(merged)
    height = 1 + visible(merged).count("\n")
    content = joined([_decoded(part) if isinstance(part, str) else part for part in merged[start:stop]])
    # A time stamp, or a tag without a partner, must not move to another cue.
    alone = any(isinstance(part, Anchor) for part in content)
    voice = _VOICE.search(raw)
    return Turn(
        cue,
        lines,
        text,
        before=merged[:start],
        content=content,
        after=merged[stop:],
        height=height,
        tags_each_line=_count_opens(merged) < _count_opens(parts),
        alone=alone,
        voice=voice[0] if voice else "",
    )


def _count_opens(parts: Sequence[Inline]) -> int:
    return sum(isinstance(part, Open) for part in parts)


def _parts(raw: str, spellings: Spellings, labelled: bool) -> list[Inline]:
    """Prose and marks. Dashes, notes and a speaker's name in capitals, at the edges, are Anchors."""
    tokens = TAG.split(raw)  # tags are at the odd indices
    marks = spellings.pair({index: tokens[index] for index in range(1, len(tokens), 2)})
    heads, tails = {}, {}
    for index in range(0, len(tokens), 2):
        token = tokens[index]
        end = _ORNAMENTS.match(token).end()  # type: ignore[union-attr]
        if labelled and (label := _LABEL.match(token, end)) and label[1].isupper():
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
            parts.append(spellings.add(Anchor, head))
        if index % 2:
            parts.append(marks.get(index) or spellings.add(Anchor, token))
        elif token:
            parts.append(token)
        if tail := tails.get(index):
            parts.append(spellings.add(Anchor, tail))
    return parts


def _merge_lines(parts: Sequence[Inline], spellings: Spellings) -> Marked:
    """Make one span of a tag that is closed at the end of a line and opened again on the next."""
    merged: list[Inline] = []
    earlier: dict[int, int] = {}  # for a tag that is opened again, the id of the first
    for part in parts:
        if isinstance(part, Open) and merged[-1:] == ["\n"] and len(merged) > 1:
            closed = merged[-2]
            if isinstance(closed, Close) and spellings[Open(closed.id)] == spellings[part]:
                earlier[part.id] = closed.id
                del merged[-2]
                continue
        merged.append(Close(earlier.get(part.id, part.id)) if isinstance(part, Close) else part)
    return joined(merged)


def _content_span(parts: Marked) -> tuple[int, int]:
    """From the first prose to the last, and far enough out to hold both ends of any tag that is inside."""
    prose = [index for index, part in enumerate(parts) if isinstance(part, str)]
    if not prose:
        return 0, 0
    inside = {part.id for part in parts[prose[0] : prose[-1]] if isinstance(part, Open | Close)}
    ends = [index for index, part in enumerate(parts) if isinstance(part, Open | Close) and part.id in inside]
    return min(prose + ends), max(prose + ends) + 1
