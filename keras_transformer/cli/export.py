"""`keras-transformer export`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_transformer.cli.startup import import_frameworks
from keras_transformer.progress import say


def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")],
    base_path: Annotated[Path, typer.Argument(metavar="BASE_PATH", help="The folder of numbered versions.")],
) -> None:
    """Write the next numbered SavedModel version, for TF Serving or `serve`, and print its folder."""
    import_frameworks()
    from keras_transformer.translator import Translator

    translator = Translator.load(model)
    say(f"Exporting {model}.")
    print(translator.export(base_path))
