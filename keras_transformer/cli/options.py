"""The options that name a corpus, shared by every command that reads one."""

from pathlib import Path
from typing import Annotated

import typer

from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.errors import UserError

_PANEL = "Corpus"

Source = Annotated[
    Path | None,
    typer.Option("--source", metavar="F", help="Source text, one sentence a line.", rich_help_panel=_PANEL),
]
Target = Annotated[
    Path | None,
    typer.Option("--target", metavar="F", help="Its translation, line for line.", rich_help_panel=_PANEL),
]
Corpora = Annotated[
    list[Path] | None,
    typer.Option(
        "--corpus",
        metavar="F",
        help="A TSV, CSV, XLSX, JSON Lines, TMX, XLIFF or PO file, or a zip. Repeatable.",
        rich_help_panel=_PANEL,
    ),
]
Dataset = Annotated[
    str | None,
    typer.Option("--dataset", metavar="NAME", help="A TensorFlow Datasets name.", rich_help_panel=_PANEL),
]
Languages = Annotated[
    tuple[str, str] | None,
    typer.Option(
        "--languages",
        metavar="SRC TGT",
        help="Source and target language, such as: en de. By default, what the files declare.",
        rich_help_panel=_PANEL,
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        help="The encoding of files that are neither UTF-8 nor UTF-16, such as cp1252.",
        rich_help_panel=_PANEL,
    ),
]
Columns = Annotated[
    tuple[str, str] | None,
    typer.Option(
        "--columns",
        metavar="SRC TGT",
        help="Source and target column of a table, by name or by number from 1.",
        rich_help_panel=_PANEL,
    ),
]


def check_sides(source: Path | None, target: Path | None) -> None:
    if (source is None) != (target is None):
        given, missing = ("--source", "--target") if target is None else ("--target", "--source")
        raise UserError(f"{given} needs {missing} too. For one file with both languages, use --corpus.")


def open_corpora(
    source: Path | None,
    target: Path | None,
    corpora: list[Path] | None,
    dataset: str | None,
    languages: tuple[str, str] | None,
    encoding: str | None,
    columns: tuple[str, str] | None,
    *,
    split: str,
) -> list[ParallelCorpus]:
    """The --source and --target pair, then each --corpus, then `split` of the --dataset."""
    check_sides(source, target)
    if source is None and not corpora and not dataset:
        raise UserError("No corpus given. Pass --source F --target F, or --corpus F, or --dataset NAME.")
    if columns and not corpora:
        raise UserError("--columns picks the columns of a table. Pass the table with --corpus.")
    opened = []
    if source is not None and target is not None:
        opened.append(ParallelCorpus.from_files(source, target, languages=languages, encoding=encoding))
    for path in corpora or ():
        corpus = ParallelCorpus.from_file(path, languages=languages, encoding=encoding, columns=columns)
        first = next((earlier.languages for earlier in opened if earlier.languages), None)
        if first and first != corpus.languages and first[::-1] == corpus.languages and not columns:
            # The first corpus sets the direction, whatever order a later file lists its languages in.
            corpus = ParallelCorpus.from_file(path, languages=first, encoding=encoding)
        opened.append(corpus)
    if dataset:
        opened.append(ParallelCorpus.from_dataset(dataset, split, languages=languages))
    return opened
