"""The access key of a label, as in _File, E&xit and ~Save. The model never sees it."""

import re
from collections.abc import Collection, Iterable, Sequence

from keras_transformer.documents.segments import Inline

_MAX_LABEL = 120  # characters; in a longer message, an ambiguous marker is not taken for a key

# One word with a marker before a letter. In Chinese and Japanese it is in brackets.
_MARKED_WORD = re.compile(
    r"(?<![^\s(>\"“'/\[-])([^\W\d_]*+)([_&]|~(?!\d))([^\W_]++)(?![\w;\\@=~]|/[a-z]+[/.]|\.\w|\(\))"
)
_NOT_A_WORD = r"\{\{[^{}\n]*+\}\}|\{[^{}\n]*+\}|[%$]\S*+|§.|\[/?\w+\]|\]\([^()]*\)|&#?\w+;"
_WORD_OR_CODE = re.compile(rf"{_NOT_A_WORD}|(?<!\S)(?=\S*[\\@]|\S*/\S*[/.]\w)\S+|(?P<word>[^\W_]+)")
_PLAIN_WORD = re.compile(r"\b_?([^\W\d_]+)\b")
_NO_LABEL = re.compile(r"%[a-z(\d]|\w\.$")  # A placeholder or a full stop suggests a report to the user.


class Markers(set[str]):
    """The markers of a catalogue's keys. Its `words` tell the key in fi_le from the name file_name."""

    words: Collection[str] = ()


def markers_of(texts: Iterable[str]) -> Markers:
    """Which of _, & and ~ a catalogue's messages clearly use to mark a key, as in _File."""
    texts = list(texts)
    matches = (match for text in texts for match in _MARKED_WORD.finditer(text))
    markers = Markers(match[2] for match in matches if not match[1] and match[3].istitle())
    if "_" in markers:
        markers.words = {word for text in texts for word in _PLAIN_WORD.findall(text.lower())}
    return markers


def find_key(prose: str, markers: Collection[str]) -> int | None:
    """Where the marker is. Names such as file_name and AT&T have none. `prose` has > in place of markup."""
    found = list(_MARKED_WORD.finditer(prose))
    if len(found) != 1:
        return None
    before, marker, after = found[0].groups()
    place = found[0].start(2)
    if (not before and after.istitle()) or (before and marker == "~"):
        return place
    first = re.search(r"[^\W\d_]|$", prose)[0]  # type: ignore[index]
    if len(prose) > _MAX_LABEL or "\n" in prose.strip():
        return None
    if not before:
        return place if marker in markers or (marker == "&" and first.isupper()) else None
    if not first.isupper() or not after.islower():
        return None
    if marker == "_" and _is_name(
        before, after, prose, markers.words if isinstance(markers, Markers) else ()
    ):
        return None
    return place if marker == "&" or marker in markers or (len(before) == 1 and before.isupper()) else None


def _is_name(before: str, after: str, prose: str, words: Collection[str]) -> bool:
    """Whether the parts around a _ make none of the `words`, and either are two or stand in no label."""
    if not before.islower() or min(len(before), len(after)) < 2 or before + after in words:
        return False
    return (before in words and after in words) or bool(_NO_LABEL.search(prose))


def with_key(parts: Sequence[Inline], marked_key: str) -> list[Inline]:
    """Mark the source's key in the translation, as an initial if possible, or else another letter."""
    marker, key = marked_key[0], marked_key[1]
    places = [
        (letter.lower() != key.lower(), not letter.isascii(), offset > match.start(), index, offset)
        for index, part in enumerate(parts)
        if isinstance(part, str)
        for match in _WORD_OR_CODE.finditer(part)
        if match["word"]
        for offset, letter in enumerate(match[0], match.start())
        # A script with capitals has a key for each letter.
        if letter.lower() == key.lower() or letter.lower() != letter.upper()
    ]
    if not places:  # other scripts append the key in brackets, as in 文件(_F)
        text = parts[-1] if isinstance(parts[-1], str) else ""
        kept = text.rstrip(".…:： \n")
        return [*parts[: len(parts) - bool(text)], f"{kept}({marker}{key.upper()}){text[len(kept) :]}"]
    *_, index, offset = min(places)
    text = str(parts[index])
    return [*parts[:index], text[:offset] + marker + text[offset:], *parts[index + 1 :]]
