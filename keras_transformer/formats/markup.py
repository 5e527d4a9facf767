"""Translating text that holds placeholders and tags, which models readily mangle.

Markup at the edges of a text never reaches the model. For the rest, each of `_STRATEGIES` is tried in turn,
and the first result that has all its markup is kept.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

Translate = Callable[[list[str]], list[str]]

_PRINTF = r"%(?:\(\w+\)|\d+\$)?[-+#0']*+(?:\d+|\*)?(?:\.(?:\d+|\*))?(?:hh|ll|[hlLqjzt])?[a-zA-Z@]"
_PLACEHOLDER = "|".join(
    [
        r"%%",
        rf"(?<!\d){_PRINTF}",  # not the sign in "50%off"
        r"(?<!\d)%L?\d+",  # Qt
        r"\{\{[^{}]{0,200}\}\}",
        r"[$%]?\{[\w.\[\]]*(?:![rsa])?(?:[:,][^{}]{0,200})?\}",
        r"\$[A-Za-z_]\w*",
        r"https?://[^\s<>\"]*[\w/]",
    ]
)
_TAG = "|".join(
    [
        r"</?[A-Za-z][^<>]{0,2000}>",
        r"</?\d[\d:.]*/?>",  # WebVTT's time stamps, and numbered tags
        r"\{\\[^{}]{0,200}\}",  # {\an8} in subtitles
        r"&(?:[a-zA-Z]\w{1,30}|#\d+|#x[\da-fA-F]+);",
    ]
)
_MARKUP = re.compile(f"({_TAG}|{_PLACEHOLDER})")
_IS_TAG = re.compile(_TAG).fullmatch
# Filled in the order in which they stand, so a translation must not swap them.
_IS_POSITIONAL = re.compile(r"%(?![(%]|\d+\$|L?\d+$|\{).*|\{(?:[!:].*)?\}").fullmatch
_BREAK = re.compile(r"([\t\n\r]+)")
_ORNAMENT = " -–—♪♫•"  # dialogue dashes, notes and bullets


class Segment(NamedTuple):
    """Texts of a document that are translated together or not at all, such as a singular and its plural."""

    line: int
    texts: tuple[str, ...]


class Rendering(NamedTuple):
    """A translation with its markup in place."""

    text: str
    inputs: tuple[str, ...]  # what the model was given for it


class _Plan(NamedTuple):
    """One way to translate a line: cut into pieces, of which some go to the model and the rest are kept."""

    pieces: list[str]
    places: list[int]  # the indices of those that go to the model
    stand_ins: dict[str, str]  # the placeholder that each number stands for


def translate_marked(texts: Sequence[str], translate: Translate) -> list[Rendering | None]:
    """Each text translated with its markup, line breaks and outer space; None if markup was lost."""
    parts = [_BREAK.split(text) for text in texts]
    lines = list(dict.fromkeys(itertools.chain.from_iterable(parts)))
    done: dict[str, Rendering] = {}  # the lines that have kept their markup
    known: dict[str, str] = {}  # the model's answers so far
    for strategy in _STRATEGIES:
        plans = {line: strategy(_MARKUP.split(line)) for line in lines if line not in done}
        wanted = (plan.pieces[place] for plan in plans.values() for place in plan.places)
        if new := [text for text in dict.fromkeys(wanted) if text not in known]:
            known.update(zip(new, translate(new), strict=True))
        for line, plan in plans.items():
            rendering = _assemble(plan, known)
            if rendering and _intact(line, rendering.text):
                done[line] = rendering
    return [
        Rendering("".join(done[line].text for line in own), sum((done[line].inputs for line in own), ()))
        if all(line in done for line in own)
        else None
        for own in parts
    ]


def spaces_outside_markup(text: str) -> list[int]:
    """The indices of the single spaces at which `text` can be wrapped without breaking a tag."""
    masked = _MARKUP.sub(lambda match: "_" * len(match[0]), text)
    return [match.start() for match in re.finditer("(?<=[^ ]) (?=[^ ])", masked)]


# Each strategy takes a line split into text, markup, text, ..., text, so markup is at the odd indices.


def _as_written(parts: list[str]) -> _Plan:
    """The whole line at once, with only the tags at its edges held back."""
    return _plan([parts], [], _IS_TAG)


def _with_numbers(parts: list[str]) -> _Plan:
    """Numbers in place of placeholders: a model that has never seen a placeholder still copies numbers."""
    line = "".join(parts)
    candidates = (str(number) for number in itertools.count(12) if str(number) not in line)
    parts, stand_ins = list(parts), {}
    for place in range(1, len(parts), 2):
        if not _IS_TAG(parts[place]):
            number = next(candidates)
            stand_ins[number], parts[place] = parts[place], number
    pieces, places, _ = _between_tags(parts)
    return _Plan(pieces, places, stand_ins)


def _between_tags(parts: list[str], held_back: Callable[[str], object] = _IS_TAG) -> _Plan:
    """The stretches between tags one by one: clumsier, but no tag can be lost."""
    stretches, tags = [[parts[0]]], []
    for markup, text in zip(parts[1::2], parts[2::2], strict=True):
        if _IS_TAG(markup):
            stretches.append([text])
            tags.append(markup)
        else:
            stretches[-1] += [markup, text]
    return _plan(stretches, tags, held_back)


def _edges_outside(parts: list[str]) -> _Plan:
    """Between tags, also holding back a placeholder that opens or closes a stretch, as in `Error: %s`."""
    return _between_tags(parts, held_back=lambda markup: True)


_STRATEGIES = (_as_written, _with_numbers, _edges_outside)


def _plan(stretches: list[list[str]], tags: list[str], held_back: Callable[[str], object]) -> _Plan:
    """Send each stretch to the model, less ornaments and the markup at its edges that is `held_back`."""
    pieces: list[str] = []
    places = []
    for parts, tag in zip(stretches, [*tags, ""], strict=True):
        worded = [place for place in range(0, len(parts), 2) if any(map(str.isalpha, parts[place]))]
        if not worded:
            pieces += [*parts, tag]
            continue
        first, last = worded[0], worded[-1]
        while first and not held_back(parts[first - 1]):
            first -= 2
        while last < len(parts) - 1 and not held_back(parts[last + 1]):
            last += 2
        middle = "".join(parts[first : last + 1])
        core = middle.strip().rstrip(" ♪♫")
        if not re.match(r"-[\d-]", core):  # a minus sign or a command's option
            core = core.lstrip(_ORNAMENT)
        before, _, after = middle.partition(core)
        places.append(len(pieces) + 1)
        pieces += ["".join(parts[:first]) + before, core, after + "".join(parts[last + 1 :]) + tag]
    return _Plan(pieces, places, {})


def _assemble(plan: _Plan, known: dict[str, str]) -> Rendering | None:
    """Join a plan's pieces, translated as `known` says. None if the model gave nothing for one."""
    pieces = list(plan.pieces)
    for place in plan.places:
        pieces[place] = known[pieces[place]].strip()
        if not pieces[place]:
            return None
    text = "".join(pieces)
    if plan.stand_ins:
        text = re.sub(r"\d+", lambda number: plan.stand_ins.get(number[0], number[0]), text)
    return Rendering(text, tuple(plan.pieces[place] for place in plan.places))


def _intact(source: str, translation: str) -> bool:
    """Whether the translation has the source's markup, and in the same order where that matters."""
    before, after = _MARKUP.split(source), _MARKUP.split(translation)
    if sorted(before[1::2]) != sorted(after[1::2]):
        return False
    for ordered in (_IS_TAG, _IS_POSITIONAL):
        if list(filter(ordered, before[1::2])) != list(filter(ordered, after[1::2])):
            return False
    # In a format string, a stray sign is an error at run time.
    old, new = "".join(before[::2]), "".join(after[::2])
    return len(before) == 1 or all(new.count(sign) <= old.count(sign) for sign in "%{}<>")
