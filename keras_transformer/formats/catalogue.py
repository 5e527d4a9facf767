"""Gettext catalogues. Untranslated entries are filled in and marked fuzzy; no other line changes."""

import re
from collections.abc import Sequence

import polib

from keras_transformer.formats.document_base import Segment
from keras_transformer.formats.gettext import Entry, Plurals, read_entries

_OTHER_CHARSET = re.compile(r"(?<=charset=)(?!utf-8)[\w-]+", re.IGNORECASE)


class Catalogue:
    def __init__(self, lines: list[str], name: object) -> None:
        self._entries = list(read_entries(lines, name))
        self._plurals = Plurals.declared(next((entry.header for entry in self._entries if entry.header), {}))
        self._open = [entry for entry in self._entries if entry.sources and not any(entry.targets)]
        self.segments = [Segment(entry.line, entry.sources) for entry in self._open]

    def fits(self, index: int, translations: Sequence[str]) -> bool:
        """A new sign breaks a string whose flags say it is formatted, even one with no placeholder."""
        entry = self._open[index]
        formatted = any(flag.endswith("-format") and not flag.startswith("no-") for flag in entry.flags)
        return not formatted or all(
            translation.count(sign) <= source.count(sign)
            for source, translation in zip(entry.sources, translations, strict=True)
            for sign in "%{}"
        )

    def render(self, translations: Sequence[Sequence[str] | None]) -> list[str]:
        filled = {entry.line: texts for entry, texts in zip(self._open, translations, strict=True)}
        lines = []
        for entry in self._entries:
            if entry.header is not None:  # the output is UTF-8, whatever the input was
                lines += [_OTHER_CHARSET.sub("UTF-8", line) for line in entry.lines]
            elif texts := filled.get(entry.line):
                lines += self._fill(entry, texts)
            else:
                lines += entry.lines
        return lines

    def _fill(self, entry: Entry, texts: Sequence[str]) -> list[str]:
        lines = list(entry.lines)
        start = next(index for index, line in enumerate(lines) if line.lstrip().startswith("msgstr"))
        stop = max(index for index, line in enumerate(lines) if line.strip()) + 1
        if len(texts) == 1:
            lines[start:stop] = _statement("msgstr", texts[0])
        else:
            plurals = self._plurals or Plurals(len(entry.targets))
            singular = plurals.singular if plurals.count > 1 else None
            lines[start:stop] = [
                line
                for form in range(plurals.count)
                for line in _statement(f"msgstr[{form}]", texts[form != singular])
            ]
        if "fuzzy" not in entry.flags:
            place = next(i for i, line in enumerate(lines) if line.lstrip().startswith(("#,", "#|", "msg")))
            if lines[place].lstrip().startswith("#,"):
                lines[place] = lines[place].replace("#,", "#, fuzzy,", 1)
            else:
                lines.insert(place, "#, fuzzy")
        return lines


def _statement(keyword: str, text: str) -> list[str]:
    strings = [f'"{polib.escape(line)}"' for line in re.findall(r"[^\n]*\n|[^\n]+", text)]
    return [f"{keyword} {strings[0]}"] if len(strings) == 1 else [f'{keyword} ""', *strings]
