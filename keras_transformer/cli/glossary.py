"""The two-column file of `translate --glossary`."""

from pathlib import Path

from keras_transformer.cli.held_out import Languages, in_direction
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.report import Report
from keras_transformer.errors import UserError
from keras_transformer.progress import say


def read_glossary(path: Path, encoding: str | None, stored: Languages) -> dict[str, str]:
    """Any corpus format will do. One that names its languages is read in the model's direction."""

    def opened(direction: Languages) -> list[ParallelCorpus]:
        return [ParallelCorpus.from_file(path, languages=direction, encoding=encoding)]

    glossary, report = dict[str, str](), Report()
    for pair in in_direction(opened, stored, None, pinned=False)[0].read(report):
        if not (pair.source and pair.target):
            report.skip("blank on one or both sides", pair)
        elif glossary.setdefault(pair.source, pair.target) != pair.target:
            raise UserError(
                f"{path} translates {pair.source!r} as {glossary[pair.source]!r} and as {pair.target!r}. "
                "Keep one."
            )
    if not glossary:
        raise UserError(f"{path} has no terms. Give two columns: a source term, and its translation.")
    for line in report.lines() if report.skipped else ():
        say(f"{path.name}: {line}")
    return glossary
