"""The corpus files of a folder or a glob, as one corpus for each direction."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from keras_transformer.data.corpus_files import (
    CorpusFile,
    corpus_paths,
    is_blank,
    is_catalogue,
    serves,
    survey,
)
from keras_transformer.data.readers.collection import Collection, Part
from keras_transformer.data.readers.report import ReadOptions, Report
from keras_transformer.errors import UserError, argument, listing
from keras_transformer.files.folders import root_of
from keras_transformer.languages.detection import clear_language
from keras_transformer.languages.tags import (
    Languages,
    SeveralLanguages,
    compatible,
    distinct_tags,
    missing_languages,
    normal_tag,
    primary,
    short_tags,
    usual_script,
)
from keras_transformer.progress import Progress, counted

_SAMPLE = 100  # the pairs that show a file's languages
_NAMED = 5  # the files that a note names


class SeveralDirections(SeveralLanguages):
    """The files of a folder are in more than one direction, and none was chosen."""

    def __init__(self, name: object, directions: list[Languages]) -> None:
        super().__init__(name, list(dict.fromkeys(itertools.chain(*directions))), directions, None)
        self._directions = directions

    def directions(self, source: str | None = None) -> list[Languages]:
        both_ways = [*self._directions, *(two[::-1] for two in self._directions)]
        return [two for two in both_ways if compatible(two[0], source)] if source else self._directions


def open_folder(path: Path, options: ReadOptions) -> Collection | None:
    """The files that have `options.languages`, or else their only direction. None if there is no corpus."""
    root, (candidates, others) = root_of(path), corpus_paths(path)
    files, notes = _surveyed(candidates, replace(options, languages=None))
    notes += passed_over("having no translations", [one.paths[0] for one in files if one.is_empty], root)
    files = [one for one in files if not one.is_empty]
    if not files:
        if notes:
            raise UserError("\n  ".join([f"{path} has no corpus that can be read.", *notes]))
        return None
    stated, unstated = [one for one in files if one.directions], [one for one in files if not one.directions]
    wanted = options.languages or only_direction(path, [two for file in stated for two in file.directions])
    chosen = {file.paths: file.reading(wanted) for file in _reaching(stated, wanted)} if wanted else {}
    unknown = []
    for file in unstated:
        # Beside files that say what they hold, any table might be a list of prices.
        found = _languages_shown(file, options) if stated else None
        if not stated or (wanted and found and set(found) == set(map(primary, wanted))):
            chosen[file.paths] = None, bool(wanted and found and found[0] != primary(wanted[0]))
        elif not found:
            unknown.append(file.paths[0])
    if wanted and not chosen:
        raise missing_languages(
            path, wanted, sorted({tag for one in stated for tag in sum(one.directions, ())})
        )
    parts = []
    for file in (file for file in files if file.paths in chosen):
        languages, is_reversed = chosen[file.paths]
        name = file.paths[-1].relative_to(root).as_posix()
        parts.append(Part(name, file.paths, partial(file.open, options, languages), is_reversed))
    notes.insert(0, f"Read {counted(len(parts), 'file')}.")
    notes += passed_over("not being a corpus", others, root)
    notes += passed_over(f"unknown languages (name one with {argument('corpus')} to read it)", unknown, root)
    return Collection(parts, wanted, notes)


def passed_over(reason: str, files: Sequence[Path], root: Path) -> list[str]:
    """A note on these files, if there are any."""
    names = listing((file.relative_to(root) for file in files), _NAMED)
    return [f"Passed over {counted(len(files), 'file')} for {reason}: {names}"] if files else []


def only_direction(name: object, directions: Sequence[Languages]) -> Languages | None:
    """The one direction of files in these `directions`. It is the commoner, if some are in its reverse."""
    # A project's en_GB is no translation, unless it has no other.
    directions = [two for two in directions if primary(two[0]) != primary(two[1])] or directions
    tags = set(itertools.chain(*directions))
    # Without a script of its own, sr would take in sr@latin.
    divided = {primary(tag) for tag in tags if not serves(tag, primary(tag))} & tags
    spelled = {tag: f"{tag}-{usual_script(tag)}" if tag in divided else tag for tag in tags}
    names = distinct_tags([(spelled[source], spelled[target]) for source, target in set(directions)])
    names = {tag: names[own] if serves(tag, names[own]) else own for tag, own in spelled.items()}
    # The direction into es reads es_AR and es_MX too, so they are no directions of their own.
    targets = {target for source, target in directions if primary(source) != primary(target)}
    names |= {
        tag: names[primary(tag)]
        for tag in targets
        if primary(tag) in targets and serves(tag, names[primary(tag)])
    }
    found: list[Languages] = []
    for two, _ in Counter((names[source], names[target]) for source, target in directions).most_common():
        found += [] if two[::-1] in found else [two]
    if len(found) > 1:
        raise SeveralDirections(name, found)
    return short_tags(*found[0]) if found else None


def _reaching(files: Sequence[CorpusFile], wanted: Languages) -> list[CorpusFile]:
    """Where there is a pt_BR, asking for that does not also give pt."""
    found = [file for file in files if file.reaches(wanted)]
    for tag in map(normal_tag, wanted):
        if "-" in tag:
            found = [file for file in found if tag in sum(file.directions, ())] or found
    return found


def _surveyed(
    candidates: Sequence[tuple[Path, ...]], options: ReadOptions
) -> tuple[list[CorpusFile], list[str]]:
    """The files that open, and a note on each that does not."""
    files, notes = list[CorpusFile](), list[str]()
    with Progress("Opening files", len(candidates)) as shown:
        for done, paths in enumerate(candidates):
            shown.update(done)
            states = tuple((one.st_mtime_ns, one.st_size, one.st_ino) for one in map(Path.stat, paths))
            try:
                files += filter(None, [_survey(paths, options, states)])
            except UserError as error:
                notes.append(f"Passed over a file. {error}")
    return files, notes


@lru_cache(maxsize=100_000)
def _survey(paths: tuple[Path, ...], options: ReadOptions, states: object) -> CorpusFile | None:
    """Each direction of a folder asks for all its files again. `states` tell whether they have changed."""
    if is_blank(paths[0]):
        return None
    file = survey(paths, options)
    if is_catalogue(paths[0]):  # Projects keep templates, and languages that nobody has begun.
        with suppress(UserError):  # Reading its pairs will say what is wrong with it.
            return file._replace(is_empty=next(file.open(options).rows(Report()), None) is None)
    return file


def _languages_shown(file: CorpusFile, options: ReadOptions) -> Languages | None:
    with suppress(UserError):
        rows = list(itertools.islice(file.open(options).rows(Report()), _SAMPLE))
        source, target = (clear_language(" ".join(row[:2][side] for row in rows)) for side in (0, 1))
        if source and target and source != target:
            return source, target
    return None
