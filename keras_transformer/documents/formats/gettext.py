"""A gettext catalogue (a PO file) as a document to translate."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from keras_transformer.documents.formats import approvals
from keras_transformer.documents.formats.access_keys import markers_of
from keras_transformer.documents.formats.message_values import Values
from keras_transformer.documents.formats.plurals import EVERYDAY, gettext_rule
from keras_transformer.documents.formats.po_messages import (
    Msgid,
    PoMessage,
    can_reorder,
    outer_newlines,
    plural_form,
)
from keras_transformer.documents.segments import (
    DeclaredLanguages,
    Document,
    Lookup,
    Marked,
    Sample,
    Segment,
    visible,
)
from keras_transformer.errors import UserError
from keras_transformer.files.gettext import Entry, Plurals, read_entries, statement
from keras_transformer.languages.tags import Languages, compatible, ending_language, normal_tag, primary

_NO_LANGUAGE = ("", "C", "LANGUAGE", "LL", "ll", "ll_CC", "xx", "xx_XX")  # what templates have
_OTHER_CHARSET = re.compile(r"(?<=charset=)(?!utf-8)[\w-]+", re.IGNORECASE)
_SCRIPTS = {"latin": "Latn", "Latn": "Latn", "ijekavianlatin": "Latn", "cyrillic": "Cyrl"}  # as in sr@latin
_FROM_MEMORY, _FROM_MODEL = "#. From the translation memory", "#. From the model, with a"
_CONTENT_TYPE = "text/plain; charset=UTF-8"


@dataclass
class _Wanted:
    """An entry that lacks a translation."""

    entry: Entry
    forms: list[Msgid]  # what each msgstr is translated from
    indices: range  # of its segments
    given: list[str] | None = None  # the msgstrs, if they need no model
    approved: bool = False  # whether they are the memory's


class PoDocument(Document):
    """A catalogue to translate. Entries that are empty, or fuzzy from another source, are filled in.

    An entry with a plural, or with ICU branches, has several segments, and is filled only if all are done.
    """

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        self._entries = list(read_entries(text.split("\n"), name))
        self._languages = languages
        header = next((entry.header for entry in self._entries if entry.header), {})
        stated = _language(header, "language")
        if languages and stated and not compatible(stated, languages[1]):
            raise UserError(
                f"{name} is a catalogue for {stated:.40}, but the model translates into {languages[1]}. "
                "Use a model for that language, or correct `Language:` in the catalogue's header."
            )
        language = stated or (languages[1] if languages else None)
        self._plurals = Plurals.declared(header)
        self._new_rule = gettext_rule(_locale(language)) if language and not self._plurals else None
        self._plurals = self._plurals or Plurals.declared({"plural-forms": self._new_rule or ""})
        self._numbers = self._plurals.numbers((*EVERYDAY, "1000000")) if self._plurals else None
        self.segments: list[Segment] = []
        self.skipped: list[tuple[int, str]] = []
        self._messages: list[tuple[Entry, PoMessage]] = []  # by segment
        self._wanted: dict[int, _Wanted] = {}  # by line
        sources = [source for entry in self._entries for source in entry.sources]
        self._markers, self._values = markers_of(sources), Values(sources, languages)
        for entry in self._entries:
            if entry.sources and (not any(entry.targets) or _is_stale(entry)):
                self._add(entry)
            elif entry.sources and not all(entry.targets):
                self.skipped.append(
                    (entry.line, "some of its plural forms are empty: fill them, or empty all")
                )

    @classmethod
    def stated(cls, text: str, name: object) -> DeclaredLanguages:
        header = next((entry.header for entry in read_entries(text.split("\n"), name) if entry.header), {})
        source, target = _language(header, "x-source-language"), _language(header, "language")
        # An older catalogue has its language only in its name. One named for the source is a template.
        path = PurePath(str(name))
        named = ending_language(path.stem) if path.suffix == ".po" else None
        is_template = named is None or named != path.stem or compatible(named, source or "en")
        return DeclaredLanguages(source, target or (None if is_template else named))

    def declare(self, language: str) -> None:
        """Fill in what a template's header leaves open: its language, plural forms and charset."""
        if all(entry.header is None for entry in self._entries):
            self._entries.insert(0, Entry(['msgid ""', 'msgstr ""', ""], 0, targets=("",), header={}))
        index, entry = next(pair for pair in enumerate(self._entries) if pair[1].header is not None)
        header, fields = entry.header or {}, {}
        if not _language(header, "language"):
            fields["Language"] = _locale(language)
        if "charset=" not in header.get("content-type", ""):
            fields["Content-Type"] = _CONTENT_TYPE
        if self._new_rule:
            fields["Plural-Forms"] = self._new_rule
        if fields:
            self._entries[index] = replace(entry, lines=_with_fields(entry, fields))

    def approve(self, lookup: Lookup) -> dict[int, str]:
        filled: dict[int, str] = {}
        for wanted in self._wanted.values():
            entry, sources = wanted.entry, [form.text for form in wanted.forms]
            # A memory has one translation of msgid_plural, and does not say which of several forms it is.
            if len(set(sources)) < len(sources) and len(sources) > 2:
                continue
            targets = [lookup(source, entry.context) or "" for source in sources]
            if all(self._is_valid(entry, *pair) for pair in zip(sources, targets, strict=True)):
                wanted.given, wanted.approved = targets, True
                filled |= dict.fromkeys(wanted.indices, "\n".join(targets))
        return filled

    def fits(self, index: int, translation: Marked) -> bool:
        """A new % or brace breaks a string that is flagged as a format, even one with no placeholder."""
        entry, message = self._messages[index]
        old, new = visible(message.content), visible(translation)
        if _is_format(entry) and any(new.count(sign) != old.count(sign) for sign in "%{}"):
            return False
        return message.fits(translation)

    def render(self, translations: Sequence[Marked | None]) -> str:
        lines = []
        for entry in self._entries:
            wanted = self._wanted.get(entry.line)
            if entry.header is not None:  # the output is UTF-8, whatever the input was
                lines += [_OTHER_CHARSET.sub("UTF-8", line) for line in entry.lines]
            elif wanted and (texts := wanted.given or _rendered(wanted, translations)):
                match = 1.0 if wanted.approved else approvals.similarity(self.matches, wanted.indices)
                lines += _filled(entry, texts, match)
            else:
                lines += entry.lines
        return "\n".join(lines)

    def _add(self, entry: Entry) -> None:
        try:
            forms = list(self._forms(entry))
        except ValueError as problem:
            self.skipped.append((entry.line, f"it is not a valid ICU message: {problem}"))
            return
        first, given = len(self.segments), None
        if len(entry.sources) == 1 and self._values.is_fixed(entry.sources[0]):
            given = [entry.sources[0]]
            self.copied += 1
        else:
            key = (entry.context or "", entry.sources[0])
            for form, samples in forms:
                for message in form.messages:
                    self.segments.append(
                        Segment(entry.line, message.content, key, message.samples or samples)
                    )
                    self._messages.append((entry, message))
        indices = range(first, len(self.segments))
        self._wanted[entry.line] = _Wanted(entry, [form for form, _ in forms], indices, given)

    def _forms(self, entry: Entry) -> Iterator[tuple[Msgid, tuple[Sample, ...]]]:
        """For each msgstr, the text to translate and the number to do it with."""
        reorders = any(flag in entry.flags for flag in ("c-format", "php-format")) and can_reorder(
            entry.sources
        )
        singular, *others = (
            Msgid(source, self._markers, self._languages, reorders) for source in entry.sources
        )
        if not others:
            yield singular, ()
            return
        for numbers in self._numbers or Plurals(len(entry.targets)).numbers(EVERYDAY):
            yield plural_form(singular, others[0], numbers)

    def _is_valid(self, entry: Entry, source: str, target: str) -> bool:
        lone = [text.replace("%%", "").count("%") for text in (source, target)]
        if outer_newlines(source) != outer_newlines(target) or (_is_format(entry) and lone[0] != lone[1]):
            return False
        return approvals.is_valid(source, target, self._languages)


