"""Tags in text that is not XML, such as cues and program messages, where they need not balance."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from keras_transformer.documents.segments import Anchor, Close, Inline, Open, Verbatim

_NAME = re.compile(r"<(/?)([A-Za-z][\w:-]*|\d+(?=>))[^<>]*(?<!/)>")


class Spellings:
    """Hands out marks, and remembers how the file spells each."""

    def __init__(self) -> None:
        self._text: dict[Inline, str] = {}

    def __getitem__(self, mark: Inline) -> str:
        return self._text[mark]

    def add(self, kind: Callable[[int], Anchor | Verbatim], text: str) -> Inline:
        mark = kind(len(self._text))
        self._text[mark] = text
        return mark

    def pair(self, tags: Mapping[int, str]) -> dict[int, Inline]:
        """An Open or Close for each of `tags`, by its position, that has a partner. Those always nest."""
        marks: dict[int, Inline] = {}
        for start, end in _partners(tags.items()):
            number = len(self._text)
            marks[start], marks[end] = Open(number), Close(number)
            self._text |= {marks[start]: tags[start], marks[end]: tags[end]}
        return marks


def _partners(tags: Iterable[tuple[int, str]]) -> Iterable[tuple[int, int]]:
    """An end tag closes the nearest start tag of its name. Those opened since then stay without a partner."""
    stack: list[tuple[str, int]] = []
    unclosed: Counter[str] = Counter()
    for position, tag in tags:
        if not (match := _NAME.fullmatch(tag)):
            continue
        name = match[2].lower()
        if not match[1]:
            stack.append((name, position))
            unclosed[name] += 1
            continue
        while unclosed[name]:
            other, start = stack.pop()
            unclosed[other] -= 1
            if other == name:
                yield start, position
                break
