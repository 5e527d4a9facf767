"""The options of a search, and the limits that every engine keeps."""

import dataclasses
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_transformer.checks import check_flag
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import EXTRA_LENGTH

if TYPE_CHECKING:
    from keras_transformer.models.stored import ModelInfo

MAX_BEAM_SIZE = 16  # This is also the width of the `beam_search` signature's outputs.
MAX_SOURCE_PIECES = 512
MAX_OUTPUT_PIECES = 1024
MAX_TEXT_BYTES = 32_768  # The limit on a text, a target prefix, and a row's glossary or examples.
MAX_ALIGNED_WORDS = 4096
MAX_TERM_PIECES = 32  # The most subwords in a term that the search is made to place.

LEAST_TEMPERATURE = 1e-4  # A lower temperature is raised to this, since sampling divides by it.

IMPOSSIBLE = -1e9  # The log-probability of what must not happen. It is finite, so that no sum is NaN.

# A length penalty favours every further token, so in theory a hypothesis could win by going on to the limit,
# with certainty at each step. In practice only loops do. The search assumes at most this many such tokens.
HORIZON = 6

# Attention weights grow with the square of the length, so they are shown for short texts only.
MAX_ATTENTION_PIECES = {"text": 100, "target": 100 + EXTRA_LENGTH}
MAX_ATTENTION_CHARACTERS = 2000  # Characters can be counted before a model is loaded.

# Python refuses a value outside its range. A signature clamps it, so that one client cannot fail another.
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


@dataclass(frozen=True)
class SearchDefaults:
    """The defaults that are stored with a model. These are the paper's (section 6.1)."""

    beam_size: int = 4
    length_penalty: float = 0.6
    split: bool = True  # Whether texts may be translated sentence by sentence.
    protect: bool | None = None  # Whether to copy what must not change. None means if it has languages.
    trusted_length: int | None = None  # A sentence with more subwords is cut at a clause.

    def __post_init__(self) -> None:
        check_option("beam_size", self.beam_size)
        check_option("length_penalty", self.length_penalty)
        check_flag("split", self.split)
        if self.protect is not None:
            check_flag("protect", self.protect)

    def protects(self, languages: object) -> bool:
        """Whether protection is on by default in a direction with these languages, which may be None."""
        return bool(languages) if self.protect is None else self.protect


@dataclass(frozen=True)
class SamplingOptions:
    """The checked arguments of `Translator.sample`. None stands for the default."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        _check_numbers(self)


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The checked arguments of `Translator.search`. None stands for the model's default."""

    n_best: int = 1
    beam_size: int | None = None
    length_penalty: float | None = None
    max_length: int | None = None
    no_repeat_ngram: int | None = None
    split: bool = True
    align: bool = False
    protect: bool | None = None
    sampling: SamplingOptions | None = None  # If given, one translation is drawn in place of a search.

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


def target_limit(info: "ModelInfo") -> int:
    """The most subwords of a translation. A target's mark takes up one of the model's positions."""
    marks = len(info.directions.default.prompt.target_ids([]))
    return info.config.most_pieces(MAX_OUTPUT_PIECES + marks) - marks


def trusted_length(info: "ModelInfo") -> int:
    """The subwords, without the prompt's, above which a sentence is translated in parts."""
    config = info.config
    trusted = info.trusted_length
    prefixes = info.tokenizer.encode(prefix.rstrip() for prefix in info.directions.prefixes)
    marks = info.directions.has_choice or info.directions.prompt.source_mark is not None
    return max(1, min(trusted, config.most_pieces(MAX_SOURCE_PIECES) - marks - max(map(len, prefixes))))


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
