"""Finding which files are translations of which: by their names, or else by what they hold."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from babel import localedata

from keras_transformer.data.corpus_files import serves
from keras_transformer.data.corpus_folders import only_direction, passed_over
from keras_transformer.data.readers.collection import Collection, Part
from keras_transformer.data.readers.corpora import ParallelText
from keras_transformer.data.readers.report import Reader, ReadOptions
from keras_transformer.documents.corpora.blocks import Block
from keras_transformer.documents.corpora.pages import kind_of, open_pair, read_blocks
from keras_transformer.documents.file import PLAIN
from keras_transformer.errors import UserError, either, listing
from keras_transformer.files.folders import files_of, names_several, root_of
from keras_transformer.files.reading import COMPRESSED_SUFFIX, InputFile
from keras_transformer.languages.detection import clear_language, foreign_language
from keras_transformer.languages.tags import (
    Languages,
    compatible,
    known_tag,
    missing_languages,
    normal_tag,
    primary,
    short_tags,
    whole_tags,
)
from keras_transformer.progress import counted, tracked

# A language's code as a folder, or as the last part of a name: de/, index.de.md, README_pt-BR.md, train.de.
_CODE = r"([a-zA-Z]{2,3}(?:[-_](?:[a-zA-Z]{2}|[A-Za-z][a-z]{3}))?)"
_MARKS = [
    re.compile(rf"(?:^|(?<=/)|[._]){_CODE}(?=\.[A-Za-z]{{2,8}}$)"),
    re.compile(rf"(?:^|(?<=/)){_CODE}/"),
    re.compile(rf"\.{_CODE}$"),
]
_AFTER_HYPHEN = re.compile(rf"-{_CODE}(?=\.\w+$)")  # This counts only for a known language: see how-to.md.
_PROGRAMS = (".ts", ".pl", ".sh", ".cs", ".so", ".ps", ".ml", ".am", ".mk", ".rm", ".as", ".sv", ".tt")
_SAMPLE_FILES = 8
_MOSTLY = 0.8  # A folder is one of several languages if this share of its files lies under their codes.
# A renamed page and its source share this many landmarks, and this share, of those that so few pages have.
_LEAST_SHARED, _LEAST_SHARE, _MOST_PAGES = 4, 0.5, 3


class _Side(NamedTuple):
    """The files in one language, below `root`."""

    root: Path
    files: list[Path]
    language: str | None

    def name(self, file: Path) -> str:
        return COMPRESSED_SUFFIX.sub("", file.relative_to(self.root).as_posix())

    def key(self, file: Path) -> str:
        """The same for a file and its translation."""
        return _with_kind(self.unmarked(file), file)

    def unmarked(self, file: Path) -> str:
        """Its name without this side's language."""
        name = self.name(file)
        return next((rest for tag, rest in _marks(name, [*_MARKS, _AFTER_HYPHEN]) if self.has(tag)), name)

    def has(self, tag: str) -> bool:
        return bool(self.language and compatible(tag, self.language))


def open_translations(source: Path, target: Path, options: ReadOptions) -> Collection | None:
    """Two documents, folders or globs as a corpus. None for two files of lines."""
    if not (names_several(source) or names_several(target)):
        if not (kind_of(source) and kind_of(target)):
            return None
        source, target = InputFile.at(source).path, InputFile.at(target).path
        if (kind_of(source) == "JSON") != (kind_of(target) == "JSON"):
            raise UserError(f"Only one of {source} and {target} is JSON, so their texts cannot be paired.")
    elif not (names_several(source) and names_several(target)):
        file, folder = (target, source) if names_several(source) else (source, target)
        raise UserError(
            f"{folder} is a folder or a glob, but {InputFile.at(file)} is a file. Name two of a kind."
        )
    elif source.resolve() == target.resolve():
        return open_site(source, options) or _refuse(source, target)
    ours, theirs = (_texts(path) for path in (source, target))
    # Translations often lie in a folder inside the source's, or beside their sources.
    if set(theirs) < set(ours):
        ours = sorted(set(ours) - set(theirs))
    elif set(ours) < set(theirs):
        theirs = sorted(set(theirs) - set(ours))
    named = _named_language(source, target, ours), _named_language(target, source, theirs)
    languages = options.languages or named
    if options.languages and any(map(kind_of, ours)) and _are_swapped(named, options.languages):
        raise UserError(
            f"The direction is {languages[0]} to {languages[1]}, but by their paths the source {source} is "
            f"in {named[0]} and the target {target} in {named[1]}. Swap the two."
        )
    first, second = (
        _without_other_languages(_Side(root_of(path), files, language))
        for path, files, language in zip((source, target), (ours, theirs), languages, strict=True)
    )
    return _paired(first, second, options, by_name=names_several(source)) or _refuse(source, target)


