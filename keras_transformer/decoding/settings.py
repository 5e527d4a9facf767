"""The options of a search, and their limits."""

from dataclasses import dataclass
from numbers import Integral, Real

from keras_transformer.errors import UserError

MAX_BEAM_SIZE = 16  # also N, the width of the `beam_search` signature's outputs
MAX_SOURCE_PIECES = 512
MAX_OUTPUT_PIECES = 1024
EXTRA_LENGTH = 50  # section 6.1: the output is at most the input's length + 50

# Python refuses a value outside its range. The graph clamps it, so that one client cannot fail another.
RANGES: dict[str, tuple[float, float]] = {
    "beam_size": (1, MAX_BEAM_SIZE),
    "n_best": (1, MAX_BEAM_SIZE),
    "length_penalty": (0.0, 5.0),
    "max_length": (1, MAX_OUTPUT_PIECES),
}


def check_option(name: str, value: object) -> None:
    low, high = RANGES[name]
    kind, words = (Integral, "a whole number") if isinstance(low, int) else (Real, "a number")
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= float(value) <= high:
        raise UserError(f"{name} is {value!r}; it must be {words} from {low} to {high}.")


@dataclass(frozen=True)
class SearchSettings:
    """The defaults stored with a model; these are the paper's (section 6.1)."""

    beam_size: int = 4
    length_penalty: float = 0.6

    def __post_init__(self) -> None:
        check_option("beam_size", self.beam_size)
        check_option("length_penalty", self.length_penalty)
