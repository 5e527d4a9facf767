"""The `keras-transformer` command."""

import sys

import typer

from keras_transformer.errors import UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Train, export and serve the Transformer of "Attention Is All You Need"."""


# Each command is the function of the same name in the module of the same name.
for _name in ("demo", "train", "translate", "evaluate", "score", "corpus", "export", "serve"):
    try:
        app.command(_name)(getattr(__import__(f"keras_transformer.cli.{_name}", fromlist=[_name]), _name))
    except ModuleNotFoundError:
        continue


def main() -> None:
    try:
        app(prog_name="keras-transformer")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
