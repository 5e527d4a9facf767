"""The settings at the top of a Markdown page, in YAML, TOML or JSON. Only titles and summaries are prose."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import yaml

from keras_transformer.documents.formats.sites import Site
from keras_transformer.documents.formats.slots import Slot, SourceRangeDocument
from keras_transformer.documents.formats.source_ranges import decoded, one_line
from keras_transformer.documents.segments import Marked, wrap

TITLE_IN_ADDRESS = "the page's address is made from its title"

_FRONT_MATTER = re.compile(
    r"""\s*?^---[ \t]*\n(?P<yaml>.*?)^(?:---|\.\.\.)[ \t]*$
      | \s*?^\+\+\+[ \t]*\n(?P<toml>.*?)^\+\+\+[ \t]*$
      | (?P<json>\{\s*"[^"\n]*"\s*:.*?^\})[ \t]*$""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_PROSE_KEY = re.compile(
    r"(?:(?:link|menu|nav|page|short|sidebar|seo|meta|sub)[-_]?)?(?:title|description)"
    r"|(?:sidebar|pagination)_label|abstract|excerpt|lead|summary|tagline",
    re.IGNORECASE,
)
_TOML_STRING = re.compile(
    r"^[ \t]*(?P<key>[\w-]+)[ \t]*=[ \t]*"
    r"""(?:"{3}((?:\\.|"(?!"")|[^"\\])*+)"{3}|"((?:\\.|[^"\\\n])*+)"|'{3}(.*?)'{3}|'([^'\n]*+)')""",
    re.DOTALL | re.MULTILINE,
)
_PARAGRAPH = re.compile(r"\S(?:.*\S)?(?:[ \t]*\n[ \t]*\S(?:.*\S)?)*")
_LINES_OF_A_SENTENCE = re.compile(r"\S(?:.*\S)?(?:[ \t]*\n[ \t]*[a-z](?:.*\S)?)*")
# Any other escape, such as \n, stays in the text, where its backslash has it copied.
_ESCAPES = {'"': re.compile(r'(?:\\u[\da-fA-F]{4})+|\\["\\/]|\\\n\s*'), "'": re.compile("''")}
_MAX_LENGTH = 200_000  # PyYAML reads about this many characters in a second


@dataclass(frozen=True)
class _Value:
    """A string in the source, without its quotes or the header of its block."""

    key: str
    start: int
    end: int
    style: str  # YAML's: a quote, | or >, or empty for plain; or "literal" for TOML's single quotes


class FrontMatter:
    """A page's front matter. If it has none, `end` is 0."""

    def __init__(self, text: str) -> None:
        self.end, self.syntax = 0, ""
        self.keys: set[str] = set()  # in lower case
        self._values: list[_Value] = []
        self._unread = False
        if not (match := _FRONT_MATTER.match(text)):
            return
        syntax = match.lastgroup or ""
        source, start = match[syntax], match.start(syntax)
        try:
            read = self._toml_values if syntax == "toml" else self._yaml_values
            self._values = [*read(source, start)] if len(source) < _MAX_LENGTH else []
        except (yaml.YAMLError, ValueError, RecursionError):
            self.keys = set()
        # Without settings, it is a rule above a paragraph, unless it is written exactly as front matter is.
        if self.keys or (syntax != "json" and text[0] in "-+" and not re.match(r"[ \t]*\n", source)):
            self.end, self.syntax = match.end(), syntax
            self._unread = not self.keys and bool(_PROSE_KEY.search(source))

    def fixes_address(self, site: Site) -> bool:
        """Whether the page's address stays the same with another title."""
        given = {"url"} if site.builder == "hugo" else set()
        given |= {"slug"} if site.title_in_address == "without a slug" else set()
        return site.title_in_address == "never" or bool(given & self.keys)

    def add_slots(self, document: SourceRangeDocument, site: Site) -> None:
        if self._unread:
            document.skipped.append((1, "the front matter cannot be read"))
        for value in self._values:
            if value.key.lower() == "title" and not self.fixes_address(site):
                document.skipped.append((document.line(value.start), TITLE_IN_ADDRESS))
                continue
            pattern = _LINES_OF_A_SENTENCE if value.style == "|" else _PARAGRAPH
            for part in pattern.finditer(document.text, value.start, value.end):
                spans = decoded(part.start(), part[0], _ESCAPES.get(value.style), _unescaped)
                document.add_value(spans, partial(_write, document, value))

    def _yaml_values(self, source: str, offset: int) -> Iterator[_Value]:
        root = yaml.compose(source.replace("\t", " "), yaml.SafeLoader)
        for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
            name = key.value if isinstance(key, yaml.ScalarNode) else ""
            self.keys.add(name.lower())
            if not (_PROSE_KEY.fullmatch(name) and node.tag == "tag:yaml.org,2002:str"):
                continue
            start, end, style = node.start_mark.index, node.end_mark.index, node.style or ""
            if start == end or source[start] in "&!":  # Another key may repeat an anchor's value.
                continue
            if style in ("|", ">"):
                start = source.index("\n", start)
            elif style:
                start, end = start + 1, end - 1
            elif root.flow_style:
                continue
            yield _Value(name, offset + start, offset + end, style)

    def _toml_values(self, source: str, offset: int) -> Iterator[_Value]:
        settings = tomllib.loads(source)
        self.keys = {key.lower() for key in settings}
        seen: set[str] = set()  # A later table may have the same key.
        for match in _TOML_STRING.finditer(source):
            key = match["key"]
            if (
                _PROSE_KEY.fullmatch(key)
                and key not in seen
                and tomllib.loads(match[0])[key] == settings.get(key)
            ):
                seen.add(key)
                start, end = match.span(match.lastindex or 0)
                yield _Value(key, offset + start, offset + end, '"' if match[0][-1] == '"' else "literal")


def _unescaped(escape: str) -> str:
    return "'" if escape == "''" else "" if "\n" in escape else json.loads(f'"{escape}"')


def _escaped(prose: str, style: str) -> str:
    if style == '"':
        return prose.replace("\\", "\\\\").replace('"', '\\"')
    return prose.replace("'", {"'": "''", "literal": "’"}.get(style, "'"))


def _write(document: SourceRangeDocument, value: _Value, slot: Slot, translation: Marked) -> str | None:
    """The translation in the value's own style, and on as many lines. A plain one gets quotes if it must."""
    breaks = re.findall(r"\n[ \t]*", document.text[slot.start : slot.end])
    lines = [
        "".join(
            _escaped(one_line(part), value.style) if isinstance(part, str) else document.source(slot, part)
            for part in line
        ).strip(" ")
        for line in wrap(translation, len(breaks) + 1)
    ]
    # Where a line break would be part of the value, a TOML string keeps the backslash that removes it.
    joint = " \\" if value.style == '"' and "\\\n" in document.text[slot.start : slot.end] else ""
    text = lines[0] + "".join(joint + end + line for end, line in zip(breaks, lines[1:], strict=False))
    if not text or not text.replace("\n", "").replace("\xa0", "").isprintable():
        return None
    if value.style or _is_plain(text):
        return text
    is_whole = (slot.start, slot.end) == (value.start, value.end)
    return '"' + _escaped(text, '"') + '"' if is_whole else None


def _is_plain(text: str) -> bool:
    """Whether YAML reads `text` as that very string, and not as `no`, a date, or a key with its value."""
    try:
        return bool(yaml.safe_load(f"key: {text}") == {"key": one_line(text)})
    except (yaml.YAMLError, ValueError, RecursionError):
        return False
