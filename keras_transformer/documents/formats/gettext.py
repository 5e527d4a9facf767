"""A gettext catalogue (a PO file) as a document to translate."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from babel.messages.plurals import PLURALS

from keras_transformer.documents.formats.po_messages import Msgid, accelerator_markers
from keras_transformer.documents.segments import DeclaredLanguages, Document, Marked, Segment, visible
from keras_transformer.errors import UserError
from keras_transformer.files.gettext import Entry, Plurals, read_entries, statement
from keras_transformer.languages.tags import Languages, compatible, normal_tag, primary

_NO_LANGUAGE = ("", "C", "LANGUAGE", "LL", "ll", "ll_CC", "xx", "xx_XX")  # what templates have
_OTHER_CHARSET = re.compile(r"(?<=charset=)(?!utf-8)[\w-]+", re.IGNORECASE)


class PoDocument(Document):
    """A catalogue to translate. Empty entries are filled in and marked fuzzy; no other line changes.

    An entry with a plural, or with ICU branches, has several segments, and is filled only if all are done.
    """

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        self._entries = list(read_entries(text.split("\n"), name))
        header = next((entry.header for entry in self._entries if entry.header), {})
        stated = _language(header, "language")
        if languages and stated and not compatible(stated, languages[1]):
            raise UserError(
                f"{name} is a catalogue for {stated:.40}, but the model translates into {languages[1]}. "
                "Use a model for that language, or correct `Language:` in the catalogue's header."
            )
        self._plurals = Plurals.declared(header)
        markers = accelerator_markers(source for entry in self._entries for source in entry.sources)
        self.skipped: list[tuple[int, str]] = []
        self._empty: list[tuple[Entry, list[Msgid]]] = []
        for entry in self._entries:
            if entry.sources and not any(entry.targets):
                try:
                    self._empty.append((entry, [Msgid(source, markers) for source in entry.sources]))
                except ValueError as problem:
                    self.skipped.append((entry.line, f"it is not a valid ICU message: {problem}"))
        self._messages = [
            (entry, message) for entry, sources in self._empty for one in sources for message in one.messages
        ]
        self.segments = [
            Segment(entry.line, message.content, (entry.context or "", entry.sources[0]))
            for entry, message in self._messages
        ]

    @classmethod
    def stated(cls, text: str, name: object) -> DeclaredLanguages:
        header = next((entry.header for entry in read_entries(text.split("\n"), name) if entry.header), {})
        return DeclaredLanguages(_language(header, "x-source-language"), _language(header, "language"))

    def declare(self, language: str) -> None:
        """Fill in what a template's header leaves open: its language, and that language's plural forms."""
        index = next((index for index, entry in enumerate(self._entries) if entry.header), None)
        if index is None:
            return
        entry, fields = self._entries[index], {}
        code, *rest = normal_tag(language).split("-")
        locale = "_".join([code, *(part.title() if len(part) == 4 else part.upper() for part in rest)])
        if not _language(entry.header or {}, "language"):
            fields["Language"] = locale
        if not self._plurals and (rule := PLURALS.get(locale) or PLURALS.get(primary(language))):
            fields["Plural-Forms"] = "nplurals={}; plural={};".format(*rule)
            self._plurals = Plurals.declared({"plural-forms": fields["Plural-Forms"]})
        if fields:
            self._entries[index] = replace(entry, lines=_with_fields(entry, fields))

    def fits(self, index: int, translation: Marked) -> bool:
        """A new % or brace breaks a string that is flagged as a format, even one with no placeholder."""
        entry, message = self._messages[index]
        old, new = visible(message.content), visible(translation)
        formatted = any(flag.endswith("-format") and not flag.startswith("no-") for flag in entry.flags)
        if formatted and any(new.count(sign) != old.count(sign) for sign in "%{}"):
            return False
        return message.fits(translation)

    def render(self, translations: Sequence[Marked | None]) -> str:
        filled = {}
        remaining = iter(translations)
        for entry, sources in self._empty:
            own = [
                [one for one in islice(remaining, len(source.messages)) if one is not None]
                for source in sources
            ]
            if list(map(len, own)) == [len(source.messages) for source in sources]:
                filled[entry.line] = list(map(Msgid.render, sources, own))
        lines = []
        for entry in self._entries:
            if entry.header is not None:  # the output is UTF-8, whatever the input was
                lines += [_OTHER_CHARSET.sub("UTF-8", line) for line in entry.lines]
            elif texts := filled.get(entry.line):
                lines += self._fill(entry, texts)
            else:
                lines += entry.lines
        return "\n".join(lines)

    def _fill(self, entry: Entry, texts: Sequence[str]) -> list[str]:
        lines = list(entry.lines)
        start, stop = _msgstr_span(lines)
        if len(texts) == 1:
            lines[start:stop] = statement("msgstr", texts[0])
        else:
            plurals = self._plurals or Plurals(len(entry.targets))
            lines[start:stop] = [
                line
                for form in range(plurals.count)
                for line in statement(f"msgstr[{form}]", plurals.pick(texts, form))
            ]
        if "fuzzy" not in entry.flags:
            place = next(i for i, line in enumerate(lines) if line.lstrip().startswith(("#,", "#|", "msg")))
            if lines[place].lstrip().startswith("#,"):
                lines[place] = lines[place].replace("#,", "#, fuzzy,", 1)
            else:
                lines.insert(place, "#, fuzzy")
        return lines


def _msgstr_span(lines: list[str]) -> tuple[int, int]:
    start = next(index for index, line in enumerate(lines) if line.lstrip().startswith("msgstr"))
    return start, max(index for index, line in enumerate(lines) if line.strip()) + 1


def _with_fields(header: Entry, fields: dict[str, str]) -> list[str]:
    """The header's lines, with these fields replaced or added."""
    lines, text = header.lines, header.targets[0].removesuffix("\n") + "\n"
    start, stop = _msgstr_span(lines)
    for field, value in fields.items():
        text, found = re.subn(rf"(?im)^{field}:.*", f"{field}: {value}", text)
        if not found:
            text += f"{field}: {value}\n"
    return [*lines[:start], *statement("msgstr", text), *lines[stop:]]


def _language(header: dict[str, str], field: str) -> str | None:
    stated = re.split("[@.]", header.get(field, ""))[0].strip()
    return None if stated in _NO_LANGUAGE else stated