def open_site(path: Path, options: ReadOptions) -> Collection | None:
    """The documents of one folder whose paths name their languages. None if it has no translations."""
    root = root_of(path)
    by_language = _by_language(_Side(root, [file for file in files_of(path) if kind_of(file)], None))
    unmarked = by_language.pop("", [])
    if not by_language:
        return None
    if unmarked:  # A site's first language has no mark.
        own = _shown_language(unmarked, options.encoding) or "en"
        by_language = {own: []} | by_language
        by_language[own] += unmarked
    first = max(by_language, key=lambda tag: (bool(unmarked) and tag == own, primary(tag) == "en"))
    wanted = options.languages or only_direction(path, [(first, tag) for tag in by_language if tag != first])
    if not wanted:
        return None
    source, target = whole_tags(wanted)
    sources = [source] if source in by_language else _serving(by_language, source)[:1]
    targets = _serving([tag for tag in by_language if tag not in sources], target)
    if not (sources and targets):
        raise missing_languages(path, wanted, by_language)
    ours = _Side(root, by_language[sources[0]], sources[0])
    files = [file for tag in targets for file in by_language[tag]]
    theirs = _Side(root, files, targets[0] if len(targets) == 1 else target)
    return _paired(ours, theirs, replace(options, languages=wanted), by_name=True)


def _serving(tags: Iterable[str], wanted: str) -> list[str]:
    """As with catalogues, de stands for de-DE and de-CH together, while pt-BR stands only for itself."""
    found = [tag for tag in tags if compatible(tag, wanted)]
    if "-" in wanted and wanted in found:
        return [wanted]
    return [tag for tag in found if serves(tag, wanted)] or found[:1]


def _are_swapped(named: Sequence[str | None], wanted: Languages) -> bool:
    source, target = map(primary, wanted)
    return source != target and [tag and primary(tag) for tag in named] == [target, source]


def _refuse(source: Path, target: Path) -> Collection:
    raise UserError(
        f"No file in {source} has a translation in {target}. They are paired by name, and may be HTML, "
        "Markdown, Word, subtitles, JSON or lines of text. For files that have both languages, such as PO, "
        f"use {either('from_file', '--corpus')}."
    )


def _texts(path: Path) -> list[Path]:
    """The documents and the files of lines."""

    def is_text(file: Path) -> bool:
        suffix = InputFile(file).suffix
        return bool(kind_of(file) or suffix in PLAIN or (_language(suffix[1:]) and suffix not in _PROGRAMS))

    if not names_several(path):
        return [path]
    # A glob such as *.pl asks for those very files.
    return [file for file in files_of(path) if is_text(file) or file.suffix == path.suffix != ""]


def _language(name: str) -> str | None:
    """Three letters count only for a language that has no shorter code, such as hsb, so est/ is none."""
    code = re.split("[-_]", name)[0]
    if len(code) == 3:
        return normal_tag(name) if code.isalpha() and code.islower() and localedata.exists(code) else None
    return known_tag(name)


def _marks(name: str, patterns: Iterable[re.Pattern[str]] = _MARKS) -> Iterator[tuple[str, str]]:
    """Each language that a path may name, and the path without it."""
    for match in (match for pattern in patterns for match in pattern.finditer(name)):
        if tag := _language(match[1]):
            yield tag, name[: match.start()] + name[match.end() :]


