"""Recognises a corpus's format, by content first and by name second, and reads parallel text."""

import codecs
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from unicodedata import normalize

from keras_transformer.data.readers.report import Pair, PluralPair, RawPair, Reader, ReadOptions, Report
from keras_transformer.data.readers.tables import (
    TABLE_SUFFIXES,
    DelimitedText,
    JsonLines,
    Workbook,
    find_separator,
)
from keras_transformer.data.readers.termbase import Tbx
from keras_transformer.data.readers.translation_memory import MoCorpus, PoCorpus, Tmx, Xliff
from keras_transformer.errors import UserError, argument, either, listing
from keras_transformer.files.gettext import looks_like_catalogue
from keras_transformer.files.reading import (
    BYTE_ORDER_MARKS,
    COMPILED_CATALOGUE,
    InputFile,
    check_encoding,
    preview,
    read_lines,
)
from keras_transformer.languages.tags import (
    Languages,
    SeveralLanguages,
    known_tag,
    matching,
    missing_languages,
    only_languages,
    short_tags,
)
from keras_transformer.progress import counted

_OpenReader = Callable[[InputFile, ReadOptions], Reader]
_BY_SUFFIX: dict[str, _OpenReader] = {
    ".tmx": Tmx,
    ".tbx": Tbx,
    ".xlf": Xliff,
    ".xliff": Xliff,
    ".po": PoCorpus,
    ".pot": PoCorpus,
    ".mo": MoCorpus,
    ".json": JsonLines,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
}
_BY_ROOT: dict[str, _OpenReader] = {"tmx": Tmx, "xliff": Xliff, "martif": Tbx, "tbx": Tbx}
_KEYED = (".properties", ".strings", ".resx", ".ftl", ".yml", ".yaml")  # messages in one language
_ROOT = re.compile(rf"<(?:\w+:)?({'|'.join(_BY_ROOT)})[\s>]")


def open_file(file: InputFile, options: ReadOptions) -> Reader:
    """The reader for a corpus in one file."""
    try:
        inner, reader = _identify(file)
        if reader is None:
            raise UserError(f"{inner} is empty. Check that it was saved or exported in full.")
        return reader(inner, options)
    except UserError as error:
        encoding = options.encoding
        if isinstance(error, SeveralLanguages) or not (encoding and _is_misread(file, encoding)):
            raise
        raise UserError(
            f"{file} is Unicode, and does not open with {argument('encoding', encoding)}. Leave that "
            "out, even to resume a run that was started with it: each file's encoding is detected."
        ) from error


def _is_misread(file: InputFile, encoding: str) -> bool:
    """Whether `encoding` is a legacy one, and the file begins in Unicode that is more than ASCII."""
    if check_encoding(encoding).startswith("utf"):
        return False
    head = file.head()
    if head.startswith(BYTE_ORDER_MARKS):
        return True
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        return False


def as_pairs(rows: Iterable[RawPair]) -> Iterator[Pair]:
    """A reader's pairs, in NFC and without surrounding space."""
    for row in rows:
        pair = Pair(normalize("NFC", row[0]).strip(), normalize("NFC", row[1]).strip(), row[2])
        if isinstance(row, PluralPair):
            pair = PluralPair.of(
                pair, tuple(normalize("NFC", one).strip() for one in row.sources), row.numbers
            )
        yield pair


def is_plain_text(file: InputFile, encoding: str | None) -> bool:
    """Whether `file` is running text in one language, not a corpus."""
    file, reader = _identify(file)
    if reader is not DelimitedText:
        return reader is None
    separator = find_separator(file, ReadOptions(encoding=encoding))
    return separator is None or (separator != "\t" and file.suffix not in TABLE_SUFFIXES)


def check_is_lines(file: InputFile) -> None:
    """Two catalogues may have equally many lines, and their keys and syntax would then pass for pairs."""
    text = preview(file.head()).lstrip()
    is_xml = text.startswith("<?xml") or (text.startswith("<") and file.suffix == ".xml")
    if looks_like_catalogue(text) or file.suffix in (".po", ".mo") or (is_xml and _ROOT.search(text)):
        raise UserError(
            f"{file} is no text of a sentence a line. A translated file of its kind has both languages: "
            f"read that alone, with {either('from_file', '--corpus')}."
        )
    if is_xml or file.suffix in _KEYED:
        raise UserError(
            f"{file} is no text of a sentence a line, and its format cannot be paired by key. "
            "Export the messages as XLIFF, PO or JSON."
        )


def _identify(file: InputFile) -> tuple[InputFile, _OpenReader | None]:
    """The file to read, which may be a zip's only member, and its reader. None if it is blank."""
    if file.is_zip():
        if file.suffix in (".xlsx", ".xlsm"):
            return file, Workbook
        if file.member:
            raise UserError(f"{file} is a zip inside a zip. Unpack the outer one.")
        members = file.members()
        names = {member.member for member in members}
        if "xl/workbook.xml" in names:
            return file, Workbook
        if names & {"content.xml", "word/document.xml"}:
            raise UserError(f"{file} is an OpenDocument or Word file. Save its table as .xlsx or .csv.")
        return _identify(members[0]) if len(members) == 1 else (file, ZippedText)
    if file.head().startswith(COMPILED_CATALOGUE):
        return file, MoCorpus
    text = next(filter(None, (preview(chunk).lstrip() for chunk in file.chunks())), "")
    if not text:
        return file, None
    if text.startswith("<") and (root := _ROOT.search(text)):
        return file, _BY_ROOT[root[1]]
    if text.lower().startswith(("<?xml", "<!doctype", "<html")):
        raise UserError(
            f"{file} is XML or HTML, but neither TMX nor XLIFF nor TBX. Export it as one of those."
        )
    if file.suffix in _BY_SUFFIX:
        return file, _BY_SUFFIX[file.suffix]
    if re.match(r'(\[\s*)?\{\s*"', text):
        return file, JsonLines
    if looks_like_catalogue(text):
        return file, PoCorpus
    return file, DelimitedText


