"""Gettext catalogues as corpora."""

from collections.abc import Iterator

from keras_transformer.formats.base import Options, Row
from keras_transformer.formats.choices import missing_languages
from keras_transformer.formats.files import InputFile, read_lines
from keras_transformer.formats.gettext import Entry, Plurals, declared_charset, read_entries
from keras_transformer.formats.languages import compatible, short_tags
from keras_transformer.formats.report import Pair, Report


class Catalogue:
    kind = "PO"

    def __init__(self, file: InputFile, options: Options) -> None:
        self._file, self._encoding = file, options.encoding
        header = next((entry.header for entry in self._entries()), None) or {}
        self._plurals = Plurals.declared(header) or Plurals()
        source, target = header.get("x-source-language") or "en", header.get("language", "").partition("@")[0]
        self.languages = wanted = options.languages
        self._backwards = False
        if target and not wanted:
            self.languages = None if source == target else short_tags(source, target)
        elif target and wanted and not compatible(target, wanted[1]):
            self._backwards = compatible(target, wanted[0])
            if not self._backwards:
                raise missing_languages(file, wanted, (source, target))

    def rows(self, report: Report) -> Iterator[Row]:
        for entry in self._entries():
            if entry.obsolete:
                report.skip("obsolete", f"line {entry.line}")
            elif entry.sources and "fuzzy" in entry.flags and any(entry.targets):
                report.skip("fuzzy", Pair(entry.sources[0], entry.targets[0], entry.line))
            else:
                for source, target in self._forms(entry):
                    if not (source.strip() and target.strip()):
                        report.skip("untranslated", Pair(source, target, entry.line))
                    else:
                        yield (
                            (target, source, entry.line) if self._backwards else (source, target, entry.line)
                        )

    def _entries(self) -> Iterator[Entry]:
        lines = read_lines(self._file, self._encoding, declared_charset(self._file.head()))
        return read_entries(lines, self._file)

    def _forms(self, entry: Entry) -> list[tuple[str, str]]:
        if len(entry.targets) == 1:  # a language with one form uses it for both numbers
            return [(source, entry.targets[0]) for source in entry.sources]
        singular = self._plurals.singular
        return [(entry.sources[form != singular], target) for form, target in enumerate(entry.targets)]
