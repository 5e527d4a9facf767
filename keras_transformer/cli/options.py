"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_PANEL = "Corpus"

AnyModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model folder, an export or HOST:PORT/NAME.")
]
Split = Annotated[str, typer.Option(help="The split of a --dataset.", rich_help_panel=_PANEL)]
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
