"""The options of a search, and their limits."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from keras_transformer.checks import check_flag
from keras_transformer.errors import UserError

MAX_BEAM_SIZE = 16  # also N, the width of the `beam_search` signature's outputs
MAX_SOURCE_PIECES = 512
MAX_OUTPUT_PIECES = 1024
MAX_TEXT_BYTES = 32_768  # of a text, a target prefix and a row's glossary
MAX_ALIGNED_WORDS = 4096
MAX_TERMS, MAX_TERM_WORDS, MAX_TERM_PIECES = 16, 12, 32  # in a sentence; of a source term; of its translation
EXTRA_LENGTH = 50  # section 6.1: the output is at most the input's length + 50

# Python refuses a value outside its range. The graph clamps it, so that one client cannot fail another.
RANGES: dict[str, tuple[float, float]] = {
    "beam_size": (1, MAX_BEAM_SIZE),
    "n_best": (1, MAX_BEAM_SIZE),
    "length_penalty": (0.0, 5.0),
    "max_length": (1, MAX_OUTPUT_PIECES),
    "no_repeat_ngram": (0, 8),
    "temperature": (0.0, 10.0),
    "top_k": (0, 2**31 - 1),
    "top_p": (0.0, 1.0),
    "seed": (0, 2**31 - 1),
}

INPUTS = {
    **dict.fromkeys(("text", "target", "target_prefix", "glossary"), "string"),
    **{name: "int32" if isinstance(low, int) else "float32" for name, (low, _) in RANGES.items()},
    **dict.fromkeys(("split", "align"), "bool"),
}
UNSET = {"string": b"", "int32": -1, "float32": -1.0, "bool": False}
# REST clients must send every input, so a released signature never gains one.
SIGNATURES = {
    "serving_default": ("text",),
    "beam_search": (
        *("text", "beam_size", "max_length", "no_repeat_ngram", "length_penalty"),
        *("split", "target_prefix", "glossary"),
    ),
    "sample": ("text", "temperature", "top_k", "top_p", "seed"),
    "score": ("text", "target"),
}


def check_option(name: str, value: object) -> None:
    low, high = RANGES[name]
    kind, words = (Integral, "a whole number") if isinstance(low, int) else (Real, "a number")
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= float(value) <= high:
        raise UserError(f"{name} is {value!r}; it must be {words} from {low} to {high}.")


def checked_options(**options: Any) -> dict[str, Any]:
    """Those that are given."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        check_option(name, value)
    return given


@dataclass(frozen=True)
class SearchSettings:
    """The defaults stored with a model; these are the paper's (section 6.1)."""

    beam_size: int = 4
    length_penalty: float = 0.6
    split: bool = True  # whether texts may be translated sentence by sentence

    def __post_init__(self) -> None:
        check_option("beam_size", self.beam_size)
        check_option("length_penalty", self.length_penalty)
        check_flag("split", self.split)
