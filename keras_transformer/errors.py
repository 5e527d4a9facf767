"""How users hear of a mistake, or of a choice made for them."""

from collections.abc import Iterable

_EXAMPLE_WIDTH = 60
_MAX_LISTED = 30


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it with no traceback."""


class Adapted(UserWarning):
    """The input did not fit a setting, and work goes on in the way that the message says."""


class Audience:
    """Who reads the messages. The command's `main` sets this, once for the process."""

    on_command_line = False


def either(python: str, command_line: str) -> str:
    """The words that suit the caller."""
    return command_line if Audience.on_command_line else python


def argument(name: str, *values: object) -> str:
    """An option as the caller would write it: `languages=('en', 'de')`, or `--languages en de`."""
    python = f"{name}={values[0] if len(values) == 1 else values!r}" if values else f"`{name}`"
    return either(python, " ".join([f"--{name}", *map(str, values)]))


def excerpt(text: str) -> str:
    """The start of `text`, quoted, with control characters escaped."""
    return repr(text if len(text) <= _EXAMPLE_WIDTH else text[:_EXAMPLE_WIDTH] + "...")


def listing(choices: Iterable[object], most: int = _MAX_LISTED) -> str:
    """The first few `choices`, for a message."""
    names = [f"{choice!s:.80}" for choice in choices]
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")
