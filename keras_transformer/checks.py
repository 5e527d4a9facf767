"""Checks of arguments and settings. Each error names the setting, its value and what is allowed."""

import difflib
import math
import os
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from pathlib import Path

from keras_transformer.errors import UserError


def check_size(name: str, value: object, smallest: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < smallest:
        raise UserError(f"{name} is {value!r}; it must be a whole number, at least {smallest}.")


def check_rate(name: str, value: object) -> None:
    if not 0 <= _number(value) < 1:
        raise UserError(f"{name} is {value!r}; it must be a number, at least 0 and below 1.")


def check_amount(name: str, value: object, zero: bool = False) -> None:
    if not (0 < _number(value) < math.inf or (zero and _number(value) == 0)):
        raise UserError(f"{name} is {value!r}; it must be a number {'of at least' if zero else 'above'} 0.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UserError(f"{name} is {value!r}; it must be true or false.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{name} is {value!r}; it must be one of {', '.join(choices)}.")


def check_names(given: Iterable[str], known: Collection[str], kind: str) -> None:
    """Refuse a name that is not known, and suggest the nearest."""
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The choices are {', '.join(sorted(known))}."
            raise UserError(f"There is no {kind} {name!r}. {hint}")


def as_texts(texts: object, name: str = "texts") -> list[str]:
    """`texts` as a list of strings. One string is refused, or it would pass for a list of characters."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise UserError(f"Pass a list of {name}, not one {type(texts).__name__}, as in ['A dog runs.'].")
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise UserError(f"Item {index} of the {name} is {type(text).__name__}, not str.")
    return listed


def well_formed(text: str) -> str:
    """With `?` for each lone surrogate, which a Python string may hold but UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def as_path(name: str | os.PathLike) -> Path:
    """A path with `~` expanded. `Path.expanduser` would raise for Excel's `~$memory.xlsx`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _number(value: object) -> float:
    """`value` as a float. Anything that is not a number gives NaN, which fails every range check."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