def _with_kind(name: str, file: Path) -> str:
    """A translation of page.md may be page.mdx."""
    kind = kind_of(file)
    return f"{name.rpartition('.')[0]}.{kind}".casefold() if kind else name.casefold()


def _by_language(site: _Side) -> dict[str, list[Path]]:
    """The files that have a translation or a source, by language, and under "" those that name none.

    A folder such as it/ or os/ names a language only if the same page is found without it, or in another.
    """
    versions: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in site.files:
        for tag, rest in [("", site.name(file)), *_marks(site.name(file))]:
            versions[_with_kind(rest, file)].setdefault(tag, file)
    for key, own in _after_hyphens(site, versions):
        versions[key] = own | versions[key]
    found: dict[str, list[Path]] = defaultdict(list)
    for tag, file in (one for own in versions.values() if len(own) > 1 for one in own.items()):
        found[tag].append(file)
    # A page that is in one language alone, or was renamed, belongs to a language that others have shown.
    placed = {file for files in found.values() for file in files}
    for file in (file for file in site.files if file not in placed):
        tag = next((tag for tag, _ in _marks(site.name(file)) if tag in found), "")
        if tag in found:
            found[tag].append(file)
    return dict(found)


def _after_hyphens(
    site: _Side, versions: dict[str, dict[str, Path]]
) -> Iterator[tuple[str, dict[str, Path]]]:
    """The versions of each page that are named as README-de.md is.

    user-id.md is no Indonesian user.md, so there must be three of them, or texts in two languages.
    """
    found: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in filter(kind_of, site.files):
        for tag, rest in _marks(site.name(file), [_AFTER_HYPHEN]):
            found[_with_kind(rest, file)].setdefault(tag, file)
    for key, own in found.items():
        files = [*own.values(), *filter(None, [versions.get(key, {}).get("")])]
        if len(own) > 2 or (
            len(files) > 1 and len({_shown_language([one], None) for one in files} - {None}) > 1
        ):
            yield key, own


def _without_other_languages(side: _Side) -> _Side:
    """The source's folder may also hold fr/ and index.ja.md."""
    found = _by_language(side)
    others = {file for tag, files in found.items() if tag and not side.has(tag) for file in files}
    is_clear = "" in found or any(map(side.has, found))
    if not (is_clear or side.language) and len(found) > 1 and len(others) > _MOSTLY * len(side.files):
        raise UserError(
            f"{side.root} holds several languages: {listing(sorted(found))}. Name the folder of one, or read "
            f"them all with {either('all_from_file', '--corpus')}."
        )
    return side._replace(files=[file for file in side.files if file not in others]) if is_clear else side


def _named_language(path: Path, other: Path, files: Sequence[Path]) -> str | None:
    """The language in a part of the path that the other side's lacks, or in the names of most files."""
    own, others = (
        one.absolute().parts if names_several(one) else one.absolute().parent.parts for one in (path, other)
    )
    endings = Counter(tag for file in files for tag in dict(_marks(COMPRESSED_SUFFIX.sub("", file.name))))
    named = [tag for tag, count in endings.most_common(1) if 2 * count > len(files)]
    folders = [tag for part in reversed(own) if part not in others and (tag := _language(part))]
    return next(iter([*folders, *named]), None)


