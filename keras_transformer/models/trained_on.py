"""What a model's training data says of its use: its languages, and the length that it can be trusted with.

A model stops early, or leaves things out, in a sentence that is longer than any that it was trained on. Such
a sentence is therefore translated in parts. Nothing here needs Keras.
"""

import json
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_transformer.artifacts import TRAINING, Record
from keras_transformer.checks import check_size
from keras_transformer.languages.tags import Languages
from keras_transformer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from keras_transformer.models.stored import ModelInfo

_PERCENTILE = 99.9  # the few longest sources teach a model too little
_LEAST_TRUSTED = 40  # a lower limit would cut ordinary sentences, which costs more than it gains
# These stand in for a model that stores no length. The first T5 saw no translation of more than 128 subwords,
# which 80 of English may well take.
_TRUSTED_BY_T5, _TRUSTED_BY_OTHERS = 80, 128
_MAX_COUNTED = 1_000_000  # the percentile of a larger corpus comes from an evenly spaced sample
_DTYPE = np.dtype("<i4")


@dataclass(frozen=True)
class TrainedOn:
    """What a model learns of its use from a corpus."""

    languages: Languages | None
    trusted_length: int

    @classmethod
    def from_record(cls, record: Record) -> "TrainedOn":
        languages = record["languages"]
        check_size("trusted_length", record["trusted_length"])
        return cls((languages[0], languages[1]) if languages else None, record["trusted_length"])


class FitRecord:
    """What `fit` has trained one model on. It tells the model's translators, which may be made earlier."""

    def __init__(self) -> None:
        self.trained_on: TrainedOn | None = None
        self.inherited_length = 0  # what the weights were trusted with when they were loaded
        self._followers: list[weakref.WeakMethod] = []

    def add(self, corpus: TrainedOn) -> None:
        """Keep the latest languages that are known, and the greatest length."""
        earlier = self.trained_on or TrainedOn(None, self.inherited_length)
        length = max(earlier.trusted_length, corpus.trusted_length)
        self.trained_on = TrainedOn(corpus.languages or earlier.languages, length)
        for follower in self._followers:
            if method := follower():
                method(self.trained_on)

    def follow(self, method: Callable[[TrainedOn], None]) -> None:
        """Call `method` with what is known now, and after each `add`. Its object is not kept alive."""
        self._followers = [*(one for one in self._followers if one()), weakref.WeakMethod(method)]
        if self.trained_on:
            method(self.trained_on)


def known_length(info: "ModelInfo") -> int:
    """The model's stored `trusted_length`, or else the one that is assumed for its family."""
    config = info.config
    is_first_t5 = config.positions == "relative" and config.rms_norm and not config.gated
    return info.search.get("trusted_length") or (_TRUSTED_BY_T5 if is_first_t5 else _TRUSTED_BY_OTHERS)


def length_of_sources(
    corpora: Sequence[tuple[np.ndarray, np.ndarray]], tokenizer: Tokenizer, prefixes: Iterable[str]
) -> int:
    """The `trusted_length` for these corpora, each given as its sources' ids, end to end, and their lengths.

    Marks do not count, and nor does whichever of the `prefixes` a corpus's sources begin with.
    """
    prefix_ids = tokenizer.encode([prefix.rstrip() for prefix in prefixes])
    step = math.ceil(sum(len(lengths) for _, lengths in corpora) / _MAX_COUNTED)
    counted = [
        lengths[::step] - _prompt_length(ids[: lengths[0]].tolist(), tokenizer, prefix_ids)
        for ids, lengths in corpora
    ]
    return max(_LEAST_TRUSTED, math.ceil(np.percentile(np.concatenate(counted), _PERCENTILE)))


def _prompt_length(source: list[int], tokenizer: Tokenizer, prefix_ids: list[list[int]]) -> int:
    """How many of a source's first ids are its prompt. All sources of a corpus have the same one."""

    def is_mark(piece: int) -> bool:
        return piece >= tokenizer.vocab_size or not tokenizer.pieces[piece]  # a mark spells nothing

    marks = len(list(takewhile(is_mark, source)))
    return marks + max(_common_start(source[marks:], ids) for ids in prefix_ids)


def _common_start(one: list[int], other: list[int]) -> int:
    """How many ids both begin with. A prefix's last subword may have merged with the text after it."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def with_trusted_length(info: "ModelInfo", folder: Path) -> "ModelInfo":
    """`info`, with a length from its run's tokenised corpus if an earlier release stored it without one."""
    if "trusted_length" in info.search or "settings" not in info.history:  # only `train` records settings
        return info
    try:
        length = length_of_sources(_prepared_sources(folder), info.tokenizer, info.directions.prefixes)
    except (OSError, ValueError, LookupError, TypeError):  # the model must open without its run's data
        return info
    if info.history.get("parent"):  # the parent stored no length either, and is of the same family
        length = max(length, known_length(info))
    return replace(info, search={**info.search, "trusted_length": length})


def _prepared_sources(folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids and the lengths of each corpus's sources, memory-mapped from a run's prepared data."""
    data = folder / TRAINING / "data"
    corpora: list[tuple[np.ndarray, np.ndarray]] = []
    for index in range(json.loads((data / "summary.json").read_bytes())["corpora"]):
        paths = (data / f"corpus-{index}" / name for name in ("source.ids", "source.lengths"))
        ids, lengths = (np.memmap(path, _DTYPE, mode="r") for path in paths)
        if len(ids) != lengths.sum(dtype="int64"):
            raise ValueError(f"{data} is damaged")
        corpora.append((ids, lengths))
    return corpora
