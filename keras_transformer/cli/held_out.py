"""What `evaluate` and `score` share: a model, and pairs read in its direction with none dropped."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_transformer.cli import options
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.report import Report
from keras_transformer.errors import UserError
from keras_transformer.progress import say
from keras_transformer.text.languages import compatible

Languages = tuple[str, str] | None
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder, an export or HOST:PORT/NAME.")]
Split = Annotated[str, typer.Option(help="The split of a --dataset.", rich_help_panel="Corpus")]


def read_pairs(
    model: Any,
    source: Path | None,
    target: Path | None,
    corpora: list[Path] | None,
    dataset: str | None,
    languages: tuple[str, str] | None,
    encoding: str | None,
    columns: tuple[str, str] | None,
    split: str,
) -> tuple[list[tuple[str, str]], str | None]:
    """All pairs, and the target language if anything declares it."""

    def opened(direction: tuple[str, str] | None) -> list[ParallelCorpus]:
        return options.open_corpora(
            source, target, corpora, dataset, direction, encoding, columns, split=split
        )

    stored = getattr(model, "languages", None)
    found = in_direction(opened, stored, languages, pinned=bool(columns or source))
    declared = next((corpus.languages for corpus in found if corpus.languages), None)

    pairs: list[tuple[str, str]] = []
    for corpus in found:
        report = Report()
        pairs += (pair[:2] for pair in corpus._read(report))
        for line in report.lines():
            say(f"{corpus._name}: {line}")
    if not pairs:
        raise UserError(f"{found[0]._name} has no pairs.")
    return pairs, (declared or stored or (None, None))[1]


def in_direction(
    opened: Callable[[Languages], list[ParallelCorpus]], stored: Languages, languages: Languages, pinned: bool
) -> list[ParallelCorpus]:
    """The corpora in the model's `stored` direction, unless `languages` or `pinned` sides say otherwise."""
    try:
        found = opened(languages)
    except UserError:  # a file with three languages, say, of which the model names two
        if languages or not stored:
            raise
        found = opened(stored)
    declared = next((corpus.languages for corpus in found if corpus.languages), None)
    if stored and declared and not all(map(compatible, stored, declared)):
        if not (languages or pinned) and all(map(compatible, stored, declared[::-1])):
            return opened(stored)
        say("Note: the model translates {} to {}, and the corpus is {} to {}.".format(*stored, *declared))
    return found
