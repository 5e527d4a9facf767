"""The corpus files that a path stands for, the languages that each has, and reading one in any direction."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from keras_transformer.data.corpus import ParallelCorpus, likely_languages
from keras_transformer.data.readers.report import Approved, NoPairs, ReadOptions, Report
from keras_transformer.errors import UserError
from keras_transformer.files.reading import COMPRESSED_SUFFIX, InputFile, preview
from keras_transformer.languages.tags import (
    Languages,
    SeveralLanguages,
    compatible,
    in_another_script,
    known_tag,
    normal_tag,
    spellings,
    usual_script,
    whole_tags,
)

# In a folder, only these names are corpora. A .txt or a .json file is more often a document.
_EXPORTS = (".tmx", ".tbx", ".po", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff", ".zip")
_TABLES = (".tsv", ".csv", ".xlsx", ".xlsm", ".jsonl", ".ndjson")
_SCRIPTS = {"latin": "-latn", "cyrillic": "-cyrl"}  # as in sr@latin.po


class CorpusFile(NamedTuple):
    """One file, or the two halves of a parallel text."""

    paths: tuple[Path, ...]
    directions: list[Languages]  # from its own source to each other language; none if it does not say

    def reaches(self, wanted: Languages) -> bool:
        """Whether it has both languages, in whichever roles."""
        sources, targets = map(self._serving, wanted)
        return any(source != target for source in sources for target in targets)

    def approved(self, wanted: Languages | None, options: ReadOptions, report: Report) -> Iterator[Approved]:
        """Its pairs in a direction that it `reaches`, or as it has them if it states no languages."""
        if wanted and len(self.directions) > 1:
            source, target = (own[0] if len(own := self._serving(tag)) == 1 else tag for tag in wanted)
            with suppress(NoPairs):
                yield from _open(self.paths, options, (source, target)).approved(report)
            return
        pairs = _open(self.paths, options).approved(report)
        if wanted and self.directions and not all(map(serves, self.directions[0], wanted)):
            pairs = (pair._replace(source=pair.target, target=pair.source) for pair in pairs)
        yield from pairs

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
    """The file, or what may be corpora in the folder and below it, and the folder's other files.

    Tables come last, since that is where people keep corrections, and a later entry overrules an earlier one.
    """
    if not path.is_dir():
        return [(InputFile.at(path).path,)], []
    found: list[tuple[Path, ...]] = []
    others: list[Path] = []
    halves = defaultdict[Path, list[Path]](list)
    for file in _files_in(path):
        name = Path(COMPRESSED_SUFFIX.sub("", file.name).lower())
        if name.suffix in _EXPORTS + _TABLES:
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


def _files_in(folder: Path) -> Iterator[Path]:
    """Without hidden ones, and those with which an office program locks a file."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$")))
        yield from filter(Path.is_file, files)


def is_blank(path: Path) -> bool:
    return not any(preview(chunk).strip() for chunk in InputFile.at(path).chunks())


def survey(paths: tuple[Path, ...], options: ReadOptions) -> CorpusFile:
    """Open it far enough to know its languages. It is an error if it is no corpus."""
    try:
        corpus = _open(paths, options)
    except SeveralLanguages as several:
        return CorpusFile(paths, several.directions())
    languages = corpus.row_languages or likely_languages(corpus)
    if InputFile(paths[0]).suffix == ".po":
        languages = _with_locale(paths[0], languages)
    return CorpusFile(paths, [whole_tags(languages)] if languages else [])


def _with_locale(catalogue: Path, stated: Languages | None) -> Languages | None:
    """A catalogue's name or place tells what its header may not: de.po, sr@latin/LC_MESSAGES/app.po."""
    in_locale = catalogue.parent.name == "LC_MESSAGES"
    name, _, variant = (catalogue.parent.parent.name if in_locale else catalogue.stem).partition("@")
    if not (stated or known_tag(name) not in (None, "en")):
        return None
    source, target = whole_tags(stated or ("en", name))
    return source, target + _SCRIPTS.get(variant, "")


def _open(
    paths: tuple[Path, ...], options: ReadOptions, languages: Languages | None = None
) -> ParallelCorpus:
    if len(paths) == 2:
        return ParallelCorpus.from_files(paths[0], paths[1], encoding=options.encoding)
    if options.columns:
        with suppress(UserError):  # They may be meant for another table.
            return ParallelCorpus.from_file(
                paths[0], languages=languages, encoding=options.encoding, columns=options.columns
            )
    return ParallelCorpus.from_file(paths[0], languages=languages, encoding=options.encoding)