def _is_stale(entry: Entry) -> bool:
    """Whether msgmerge has given the entry the translation of another text, which may mean the opposite."""
    return "fuzzy" in entry.flags and entry.earlier_sources not in ((), entry.sources)


def _is_format(entry: Entry) -> bool:
    return any(flag.endswith("-format") and not flag.startswith("no-") for flag in entry.flags)


def _rendered(wanted: _Wanted, translations: Sequence[Marked | None]) -> list[str] | None:
    own = [one for index in wanted.indices if (one := translations[index]) is not None]
    if len(own) < len(wanted.indices):
        return None
    remaining = iter(own)
    return [form.render([next(remaining) for _ in form.messages]) for form in wanted.forms]


def _filled(entry: Entry, texts: Sequence[str], match: float) -> list[str]:
    """The entry's lines with new msgstrs. It is fuzzy unless they come from the memory."""
    start, stop = _msgstr_span(entry.lines)
    first = next(index for index, line in enumerate(entry.lines) if line.lstrip().startswith("msg"))
    head = entry.lines[:first]
    notes = []
    if any(entry.targets):
        # An obsolete entry would clash with any live one of that msgid. msgmerge keeps these comments.
        earlier = [line.strip()[2:].strip() for line in head if line.lstrip().startswith("#|")]
        notes = [f"# {line}" for line in ("Earlier:", *earlier, *map(str.strip, entry.lines[start:stop]))]
    if match >= 1:
        notes.append(_FROM_MEMORY)
    elif match:
        notes.append(f"{_FROM_MODEL} {approvals.percent(match)}% match in the memory")
    place = next((index for index, line in enumerate(head) if re.match(r"\s*#[.:,|]", line)), first)
    # With its #| lines, the entry would look stale to the next run.
    kept = [
        line for line in head[place:] if not line.lstrip().startswith(("#,", "#|", _FROM_MEMORY, _FROM_MODEL))
    ]
    flags = [flag for flag in entry.flags if flag and flag != "fuzzy"]
    if match < 1:
        flags.insert(0, "fuzzy")
    keywords = [f"msgstr[{form}]" for form in range(len(texts))] if len(entry.sources) > 1 else ["msgstr"]
    return [
        *head[:place],
        *notes,
        *kept,
        *([f"#, {', '.join(flags)}"] if flags else []),
        *entry.lines[first:start],
        *(line for keyword, text in zip(keywords, texts, strict=True) for line in statement(keyword, text)),
        *entry.lines[stop:],
    ]


