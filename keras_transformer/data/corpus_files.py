"""The corpus files that a path stands for, the languages that each has, and reading one in any direction."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from keras_transformer.data.readers.corpora import ParallelText, open_file
from keras_transformer.data.readers.report import (
    Approved,
    NoPairs,
    Reader,
    ReadOptions,
    Report,
    approved_pairs,
    row_languages,
)
from keras_transformer.errors import UserError
from keras_transformer.files.folders import files_of, is_glob, names_several
from keras_transformer.files.reading import COMPRESSED_SUFFIX, InputFile, check_encoding, preview
from keras_transformer.languages.tags import (
    Languages,
    SeveralLanguages,
    compatible,
    ending_language,
    in_another_script,
    known_tag,
    named_direction,
    normal_tag,
    spellings,
    usual_script,
    whole_tags,
)

# In a folder, only these names are corpora. A .txt or a .json file is more often a document.
_COMPILED = (".mo", ".gmo")
_CATALOGUES = (".po", *_COMPILED)
_EXPORTS = (*_CATALOGUES, ".tmx", ".tbx", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff", ".zip")
_TABLES = (".tsv", ".csv", ".xlsx", ".xlsm", ".jsonl", ".ndjson")
_SCRIPTS = {"latin": "-latn", "cyrillic": "-cyrl"}  # as in sr@latin.po


class CorpusFile(NamedTuple):
    """One file, or the two halves of a parallel text."""

    paths: tuple[Path, ...]
    directions: list[Languages]  # from its own source to each other language; none if it does not say
    is_empty: bool = False  # whether it is known to have no translation

    def reaches(self, wanted: Languages) -> bool:
        """Whether it has both languages, in whichever roles."""
        sources, targets = map(self._serving, wanted)
        return any(source != target for source in sources for target in targets)

    def reading(self, wanted: Languages | None) -> tuple[Languages | None, bool]:
        """For a direction that it `reaches`: the languages to `open` it with, and whether to turn it."""
        if wanted and len(self.directions) > 1:
            source, target = (own[0] if len(own := self._serving(tag)) == 1 else tag for tag in wanted)
            return (source, target), False
        return None, bool(wanted and self.directions and not all(map(serves, self.directions[0], wanted)))

    def open(self, options: ReadOptions, languages: Languages | None = None) -> Reader:
        options, files = replace(options, languages=languages), list(map(InputFile.at, self.paths))
        if options.encoding:
            check_encoding(options.encoding)
        if len(files) == 2:
            return ParallelText(files[0], files[1], options)
        if options.columns:
            with suppress(UserError):  # They may be meant for another table.
                return open_file(files[0], options)
        return open_file(files[0], replace(options, columns=None))

    def approved(self, wanted: Languages | None, options: ReadOptions, report: Report) -> Iterator[Approved]:
        """Its pairs in a direction that it `reaches`, or as it has them if it states no languages."""
        languages, is_reversed = self.reading(wanted)
        try:
            for pair in approved_pairs(self.open(options, languages), report):
                yield pair._replace(source=pair.target, target=pair.source) if is_reversed else pair
        except NoPairs:
            if not languages:  # A file of several languages may have no pair in just these two.
                raise

    def _serving(self, wanted: str) -> list[str]:
        return [tag for tag in dict.fromkeys(sum(self.directions, ())) if serves(tag, wanted)]


def serves(held: str, wanted: str) -> bool:
    """Whether text in `held` will do for `wanted`: de-AT for de, and zh-TW for zh-hant but not for zh."""
    held, wanted = normal_tag(held), normal_tag(wanted)
    if not compatible(held, wanted):
        return held in spellings((wanted,)) or wanted in spellings((held,))
    script = re.search(r"-([a-z]{4})\b", held)
    if script and script[0] not in wanted:
        return script[1] == usual_script(wanted)
    return not in_another_script(held, wanted)


def corpus_paths(path: Path) -> tuple[list[tuple[Path, ...]], list[Path]]:
    """The file, or what may be corpora among the files of a folder or a glob, and the other files.

    Tables come last, since that is where people keep corrections, and a later entry overrules an earlier one.
    """
    if not names_several(path):
        return [(InputFile.at(path).path,)], []
    found: list[tuple[Path, ...]] = []
    others: list[Path] = []
    halves = defaultdict[Path, list[Path]](list)
    listed = files_of(path)
    sources = {file.with_suffix("") for file in listed if file.suffix == ".po"}
    for file in listed:
        name = Path(COMPRESSED_SUFFIX.sub("", file.name).lower())
        if name.suffix in _COMPILED and file.with_suffix("") in sources:
            continue  # It has the same entries as its source, or older ones.
        if name.suffix in _EXPORTS + _TABLES or (is_glob(path) and name.suffix == path.suffix == ".txt"):
            found.append((file,))
        elif known_tag(name.suffix[1:]):
            halves[file.with_name(name.stem)].append(file)
        else:
            others.append(file)
    for files in halves.values():
        # Without English, main.ts and main.pl would pass for Tsonga and Polish.
        english = [one for one in files if re.search(r"(?i)\.en([-_]\w+)?(\.\w+)?$", one.name)][:1]
        if english and len(files) > 1:
            found += [(english[0], other) for other in files if other != english[0]]
        else:
            others += files
    return sorted(found, key=lambda paths: (InputFile(paths[0]).suffix in _TABLES, paths)), sorted(others)


def is_catalogue(path: Path) -> bool:
    return InputFile(path).suffix in _CATALOGUES


def is_blank(path: Path) -> bool:
    return not any(preview(chunk).strip() for chunk in InputFile.at(path).chunks())


def survey(paths: tuple[Path, ...], options: ReadOptions) -> CorpusFile:
    """Open it far enough to know its languages. It is an error if it is no corpus."""
    try:
        reader = CorpusFile(paths, []).open(options)
    except SeveralLanguages as several:
        return CorpusFile(paths, several.directions())
    languages = row_languages(reader) or reader.languages or named_direction(paths[0].name)
    if is_catalogue(paths[0]):
        languages = _with_locale(paths[0], languages)
    return CorpusFile(paths, [whole_tags(languages)] if languages else [])


def _with_locale(catalogue: Path, stated: Languages | None) -> Languages | None:
    """A catalogue's name or place tells what its header may not: de.po, sr@latin/LC_MESSAGES/app.po."""
    stem = Path(InputFile(catalogue).plain_name).stem
    in_locale = catalogue.parent.name == "LC_MESSAGES"
    name, _, variant = (catalogue.parent.parent.name if in_locale else stem).partition("@")
    # WordPress has admin-de_DE.po. Without a region, how-to.po would pass for Tongan.
    if not known_tag(name) and (ending := ending_language(name)) and not re.search("-[a-z]{2}$", name):
        name = ending
    if not (stated or known_tag(name) not in (None, "en")):
        return None
    source, target = whole_tags(stated or ("en", name))
    return source, target + _SCRIPTS.get(variant, "")
