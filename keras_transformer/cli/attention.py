"""`keras-transformer attention`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_transformer.cli.startup import import_frameworks
from keras_transformer.cli.streams import check_output, open_output
from keras_transformer.errors import UserError
from keras_transformer.progress import say


def attention(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="One sentence, in quotes.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="F", help="An .html or a .png file.")],
    target: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A translation to read, in place of the model's own.")
    ] = None,
) -> None:
    """Draw every layer and head of the three attentions, for one sentence and its translation."""
    from keras_transformer.inference.options import check_attention_texts

    check_output(output)
    suffix = output.suffix.lower()
    if suffix not in (".html", ".htm", ".png"):
        raise UserError(f"The name {output} does not tell the format. End it in .html or .png.")
    check_attention_texts(text, target)

    say(f"Loading {model}")
    import_frameworks()
    from keras_transformer.translator import Translator
    from keras_transformer.visualization.attention_page import attention_page
    from keras_transformer.visualization.attention_sheet import attention_sheet

    found = Translator.load(model).attention(text, target)
    if found.truncated:
        say("warning: the translation was cut at its length limit")
    picture = attention_sheet(found) if suffix == ".png" else attention_page(found)
    with open_output(output) as stream:
        stream.buffer.write(picture)
    say(f"Wrote {output}")
