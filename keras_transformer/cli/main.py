"""The `keras-transformer` command."""

import os
import sys
import warnings
from typing import Any

import typer
from typer.core import TyperCommand

from keras_transformer import __version__
from keras_transformer.cli.evaluate import attention, evaluate, score
from keras_transformer.cli.export import export, import_
from keras_transformer.cli.options import flag
from keras_transformer.cli.serve import ServeCommand, serve
from keras_transformer.cli.train import corpus, demo, distill, train
from keras_transformer.cli.translate import translate
from keras_transformer.errors import Adapted, Audience, UserError, listing
from keras_transformer.progress import logger

_DISTILLS = "Train a small, fast student on a teacher's translations."
_RESUMES = "The same command again resumes the run."


class _ReadsCorpora(TyperCommand):
    """Explains the files that are left over when the shell has expanded a glob."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if extra := super().parse_args(ctx, args):
            hint = " Put a glob in quotes, as in --corpus '*.po'." if all(map(os.path.exists, extra)) else ""
            ctx.fail(f"Got unexpected extra arguments ({listing(extra)}).{hint}")
        return []


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command("train", cls=_ReadsCorpora, help=f"Train a translator. {_RESUMES}")(train)
app.command("distill", cls=_ReadsCorpora, help=f"{_DISTILLS} {_RESUMES}")(distill)
app.command()(translate)
for _command in (evaluate, score, corpus):
    app.command(cls=_ReadsCorpora)(_command)
for _command in (attention, export):
    app.command()(_command)
app.command(cls=ServeCommand)(serve)
app.command("import")(import_)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: bool = flag("--version", "Print the version.", callback=_print_version, is_eager=True),
) -> None:
    """Train, export and serve the Transformer of "Attention Is All You Need"."""


def main() -> None:
    """Run the command. What the user can mend is printed as one message, with no traceback."""
    Audience.on_command_line = True
    usual_format = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> str:
        if issubclass(category, Adapted):  # A user needs no file name or line of code.
            return f"warning: {message}\n"
        return usual_format(message, category, *place, **more)

    warnings.formatwarning = format_warning
    try:
        app(prog_name="keras-transformer")
    except UserError as error:
        _fail(str(error))
    except OSError as error:  # A folder may not be writable, or the disk may be full.
        problem = error.strerror or str(error)
        _fail(f"{error.filename}: {problem}" if error.filename else problem)


def _fail(message: str) -> None:
    logger.error(message)
    sys.exit(1)
