"""`keras-transformer import`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_transformer.cli.corpora import direction
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.progress import say


def import_(
    name: Annotated[
        str, typer.Argument(metavar="NAME_OR_FOLDER", help="On Hugging Face, or on this machine.")
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model folder to write.")],
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Goes before every input.")] = "",
    languages: Annotated[
        tuple[str, str] | None, typer.Option(metavar="SRC TGT", help="By default, what the model declares.")
    ] = None,
) -> None:
    """Turn a published OPUS-MT or T5 checkpoint into a model folder."""
    import_frameworks()
    from keras_transformer.pretrained.importing import import_model

    say(f"Importing {name}.")
    bundle = import_model(name, out, prefix, languages)
    say(f"The model is in {out}: {bundle.model.count_params():,} parameters{direction(bundle.languages)}.")