def _msgstr_span(lines: list[str]) -> tuple[int, int]:
    start = next(index for index, line in enumerate(lines) if line.lstrip().startswith("msgstr"))
    return start, max(index for index, line in enumerate(lines) if line.strip()) + 1


def _with_fields(header: Entry, fields: dict[str, str]) -> list[str]:
    """The header's lines, with these fields replaced or added."""
    lines, text = header.lines, "".join(f"{line}\n" for line in header.targets[0].splitlines())
    start, stop = _msgstr_span(lines)
    for field, value in fields.items():
        text, found = re.subn(rf"(?im)^{field}:.*", f"{field}: {value}", text)
        if not found:
            text += f"{field}: {value}\n"
    return [*lines[:start], *statement("msgstr", text), *lines[stop:]]


def _language(header: dict[str, str], field: str) -> str | None:
    """The tag for a locale such as de_DE.UTF-8 or sr@latin."""
    locale, _, modifier = header.get(field, "").partition("@")
    stated = locale.partition(".")[0].strip()
    if stated in _NO_LANGUAGE:
        return None
    return f"{primary(stated)}-{_SCRIPTS[modifier]}" if modifier in _SCRIPTS else stated


def _locale(language: str) -> str:
    """A tag as gettext spells it: pt_BR, zh_Hant or sr@latin."""
    code, *rest = normal_tag(language).split("-")
    if code == "sr" and "latn" in rest:
        return "sr@latin"
    return "_".join([code, *(part.title() if len(part) == 4 else part.upper() for part in rest)])
