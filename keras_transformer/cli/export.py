"""`keras-transformer export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from keras_transformer.cli.startup import import_frameworks
from keras_transformer.errors import UserError
from keras_transformer.progress import say


def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")],
    base_path: Annotated[Path, typer.Argument(metavar="BASE_PATH", help="The folder of numbered versions.")],
    kind: Annotated[Literal["savedmodel", "ctranslate2"], typer.Option("--format")] = "savedmodel",
    quantization: Annotated[
        Literal["float32", "int8"], typer.Option(help="Of the weights, for ctranslate2.")
    ] = "float32",
) -> None:
    """Write the next numbered version, for TF Serving, `serve` or CTranslate2, and print its folder."""
    if kind == "savedmodel" and quantization != "float32":
        raise UserError("--quantization needs --format ctranslate2.")
    import_frameworks()
    from keras_transformer.export.ctranslate2_model import export_ctranslate2
    from keras_transformer.translator import Translator

    translator = Translator.load(model)
    say(f"Exporting {model}.")
    if kind == "ctranslate2":
        print(export_ctranslate2(translator._bundle, base_path, quantization))
    else:
        print(translator.export(base_path))
