"""How users hear of a mistake, or of a choice made for them."""

import difflib
from collections.abc import Collection, Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it with no traceback."""


class Adapted(UserWarning):
    """The input did not fit a setting, and work goes on in the way that the message says."""


def check_names(given: Iterable[str], known: Collection[str], kind: str) -> None:
    """Refuse a name that is not known, and suggest the nearest."""
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The choices are {', '.join(sorted(known))}."
            raise UserError(f"There is no {kind} {name!r}. {hint}")
