"""A gettext message as prose, without its line wraps, access key, tags, entities and code."""

import html
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import count, pairwise

from keras_transformer.documents.formats import icu
from keras_transformer.documents.formats.access_keys import find_key, with_key
from keras_transformer.documents.formats.message_markup import MessageText, is_block_tag
from keras_transformer.documents.formats.plurals import Numbers, Placeholder, gettext_samples, source_for
from keras_transformer.documents.markup.placeholders import copied_spans
from keras_transformer.documents.segments import (
    Anchor,
    Inline,
    Marked,
    MarkTable,
    Sample,
    Verbatim,
    is_count,
    joined,
    visible,
    wrap,
)
from keras_transformer.languages.tags import Languages

_FULL_LINE = 50  # characters; a line this long has probably been wrapped

_TAG = r"(?:</|(?<!%)<(?!PRI\w+>))(?:[A-Za-z][^<>\n]*+|\d+/?)>"
_PLACEHOLDER = r"\{\{[^{}\n]*+\}\}|\{[^{}\n<]*+\}|%\(\w+\)|%[-+#0-9.$*']{0,12}<PRI\w+>"
# Decoded text never holds a lone surrogate, so two of them around a number stand in for an ICU argument.
_ARGUMENT = "\ud800{}\ud800"
_VARIABLE = r"\$\(\w+\)|(?<!\d)\$\d(?![.,]?\d)"  # LibreOffice's
_PRINTF = re.compile(
    r"%%|%(?P<number>\d+\$)?(?P<rest>[-+#0']*\d*(?:\.\d+)?(?:<PRI\w+>|[hlLzjt]{0,2}[diouxXeEfgGcsp]))"
)
_CODE = "|".join(
    [
        _ARGUMENT.format(r"\d+"),
        _VARIABLE,
        r"`[^`'\n]{1,200}[`']",  # also GNU's `quotes'
        r"%%[sd](?![a-z])",  # a placeholder of a second round of formatting
        r"%<[^%\n]{0,200}%>",  # GCC's quotes
        r"(?<![\w+])[a-z]++://[^\s<>\"]*[\w/]",
        r"(?<![^\s(\[\"'“‘|])--?[A-Za-z][\w-]*+(?:\[?=[\w|-]++\]?)?",  # a command's option
        # A name such as file_name:
        r"(?<![^\s(\"'“‘>])(?=\w*?[^\W_]_|_++[^\W_])\w++(?:\(\))?(?=[.,:;!?)\"'”’]*+(?:[\s<]|$))",
    ]
)
_LITERAL = r"<(?P<name>code|kbd|samp|style|script)\b[^<>]*+>[^<]*+</(?P=name)>|<![^<>]*+>"
_TOKEN = re.compile(
    rf"(?P<placeholder>{_PLACEHOLDER})|{_LITERAL}|(?P<tag>{_TAG})|(?P<code>{_CODE})"
    r"|(?P<entity>&(?:[A-Za-z][\w.-]{1,40}|#\d{1,7}|#[xX][\da-fA-F]{1,6});)"
)
# Without a partner, these tags are anchors. Any other is a word to copy, as <file> is.
_LINE_TAG = re.compile(r"</|<(?:br|hr|p|li)\b", re.IGNORECASE)

# A line break with its indentation, or the gap between two columns. Two spaces may just end a sentence.
_BREAK = re.compile(r"((?<! ) *+(?:[\n\r\t\v\f] *+)++|(?<![ .!?])  ++|(?<! ) {3,}+)")
_STARTS_ITEM = re.compile(r"[-*•+#(\[]|\w{1,3}[.)] |\S{1,3} - |[\w-]++(?: [\w-]++){0,2} ?[:=](?: |$)")
_JOINING_WORD = re.compile("a|an|and|as|at|by|for|from|in|is|not|of|on|or|that|the|to|with")