class ParallelText:
    """Two text files, in which line N of one translates line N of the other."""

    kind = "parallel text"

    def __init__(self, source: InputFile, target: InputFile, options: ReadOptions) -> None:
        self._files = source.unzipped(), target.unzipped()
        self._encoding = options.encoding
        self._aligned = False
        self.languages = options.languages or named_languages(*self._files)

    def rows(self, report: Report) -> Iterator[RawPair]:
        # Count before the first pair is given out, since any pair may be misaligned if the counts differ.
        if not self._aligned:
            (sources, last_source), (targets, last_target) = map(self._count, self._files)
            # Editors leave blank lines at the end of one file and not the other.
            if max(last_source, last_target) > min(sources, targets):
                raise UserError(
                    f"{self._files[0]} has {counted(sources, 'line')} but {self._files[1]} has {targets:,}. "
                    "Line N of one must translate line N of the other: find the missing or extra lines."
                )
            self._aligned = True
        source, target = (read_lines(file, self._encoding) for file in self._files)
        return zip(source, target, itertools.count(1))

    def _count(self, file: InputFile) -> tuple[int, int]:
        """The number of lines, and the number of the last that is not blank."""
        count = last = 0
        for count, line in enumerate(read_lines(file, self._encoding), 1):
            if line and not line.isspace():
                last = count
        return count, last


def named_languages(source: InputFile, target: InputFile) -> tuple[str, str] | None:
    """The languages in names such as train.en and train.de.gz, or en.txt and de.txt."""
    first, second = (
        known_tag(file.plain_name.lower().removesuffix(".txt").rpartition(".")[2])
        for file in (source, target)
    )
    return short_tags(first, second) if first and second and first != second else None


class ZippedText(ParallelText):
    """The two sides of a corpus in a zip, as OPUS ships them: Books.de-en.de and Books.de-en.en."""

    def __init__(self, archive: InputFile, options: ReadOptions) -> None:
        members = archive.members()
        groups = [group for group in _by_stem(members) if len(group) > 1]
        if options.languages:
            wanted = options.languages
            fitting = [group for group in groups if all(matching(list(group), tag) for tag in wanted)]
            if groups and not fitting:
                raise missing_languages(archive, wanted, sorted({tag for group in groups for tag in group}))
            groups = fitting
        if len(groups) != 1:
            raise UserError(
                f"{archive} does not hold exactly one corpus. It has: "
                f"{listing(member.member for member in members) or 'no files'}. Unpack it and name the files."
            )
        tags, files = list(groups[0]), list(groups[0].values())
        languages = options.languages or only_languages(archive, [tags])
        sources, targets = matching(tags, *languages), matching(tags, *reversed(languages))
        if len(sources) != 1 or len(targets) != 1 or sources == targets:
            raise missing_languages(archive, languages, tags)
        super().__init__(files[sources[0]], files[targets[0]], replace(options, languages=languages))
        self._guessed = None if options.languages else languages

    def rows(self, report: Report) -> Iterator[RawPair]:
        if self._guessed:
            source, target = self._guessed
            reverse = argument("languages", target, source)
            report.note(f"Read from {source} to {target}. For the other way, pass {reverse}.")
        return super().rows(report)


def _by_stem(members: list[InputFile]) -> list[dict[str, InputFile]]:
    """Groups of files that differ only in a language suffix, by that suffix. In X.de-en.*, de comes first."""
    groups: dict[str, list[tuple[int, str, InputFile]]] = defaultdict(list)
    for member in members:
        stem, _, suffix = member.plain_name.lower().removesuffix(".txt").rpartition(".")
        named = re.split(r"[.-]", stem)[-2:]
        if suffix in named or known_tag(suffix):
            folder = (member.member or "").rpartition("/")[0]
            rank = named.index(suffix) if suffix in named else 2
            groups[f"{folder}/{stem}"].append((rank, suffix, member))
    return [
        {tag: file for _, tag, file in sorted(group, key=lambda row: row[0])} for group in groups.values()
    ]


@dataclass
class GivenPairs:
    """Pairs from Python or from a named data set. Each call of `pairs` gives them afresh."""

    kind: str
    pairs: Callable[[], Iterable[tuple[str, str]]]
    languages: Languages | None

    def rows(self, report: Report) -> Iterator[RawPair]:
        for number, pair in enumerate(self.pairs(), 1):
            match pair:
                case (str(source), str(target)):
                    yield source, target, number
                case _:
                    raise UserError(
                        f"Pair {number} is {pair!r:.80}. Each must be two strings: (source, target)."
                    )
