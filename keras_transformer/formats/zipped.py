"""The two sides of a corpus in a zip, as OPUS ships them: Books.de-en.de and Books.de-en.en."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Options, Row
from keras_transformer.formats.choices import listing, matching, missing_languages, only_languages
from keras_transformer.formats.files import InputFile
from keras_transformer.formats.languages import known_tag
from keras_transformer.formats.parallel import ParallelText
from keras_transformer.formats.report import Report


class ZippedText(ParallelText):
    def __init__(self, archive: InputFile, options: Options) -> None:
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

    def rows(self, report: Report) -> Iterator[Row]:
        if self._guessed:
            report.note(
                "Read from {0} to {1}. For the other way, pass --languages {1} {0}.".format(*self._guessed)
            )
        return super().rows(report)


def _by_stem(members: list[InputFile]) -> list[dict[str, InputFile]]:
    """The files that differ only in a language suffix, in the order that their name gives."""
    groups: dict[str, list[tuple[int, str, InputFile]]] = defaultdict(list)
    for member in members:
        stem, _, suffix = member.plain_name.lower().removesuffix(".txt").rpartition(".")
        named = re.split(r"[.-]", stem)[-2:]
        if suffix in named or known_tag(suffix):
            folder = (member.member or "").rpartition("/")[0]
            groups[f"{folder}/{stem}"].append((named.index(suffix) if suffix in named else 2, suffix, member))
    return [
        {tag: file for _, tag, file in sorted(group, key=lambda row: row[0])} for group in groups.values()
    ]