class Msgid:
    """A msgid and its `messages` to translate: the whole msgid, or each branch of its ICU plurals or selects.

    If it `reorders`, its printf placeholders get numbers, so that a translation may reorder them.
    Raises ValueError, with the cause, if it has a plural or select but is not a valid ICU message.
    """

    def __init__(
        self, text: str, markers: Collection[str], languages: Languages | None, reorders: bool
    ) -> None:
        self.text, self._reorders = text, reorders
        if reorders:
            numbers = count(1)
            text = _PRINTF.sub(lambda one: f"%{next(numbers)}${one['rest']}" if one["rest"] else one[0], text)
        self._icu = icu.parse(text.strip(), languages)
        self._arguments: list[icu.Part] = []
        texts = [text] if self._icu is None else [*map(self._as_text, icu.text_runs(self._icu))]
        counts = {
            _ARGUMENT.format(index): part.numbers
            for index, part in enumerate(self._arguments)
            if isinstance(part, icu.Argument) and (part.numbers or is_count(part.source))
        }
        self.messages = [PoMessage(one, markers, counts) for one in texts]
        self.has_key = any(message.has_key for message in self.messages)

    def spelling(self, message: "PoMessage", mark: Verbatim) -> str:
        """The text that a mark of one of its `messages` stands for."""
        parts = self._as_parts(message.spelling(mark))
        return "".join(part.source if isinstance(part, icu.Argument) else str(part) for part in parts)

    def render(self, translations: Sequence[Marked]) -> str:
        if self._icu is None and list(translations) == [message.content for message in self.messages]:
            return self.text
        texts = map(PoMessage.render, self.messages, translations)
        if self._icu is None:
            return _without_needless_numbers(next(texts)) if self._reorders else next(texts)
        before, _, after = self.text.partition(self.text.strip())
        return before + icu.write(self._icu, map(self._as_parts, texts), "''" in self.text) + after

    def _as_text(self, run: icu.Message) -> str:
        first = len(self._arguments)
        self._arguments += run
        return "".join(
            part if isinstance(part, str) else _ARGUMENT.format(index)
            for index, part in enumerate(run, first)
        )

    def _as_parts(self, text: str) -> icu.Message:
        pieces = enumerate(re.split(_ARGUMENT.format(r"(\d+)"), text))
        return tuple(self._arguments[int(piece)] if index % 2 else piece for index, piece in pieces if piece)


class PoMessage:
    """One message, whose `content` is the marked prose to translate.

    `markers` are those of the catalogue's access keys. `counts` are the ICU arguments in `text` that stand
    for a number of things, each with the numbers of its plural form.
    """

    def __init__(self, text: str, markers: Collection[str], counts: Mapping[str, tuple[str, ...]]) -> None:
        self._text, self._counts = text, counts
        self._marks = MarkTable()
        self._escapes: dict[int, str] = {}
        self._key = ""  # the marker and its letter
        prose = _TOKEN.sub(lambda token: token[0] if token[0].isidentifier() else ">" * len(token[0]), text)
        if (place := find_key(prose, markers)) is not None:
            self._key, text = text[place : place + 2], text[:place] + text[place + 1 :]
        self._breaks: list[str] = []  # between the pieces, each of which ends a sentence
        self._wraps: list[list[str]] = [[]]  # within each piece
        self._parsed = self._parse(self._unwrapped(text))
        marks = {part: self._marks[part] for part in self._parsed if not isinstance(part, str)}
        self._markup = MessageText(self._parsed, {mark for mark, own in marks.items() if is_block_tag(own)})
        self.content = self._markup.content
        self.samples = tuple(
            Sample(mark, 0, counts[own])
            for mark, own in marks.items()
            if isinstance(mark, Verbatim) and counts.get(own)
        )

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    def spelling(self, mark: Verbatim) -> str:
        parts = self._markup.restored((mark,))
        return "".join(part if isinstance(part, str) else self._marks[part] for part in parts)

    def placeholders(self) -> list[Placeholder]:
        text, spans, found = visible(self.content), list(copied_spans(self.content)), []
        starts = [*(start for start, _, _ in spans), len(text)]
        for (_, end, own), stop in zip(spans, starts[1:], strict=True):
            if isinstance(own, str):
                spelling = "" if own == "%%" or own.startswith("http") else own
            else:
                spelling = self._marks[own] if own in self._parsed else ""
                spelling = spelling if re.fullmatch(_VARIABLE, spelling) else ""
            if spelling:
                found.append(Placeholder(spelling, own, re.findall(r"\w+", text[end:stop])[:2]))
        return found

    def fits(self, translation: Marked) -> bool:
        """Whether a translation keeps the lines and columns, and adds no tag, entity or access key."""
        if not self._markup.fits(translation):
            return False
        old, new = visible(self._parsed), visible(self._markup.restored(translation))
        breaks = re.findall("[\n\t]", new)
        if re.findall("[\n\t]", old) != breaks or len(breaks) != len(self._breaks):
            return False
        if re.search("[\0\4\r\v\f]", new):
            return False
        if self._key and new.count(self._key[0]) > old.count(self._key[0]):
            return False
        harmless = dict.fromkeys(self._escapes, " ")
        if _count_markup(new.translate(harmless)) > _count_markup(old.translate(harmless)):
            return False
        return outer_newlines(self.render(translation)) == outer_newlines(self._text)

    def render(self, translation: Marked) -> str:
        """A translation that `fits`, as the catalogue spells it."""
        pieces: list[list[Inline]] = [[]]
        for part in self._markup.restored(translation):
            split = re.split("[\n\t]", part.translate(self._escapes)) if isinstance(part, str) else [part]
            pieces[-1].append(split[0])
            pieces += [[other] for other in split[1:]]
        written: list[Inline] = []
        for piece, wraps, end in zip(pieces, self._wraps, [*self._breaks, ""], strict=True):
            *lines, last = wrap(piece, len(wraps) + 1)
            for line, line_break in zip(lines, wraps, strict=False):
                written += [*line, line_break]
            written += [*last, end]
        if self._key:
            written = with_key(joined(written), self._key)
        return "".join(part if isinstance(part, str) else self._marks[part] for part in written)

    def _unwrapped(self, text: str) -> str:
        """Replace each line wrap with a space and each other break with a newline or tab. Record both."""
        # The layout inside code or a tag is part of that.
        masked = _TOKEN.sub(lambda token: re.sub(r"\s", "_", token[0]), text)
        edges = [0, *(edge for match in _BREAK.finditer(masked) for edge in match.span()), len(text)]
        split = [text[start:end] for start, end in pairwise(edges)]
        lines, breaks = split[::2], split[1::2]
        result = [lines[0]]
        for index, ((above, line), between) in enumerate(zip(pairwise(lines), breaks, strict=True)):
            in_columns = index + 1 < len(breaks) and "\n" not in breaks[index + 1]
            if between.count("\n") == 1 and not in_columns and _is_wrap(above, line):
                self._wraps[-1].append(between)
                result += [" ", line]
            else:
                self._breaks.append(between)
                self._wraps.append([])
                result += ["\n" if "\n" in between else "\t", line]
        return "".join(result)

    def _parse(self, text: str) -> Marked:
        tokens = [token for token in _TOKEN.finditer(text) if not token["placeholder"]]
        paired = self._marks.pair({token.start(): token[0] for token in tokens if token["tag"]})
        edges = [0, *(edge for token in tokens for edge in token.span()), len(text)]
        prose = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        unescaped = set("".join(prose))
        parts: list[Inline] = [prose[0]]
        for token, following in zip(tokens, prose[1:], strict=True):
            parts += [paired.get(token.start()) or self._inline(token, unescaped), following]
        if paired or self._escapes:  # the program reads this message as markup
            for sign in {"&", "<"} - unescaped:
                self._escapes.setdefault(ord(sign), html.escape(sign))
        return joined(parts)

    def _inline(self, token: re.Match[str], unescaped: set[str]) -> Inline:
        """The character of an entity, if that can be spelt the same way again, or else a mark."""
        character = html.unescape(token[0]) if token["entity"] else ""
        if len(character) == 1 and character not in unescaped and (character in "&<>'\"" or character > "~"):
            self._escapes[ord(character)] = token[0]
            return character
        if _LINE_TAG.match(token[0]):
            return self._marks.add(Anchor, token[0])
        return self._marks.add(partial(Verbatim, is_count=token[0] in self._counts), token[0])


