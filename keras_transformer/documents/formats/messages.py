"""An application's messages in JSON, as i18next, FormatJS, vue-i18n, Flutter and Chrome keep them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from keras_transformer.documents.formats import approvals, icu
from keras_transformer.documents.formats.access_keys import markers_of
from keras_transformer.documents.formats.json_messages import JsonMessage, references
from keras_transformer.documents.formats.json_strings import JsonString, literal, read_strings
from keras_transformer.documents.formats.message_values import Values
from keras_transformer.documents.formats.plurals import CATEGORIES, Numbers, everyday_forms, planned_forms
from keras_transformer.documents.segments import (
    DeclaredLanguages,
    Document,
    Lookup,
    Marked,
    Segment,
    has_letters,
)
from keras_transformer.languages.tags import Languages

_LOCALE = re.compile(r"[a-z]{2,3}(?:[_-][A-Za-z0-9]+)*")
_METADATA = {"description", "placeholders", "meaning", "context", "comment", "id", "file"}
# i18next has a key for each plural form, such as `file_other`, and Rails an object of them.
_FORM_KEY = re.compile(rf"(|.*_)({'|'.join(CATEGORIES)})", re.DOTALL)

Path = tuple[str | int, ...]


@dataclass
class _Value:
    """A message of the output."""

    string: JsonString  # what it replaces, or for a new plural form, the one before which it goes
    new_key: str | None
    message: JsonMessage
    indices: range  # of its segments
    is_shared: bool  # whether several everyday plural forms are translated from the same text
    approved: str | None = None


class JsonDocument(Document):
    """A file of messages, of which only the values that are prose change. Plurals get the target's forms."""

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        self.segments: list[Segment] = []
        self.skipped: list[tuple[int, str]] = []
        self._text, self._languages = text, languages
        self._values: list[_Value] = []
        self._owners: list[_Value] = []  # by segment
        strings, data = read_strings(text, name)
        self._locales = [string for string in strings if _is_locale(string)]
        message_key = _message_key(data)
        strings = [one for one in strings if not _is_locale(one) and not _is_metadata(one.path, message_key)]
        texts = [string.text for string in strings]
        self._markers, judge = markers_of(texts), Values(texts, languages)
        self._by_path = {string.path: string for string in strings}
        plans = self._plans()
        # Chrome's and Flutter's files hold nothing but messages.
        only_messages = bool(message_key) or str(name).endswith(".arb") or '"@@locale"' in text
        for string in strings:
            if string.path in plans:
                for key, source, numbers, is_shared in plans[string.path]:
                    self._add(string, source.text, key, numbers, is_shared)
            elif icu.is_complex(string.text) or judge.is_prose(
                string.text, "" if only_messages else string.key
            ):
                self._add(string, string.text)
            else:
                self.copied += has_letters(string.text)

    @classmethod
    def stated(cls, content: str, name: object) -> DeclaredLanguages:
        locales = (string.text for string in read_strings(content, name)[0] if _is_locale(string))
        return DeclaredLanguages(next(locales, None))

    def approve(self, lookup: Lookup) -> dict[int, str]:
        filled: dict[int, str] = {}
        for value in self._values:
            source = value.message.text
            target = None if value.is_shared else lookup(source, None)
            if target is None or not approvals.is_valid(source, target, self._languages):
                continue
            if value.message.icu is not None or references(source) == references(target):
                value.approved = target
                filled |= dict.fromkeys(value.indices, target)
        return filled

    def fits(self, index: int, translation: Marked) -> bool:
        value = self._owners[index]
        return value.message.branches[index - value.indices.start].fits(translation)

    def render(self, translations: Sequence[Marked | None]) -> str:
        edits = []
        for string in self._locales if self._languages else ():
            tag = self._languages[1] if self._languages else ""
            # Flutter wants pt_BR, where the web has pt-BR.
            has_underscores = string.key == "@@locale" or "_" in string.text
            edits.append(
                (string.start, string.end, literal(tag.replace("-", "_") if has_underscores else tag))
            )
        for value in self._values:
            string = value.string
            text = value.approved or value.message.render([translations[index] for index in value.indices])
            if value.new_key is not None:
                edits.append(self._new_member(string, value.new_key, text))
            elif text != string.text:
                edits.append((string.start, string.end, literal(text)))
        parts, at = [], 0
        for start, end, text in sorted(edits, key=lambda edit: edit[0]):
            parts += [self._text[at:start], text]
            at = end
        return "".join([*parts, self._text[at:]])

    def _new_member(self, following: JsonString, key: str, text: str) -> tuple[int, int, str]:
        """The edit that puts a key and its text before the member `following`, laid out as that is."""
        start, end = following.key_span
        indentation = re.search(r"\n?[ \t]*\Z", self._text[max(start - 500, 0) : start])
        colon = ":" if self._text[end : following.start] == ":" else ": "
        return start, start, f"{literal(key)}{colon}{literal(text)},{indentation[0] if indentation else ''}"

    def _plans(self) -> dict[Path, list[tuple[str | None, JsonString, Numbers, bool]]]:
        """For each key of a plural form, what to write there, as the arguments of `_add`."""
        plans: dict[Path, list[tuple[str | None, JsonString, Numbers, bool]]] = {}
        for path, other in self._by_path.items():
            match = _FORM_KEY.fullmatch(path[-1]) if path and isinstance(path[-1], str) else None
            if not (self._languages and match and match[2] == "other"):
                continue
            stem = match[1]
            forms = {
                name: own for name in CATEGORIES if (own := self._by_path.get((*path[:-1], stem + name)))
            }
            has_count = {name: _has_count(own.text) for name, own in forms.items()}
            if "one" not in forms and not has_count["other"]:
                continue
            is_ordinal = stem.endswith("ordinal_")
            plan = planned_forms(has_count, self._languages, is_ordinal)
            sources = [source for source, _ in plan.values()]
            has_several = is_ordinal or len(everyday_forms(self._languages[1])) > 2
            for name, (source, numbers) in plan.items():
                new_key = None if name in forms else stem + name
                planned = (new_key, forms[source], numbers, has_several and sources.count(source) > 1)
                plans.setdefault(forms.get(name, other).path, []).append(planned)
        return plans

    def _add(
        self,
        string: JsonString,
        text: str,
        new_key: str | None = None,
        numbers: Numbers = (),
        is_shared: bool = False,
    ) -> None:
        try:
            message = JsonMessage(text, self._languages, self._markers, numbers)
        except ValueError as error:
            self.skipped.append((string.line, f"it is no valid ICU message, since {error}"))
            return
        key = string.path if new_key is None else (*string.path[:-1], new_key)
        first = len(self.segments)
        self.segments += [Segment(string.line, one.content, key, one.samples) for one in message.branches]
        self._values.append(_Value(string, new_key, message, range(first, len(self.segments)), is_shared))
        self._owners += self._values[-1:] * len(message.branches)
        self._report_forms(string, message)

    def _report_forms(self, string: JsonString, message: JsonMessage) -> None:
        """Report the plural forms that only a person can write."""
        if any(one.kind == "selectordinal" for one in icu.complex_arguments(message.icu or ())):
            self.skipped.append(
                (string.line, "the endings of its ordinal numbers, such as #st: correct them")
            )
        has_bars = message.icu is None and len(message.branches) > 1 and _has_count(message.text)
        if self._languages and (has_bars or string.key.endswith("_plural")):
            language = self._languages[1]
            if len(forms := everyday_forms(language)) > 2:
                reason = f"{language} has {len(forms)} plural forms, whose order the program sets: add them"
                self.skipped.append((string.line, reason))


def _has_count(text: str) -> bool:
    return not icu.is_complex(text) and any(one.count() for one in JsonMessage(text, None, ()).branches)


def _is_locale(string: JsonString) -> bool:
    return string.path in (("@@locale",), ("locale",)) and bool(_LOCALE.fullmatch(string.text))


def _message_key(data: object) -> str | None:
    """The key of each entry's text, if entries are objects with notes for translators, as Chrome's are."""
    for key in ("message", "defaultMessage"):
        if isinstance(data, dict) and all(
            isinstance(entry, dict) and key in entry and entry.keys() <= {key, *_METADATA}
            for entry in data.values()
        ):
            return key
    return None


def _is_metadata(path: Path, message_key: str | None) -> bool:
    if message_key:
        return path[1:] != (message_key,)
    return any(isinstance(key, str) and (key.startswith("@") or key == "$schema") for key in path)