def _shown_language(files: Sequence[Path], encoding: str | None) -> str | None:
    """The language that most of a few pages are clearly in. `lang` is often left as it was in the source."""
    pages = [file for file in files if kind_of(file)]
    found = Counter(
        clear_language(_prose(_blocks(file, encoding))) for file in pages[:: len(pages) // _SAMPLE_FILES + 1]
    )
    return next((tag for tag, _ in found.most_common() if tag), None)


def _blocks(file: Path, encoding: str | None) -> list[Block]:
    with suppress(UserError):  # Reading its pairs will say what is wrong with it.
        return read_blocks(file, encoding)
    return []


def _prose(blocks: Iterable[Block]) -> str:
    return " ".join(sorted((block.prose for block in blocks), key=len, reverse=True))


def _paired(source: _Side, target: _Side, options: ReadOptions, by_name: bool) -> Collection | None:
    if not options.languages:
        source, target = (
            side._replace(language=side.language or _shown_language(side.files, options.encoding))
            for side in (source, target)
        )
    two: Languages | None = options.languages
    if not two and source.language and target.language and source.language != target.language:
        two = short_tags(source.language, target.language)
    pairs = _same_names(source, target) if by_name else {target.files[0]: source.files[0]}
    renamed = dict(_renamed(*_left(source, target, pairs), options.encoding))
    pairs |= renamed
    if not pairs:
        return None
    notes = [
        f"Paired {counted(len(pairs), 'file')}" + (f", {len(renamed):,} by content." if renamed else ".")
    ]
    for side, reason in zip(
        _left(source, target, pairs), ("having no translation", "having no source"), strict=True
    ):
        notes += passed_over(reason, side.files, side.root)
    options = replace(options, languages=two)
    parts = [
        Part(target.name(file), (pairs[file], file), partial(_open, pairs[file], file, options))
        for file in sorted(pairs)
    ]
    return Collection(parts, two, notes if by_name else ())


def _open(source: Path, target: Path, options: ReadOptions) -> Reader:
    if kind_of(source):
        return open_pair(source, target, options)
    return ParallelText(InputFile.at(source), InputFile.at(target), options)


def _same_names(source: _Side, target: _Side) -> dict[Path, Path]:
    """The source of each target that has one of the same name, apart from their languages."""
    # Of index.md and index.en.md, the one that names the language comes last, and wins.
    sources = {source.key(file): file for file in sorted(source.files, key=lambda file: len(file.name))}
    # A source may have a translation for each region.
    marked = {file: target.key(file) for file in target.files if target.unmarked(file) != target.name(file)}
    taken = set(marked.values())
    targets = marked | {file: key for file in target.files if (key := target.key(file)) not in taken}
    return {file: sources[key] for file, key in targets.items() if sources.get(key, file) != file}


def _left(source: _Side, target: _Side, pairs: dict[Path, Path]) -> tuple[_Side, _Side]:
    """Each side with only its files that have no partner."""
    taken = {*pairs, *pairs.values()}
    first, second = (
        side._replace(files=[one for one in side.files if one not in taken]) for side in (source, target)
    )
    return first, second


def _renamed(source: _Side, target: _Side, encoding: str | None) -> Iterator[tuple[Path, Path]]:
    """Each page with its source, if they share far more rare landmarks than either does with another."""
    if not all(any(map(kind_of, side.files)) for side in (source, target)):
        return
    ours, theirs = (_pages_with_each_landmark(side, encoding) for side in (source, target))
    shared = Counter[tuple[Path, Path]]()
    totals = Counter[Path]()
    for landmark in sorted(ours.keys() & theirs.keys()):
        if max(len(ours[landmark]), len(theirs[landmark])) <= _MOST_PAGES:
            shared.update((new, old) for new in theirs[landmark] for old in ours[landmark])
            totals.update([*theirs[landmark], *ours[landmark]])
    for (new, old), count in shared.items():
        is_main = count > _LEAST_SHARE * max(totals[new], totals[old])
        rivals = (own for two, own in shared.items() if (two[0] == new) != (two[1] == old))
        if (
            count >= _LEAST_SHARED
            and is_main
            and kind_of(new) == kind_of(old)
            and 2 * max(rivals, default=0) <= count
        ):
            yield new, old


def _pages_with_each_landmark(side: _Side, encoding: str | None) -> dict[str, list[Path]]:
    pages = defaultdict(list)
    for file in tracked(filter(kind_of, side.files), "Looking for renamed pages"):
        blocks = _blocks(file, encoding)
        if not (side.language and foreign_language(_prose(blocks), [normal_tag(side.language)])):
            for landmark in set().union(*(block.landmarks for block in blocks)):
                pages[landmark].append(file)
    return pages