def plural_form(singular: Msgid, plural: Msgid, numbers: Numbers) -> tuple[Msgid, tuple[Sample, ...]]:
    """The text from which the form with these `numbers` is translated, and the number to do it with."""
    in_singular, in_plural = (
        form.messages[0].placeholders() if form.messages else [] for form in (singular, plural)
    )
    has_count = {"one": len(in_singular) >= len(in_plural), "other": bool(in_plural)}
    name, numbers = source_for(numbers, lambda number: "one" if number == "1" else "other", has_count)
    samples = gettext_samples(in_singular, in_plural, numbers, name == "other")
    return (plural if name == "other" else singular), samples


def can_reorder(texts: Sequence[str]) -> bool:
    """Whether an entry has several printf placeholders, all of which can be numbered and are not yet."""
    found = [[one for one in _PRINTF.finditer(text) if one["rest"]] for text in texts]
    if any("%" in _PRINTF.sub("", text) or icu.is_complex(text) for text in texts):
        return False
    return max(map(len, found)) > 1 and not any(one["number"] for own in found for one in own)


def _without_needless_numbers(text: str) -> str:
    numbers = [int(one["number"][:-1]) for one in _PRINTF.finditer(text) if one["number"]]
    if numbers != sorted(numbers):
        return text
    return _PRINTF.sub(lambda one: f"%{one['rest']}" if one["rest"] else one[0], text)


def outer_newlines(text: str) -> tuple[bool, bool, bool]:
    """msgfmt wants a translation to begin and end with a newline exactly if its message does."""
    return text.startswith("\n"), text.endswith("\n"), bool(text.strip())


def _count_markup(prose: str) -> int:
    return len(re.findall(r"<[A-Za-z/]|&#?\w+;", prose))


def _is_wrap(above: str, line: str) -> bool:
    """Whether `line` continues the sentence `above` it, and is not a list item or a new sentence."""
    if " " not in above.strip() or not line or _STARTS_ITEM.match(line):
        return False
    if above.rstrip("\"'”’)").endswith((".", "!", "?", ":", ";", "…", ">")):
        return False
    if above.endswith(",") or _JOINING_WORD.fullmatch(above.rpartition(" ")[2]):
        return True
    if re.search(r"[:=] *\S+$", above[-_FULL_LINE:]):  # "Size: %d"
        return False
    return line[0].islower() or (len(above) >= _FULL_LINE and not line.split(" ")[0].istitle())
