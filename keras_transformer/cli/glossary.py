"""The two-column file of `translate --glossary`."""

import json
from pathlib import Path

from keras_transformer.cli.corpora import Languages, direction, in_direction
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.errors import UserError
from keras_transformer.formats.files import InputFile, read_lines
from keras_transformer.formats.report import Report, excerpt
from keras_transformer.progress import say


def read_glossary(
    path: Path,
    encoding: str | None,
    stored: Languages,
    languages: Languages = None,
    columns: Languages = None,
) -> dict[str, str]:
    """Any corpus format will do. One that names its languages is read in the model's `stored` direction."""

    def opened(wanted: Languages) -> list[ParallelCorpus]:
        if path.suffix.lower() == ".json":
            return [ParallelCorpus.from_pairs(_json_object(path, encoding).items())]
        return [ParallelCorpus.from_file(path, languages=wanted, encoding=encoding, columns=columns)]

    corpus = in_direction(opened, stored, languages, pinned=bool(columns))[0]
    glossary, report = dict[str, str](), Report()
    for pair in corpus.read(report):
        if not (pair.source and pair.target):
            report.skip("blank on one or both sides", pair)
        elif glossary.setdefault(pair.source, pair.target) != pair.target:
            both = f"{glossary[pair.source]!r} and as {pair.target!r}"
            raise UserError(f"{path} translates {pair.source!r} as {both}. Keep one.")
    if not glossary:
        raise UserError(f"{path} has no terms. Give two columns: a source term, and its translation.")
    # A term that never matches makes no noise, so show how the file was read.
    first = " -> ".join(map(excerpt, next(iter(glossary.items()))))
    summary = f"Glossary entries: {len(glossary):,}{direction(corpus.languages)}. The first is {first}."
    say("\n  ".join([summary, *report.lines()]))
    return glossary


def _json_object(path: Path, encoding: str | None) -> dict[str, str]:
    try:
        terms = json.loads("\n".join(read_lines(InputFile.at(path), encoding)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(terms, dict) or not all(isinstance(term, str) for term in terms.values()):
        raise UserError(f'{path} must hold one object of terms, as in {{"dog": "Hund"}}.')
    return terms
