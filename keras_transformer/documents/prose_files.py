"""Which files of a folder are recognisably prose. A repository's code, settings and dependencies are not."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from keras_transformer.documents.file import KINDS, PLAIN
from keras_transformer.files.reading import preview
from keras_transformer.languages.tags import ending_language, primary

_DEPENDENCIES = re.compile(
    r"node_modules|bower_components|vendor|_vendor|third[_-]party|site-packages|__pycache__|.*\.(?:egg|dist)-info"
)
# A folder with one of these in it is another repository or an environment.
_OWN_PROJECT = (".git", "pyvenv.cfg", "conda-meta", "theme.toml")
# A licence holds only in its own words.
_LEGAL = re.compile(r"(?:UN)?LICEN[CS]E|COPYING|COPYRIGHT|NOTICE|PATENTS|THIRD.PARTY|OFL\b")
_FOR_PROGRAMS = re.compile(r"(?i)(?:.*[_.-])?(?:requirements|constraints).*|robots|CMakeLists|ads|security")
_MESSAGE_FOLDER = re.compile(r"(?i)_?locales?|i18n|l10n|intl|lang(?:uage)?s?|translations?|messages|strings")
_OTHER_DOCUMENT = re.compile(
    r"(?i).*\.(?:adoc|asciidoc|ass|dita|doc|epub|ftl|ipynb|od[pt]|org|pdf|pptx?|properties|[qr]md|resx|rst|rtf"
    r"|ssa|(?:xc)?strings|tex|ttml)"
)
_HEAD = 1 << 16  # the bytes by which a file is judged
_JSON_VALUE = re.compile(r'("(?:[^"\\\n]|\\.)*+")(\s*:)?|//[^\n]*|-?\d[\d.eE+-]*|true|false|null')
_WORD = re.compile(r"[\"'(“„«¿¡]*[^\W\d_]+(?:['’-][^\W\d_]+)*[.,:;!?…\"')”“»]*")
_CODE = re.compile(r"\w\(|\w=|[{};]\s*$|^\s*(?:#|//)|\S(?: {3}|\t)")  # or a table's columns
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u3400-\u9fff]{2}")


def is_dependency(folder: Path) -> bool:
    """Whether a folder holds other people's work, which is not the user's to translate."""
    return bool(_DEPENDENCIES.fullmatch(folder.name)) or any(
        (folder / name).exists() for name in _OWN_PROJECT
    )


def is_prose(path: Path, within: Path, sources: Collection[str]) -> bool:
    """Whether to translate a file in the folder `within`. `sources` are the languages that it may be in."""
    suffix = path.suffix.lower()
    is_text = suffix in PLAIN
    if not (is_text or suffix in KINDS) or _LEGAL.match(path.stem.upper() if is_text else path.stem):
        return False
    if is_text:
        return not _FOR_PROGRAMS.fullmatch(path.stem) and _reads_as_prose(_head(path))
    return KINDS[suffix] != "JSON" or _holds_messages(path, within, sources)


def is_unsupported_prose(name: str) -> bool:
    """Whether a file is likely to be a document, in a format that is not read."""
    return bool(_OTHER_DOCUMENT.fullmatch(name))


def _head(path: Path) -> str:
    with path.open("rb") as file:
        return preview(file.read(_HEAD))


def _reads_as_prose(text: str) -> bool:
    """Whether most of it is in lines of words. Subtitles saved as .txt have timings between those."""
    lines = [line for line in text.splitlines() if line.strip() and "-->" not in line]
    return 2 * sum(len(line) for line in lines if _is_phrase(line)) > sum(map(len, lines))


def _is_phrase(line: str) -> bool:
    if _UNSPACED.search(line):
        return True
    pieces = line.split()
    words = sum(bool(_WORD.fullmatch(piece)) for piece in pieces)
    is_sentence = words == len(pieces) == 1 and line.rstrip().endswith((".", "!", "?"))
    return is_sentence or (words > 1 and 2 * words > len(pieces) and not _CODE.search(line))


def _holds_messages(path: Path, within: Path, sources: Collection[str]) -> bool:
    """JSON is mostly settings and data, so its name or place must say otherwise, or else all its values."""
    names = [within.resolve().name, *path.relative_to(within).parts[:-1], path.stem]
    has_place = path.suffix.lower() == ".arb" or any(map(_MESSAGE_FOLDER.fullmatch, names))
    wanted = {primary(source) for source in sources}
    languages = {primary(tag) for name in names[-2:] if (tag := ending_language(name))}
    is_source = bool(languages & wanted if wanted else languages)
    if has_place and languages and not is_source:
        return False  # It is one of the translations that lie beside the source.
    if has_place:
        return True
    values = [match for match in _JSON_VALUE.finditer(_head(path)) if not match[2] and match[0][0] != "/"]
    texts = [_unquoted(match[1]) for match in values if match[1]]
    phrases = sum(text[:1].isupper() or _is_phrase(text) for text in texts)
    is_all_text = len(texts) == len(values) and not any(map(_is_version, texts))
    if is_source:
        return is_all_text or 2 * phrases > len(values)
    return is_all_text and 5 * phrases >= 4 * len(values) > 0


def _is_version(text: str) -> bool:
    return bool(re.fullmatch(r"[~^>=v]*\d+\.\d+\.\d+\S*", text))


def _unquoted(string: str) -> str:
    try:
        return json.loads(string)
    except ValueError:  # The format's reader names the line, if the file is to be translated.
        return string[1:-1]
