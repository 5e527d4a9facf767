"""The placeholders and addresses in a text, which its translation must repeat exactly."""

import re
from collections.abc import Iterable, Iterator

from keras_transformer.documents.markup.word_alignment import UNSPACED
from keras_transformer.documents.segments import OBJECT, Marked, Verbatim, visible
from keras_transformer.text.protection import PLACEHOLDER

_IN_ADDRESS = rf"[^\s<>\"()“”«»\u3000-\u303f\uff00-\uffef{UNSPACED}]"
_ADDRESS = rf"https?://(?:{_IN_ADDRESS}|\({_IN_ADDRESS}{{0,200}}\))+(?<=[\w/=)])"
# PLACEHOLDER is written for RE2, whose word boundaries are ASCII only. The lookahead keeps Python's matcher
# from backtracking over a long run of zeros.
_PLACEHOLDER = r"(?!%[-+#0']{9})(?:" + re.sub(r"\\[bB]", r"(?a:\g<0>)", PLACEHOLDER) + ")"
COPIED = re.compile(f"{_ADDRESS}|{_PLACEHOLDER}")
# A program fills these placeholders in order, so a translation must not swap them.
is_positional = re.compile(
    r"%(?![(%{<]|\d+\$|L?\d+$|[A-Z][A-Z\d_]+%?$).*|\{(?:[!:].*)?\}", re.DOTALL
).fullmatch

Copied = tuple[int, int, str | Verbatim]  # the start and end of something to copy, and the thing itself


def copied_spans(content: Marked) -> Iterator[Copied]:
    """Each thing that must be copied, in order, with its place in the `visible` text."""
    text, done = visible(content), 0
    length = 0
    for part in (*content, None):
        if isinstance(part, str):
            length += len(part)
        elif part is None or isinstance(part, Verbatim):
            # Search between the Verbatims, so that no placeholder includes one.
            yield from ((*match.span(), match[0]) for match in COPIED.finditer(text, done, length))
            if part is not None:
                yield length, length + len(OBJECT), part
                done = length = length + len(OBJECT)


def numbered(text: str) -> list[str]:
    """A text's placeholders, sorted and `with_numbers`."""
    found = with_numbers(COPIED.findall(text))
    return sorted(one for one in found if not one.startswith("http") and one != "%%")


def with_numbers(placeholders: Iterable[str]) -> Iterator[str]:
    """Those that are filled in order get their number: `%s` is `%1$s`."""
    number = 0
    for placeholder in placeholders:
        if is_positional(placeholder):
            number += 1
            own = f"%{number}$" if placeholder[0] == "%" else f"{{{number - 1}"
            placeholder = own + placeholder[1:]
        yield placeholder
