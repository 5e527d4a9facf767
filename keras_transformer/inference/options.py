"""The options of a search, the limits on it, and the signatures that carry both."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from keras_transformer.checks import check_flag
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import EXTRA_LENGTH

MAX_BEAM_SIZE = 16  # also the width of the `beam_search` signature's outputs
MAX_SOURCE_PIECES = 512
MAX_OUTPUT_PIECES = 1024
MAX_TEXT_BYTES = 32_768  # of a text, a target prefix and a row's glossary
MAX_ALIGNED_WORDS = 4096
MAX_TERMS = 16  # glossary terms in one sentence
MAX_TERM_PIECES = 32  # of a term's translation

LONG_SENTENCE = 256  # pieces; a longer one is cut at clauses, since few models have been trained on such
LEAST_TEMPERATURE = 1e-4  # in the `sample` signature, since 0 would turn sampling off

IMPOSSIBLE = -1e9  # the log-probability of what must not happen; finite, so that no sum is NaN

# A length penalty favours every further token, so in theory a hypothesis could win by going on to the limit,
# with certainty at each step. In practice only loops do. The search assumes at most this many such tokens.
HORIZON = 6

# Attention weights grow with the square of the length, so they are shown for short texts only.
MAX_ATTENTION_PIECES = {"text": 100, "target": 100 + EXTRA_LENGTH}
MAX_ATTENTION_CHARACTERS = 2000  # which can be checked before a model is loaded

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

# Each signature's inputs. REST clients must send them all, so a released signature never gains one.
SIGNATURES = {
    "serving_default": ("text",),
    "beam_search": (
        *("text", "beam_size", "max_length", "no_repeat_ngram", "length_penalty"),
        *("split", "target_prefix", "glossary"),
    ),
    "sample": ("text", "temperature", "top_k", "top_p", "seed"),
    "score": ("text", "target"),
}
# Each output's type, and its shape after the batch; -1 varies.
_BEST_ONLY = {"translation": ("string",), "score": ("float32",), "truncated": ("bool",)}
OUTPUTS: dict[str, Mapping[str, tuple]] = {
    "serving_default": _BEST_ONLY,
    "beam_search": {
        "translations": ("string", MAX_BEAM_SIZE),
        "scores": ("float32", MAX_BEAM_SIZE),
        "count": ("int32",),
        "truncated": ("bool",),
        "alignments": ("int32", -1, 4),
        "confidences": ("float32", -1),
    },
    "sample": _BEST_ONLY,
    "score": {"log_probability": ("float32",), "length": ("int32",), "truncated": ("bool",)},
}
INPUT_TYPES = {
    **dict.fromkeys(("text", "target", "target_prefix", "glossary"), "string"),
    **{name: "int32" if isinstance(low, int) else "float32" for name, (low, _) in RANGES.items()},
    "split": "bool",
}
UNSET = {"string": b"", "int32": -1, "float32": -1.0, "bool": False}  # asks for an input's default
# An option that came after the signatures is a line of `glossary` with no source term. Older exports skip it.
PROTECT_LINES = {True: "\tprotect=on", False: "\tprotect=off"}


@dataclass(frozen=True)
class SearchDefaults:
    """The defaults that are stored with a model. These are the paper's (section 6.1)."""

    beam_size: int = 4
    length_penalty: float = 0.6
    split: bool = True  # whether texts may be translated sentence by sentence
    protect: bool | None = (
        None  # whether to copy what must not change; None is yes for a model with languages
    )

    def __post_init__(self) -> None:
        check_option("beam_size", self.beam_size)
        check_option("length_penalty", self.length_penalty)
        check_flag("split", self.split)
        if self.protect is not None:
            check_flag("protect", self.protect)

    def protects(self, languages: object) -> bool:
        """Whether it does in a direction with these languages, which may be None."""
        return bool(languages) if self.protect is None else self.protect

    def splits(self, several_directions: bool, languages: object) -> bool:
        """A text that chooses none of several directions names its task itself, and only once."""
        return self.split and (bool(languages) or not several_directions)


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The checked arguments of `Translator.search`. None stands for the model's default."""

    n_best: int = 1
    beam_size: int | None = None
    length_penalty: float | None = None
    max_length: int | None = None
    no_repeat_ngram: int | None = None
    split: bool = True
    target_prefix: str | Sequence[str] | None = None
    glossary: Mapping[str, str] | None = None
    align: bool = False
    protect: bool | None = None

    def __post_init__(self) -> None:
        if self.protect is not None:
            check_flag("protect", self.protect)
        check_option("n_best", self.n_best)
        _check_numbers(self)
        if self.beam_size is not None and self.n_best > self.beam_size:
            raise UserError(
                f"n_best is {self.n_best}, more than the beam size {self.beam_size}. Widen the beam."
            )
        if not all(isinstance(flag, bool | np.bool_) for flag in (self.split, self.align)):
            raise UserError(
                f"split is {self.split!r} and align is {self.align!r}; each must be True or False."
            )


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The checked arguments of `Translator.sample`."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        _check_numbers(self)


def natural_length(source_pieces: Any, term_pieces: Any) -> Any:
    """Where the length penalty stops for a translation that must hold glossary terms.

    An unlikely term costs much, and the penalty would favour filler that spreads that cost over more tokens.
    """
    return source_pieces * 5 // 4 + term_pieces


def check_option(name: str, value: Any) -> None:
    low, high = RANGES[name]
    kind, words = (Integral, "a whole number") if isinstance(low, int) else (Real, "a number")
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= float(value) <= high:
        raise UserError(f"{name} is {value!r}; it must be {words} from {low} to {high}.")


def _check_numbers(options: SearchOptions | SamplingOptions) -> None:
    for field in dataclasses.fields(options):
        if field.name in RANGES and (value := getattr(options, field.name)) is not None:
            check_option(field.name, value)


def check_attention_texts(text: str, target: str | None) -> None:
    """Refuse what `Translator.attention` can refuse before any slow work."""
    texts = {"text": text} if target is None else {"text": text, "target": target}
    for name, value in texts.items():
        if not isinstance(value, str):
            raise UserError(f"The {name} is {type(value).__name__}. Pass one string: 'A dog runs.'.")
        check_attention_length(name, len(value), MAX_ATTENTION_CHARACTERS, "characters")
        if not value.strip():
            raise UserError(f"The {name} is blank. Give one sentence.")


def check_attention_length(name: str, size: int, most: int, unit: str) -> None:
    if size > most:
        raise UserError(
            f"The {name} has {size:,} {unit}; attention is shown for at most {most:,}. Give a shorter one."
        )
