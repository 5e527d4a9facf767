"""Each row's direction inside a graph: the rules of languages/directions.py, as lookup tables.

A direction is one number, `source * (targets + 1) + target`. The index after the last language stands for
none. A model with one direction needs no tables, and its graph has no op for any of this.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_transformer.engines.tensorflow.parts import look_up, replace
from keras_transformer.languages.directions import REGION, TAG, Directions, TaskPrompt
from keras_transformer.languages.tags import spellings


class Tagged(NamedTuple):
    """Rows whose tags have been read."""

    text: tf.Tensor  # What follows the tag. It is empty if the row is refused.
    direction: tf.Tensor
    start: tf.Tensor  # The tag's length in characters.
    refused: tf.Tensor  # Whether the model lacks the direction.


class GraphDirections:
    """Reads tags, and looks up what belongs to each row's direction."""

    def __init__(self, directions: Directions) -> None:
        self._directions, self.several = directions, directions.has_choice
        self.default = directions.default
        source, target = directions.languages or (None, None)
        self.sources: Sequence[str | None] = (*directions.sources, None) if self.several else (source,)
        self.targets: Sequence[str | None] = (*directions.targets, None) if self.several else (target,)
        pairs = list(itertools.product(self.sources, self.targets))
        numbers = {pair: number for number, pair in enumerate(pairs)}
        found = [directions.complete(*pair) for pair in pairs] if self.several else [self.default]
        self._completed = np.array(
            [numbers[one.languages or (None, None)] if one else -1 for one in found], "int32"
        )
        prompts: dict[TaskPrompt, int] = {self.default.prompt: 0}
        self._prompt_of = np.array(
            [prompts.setdefault(one.prompt, len(prompts)) if one else 0 for one in found], "int32"
        )
        self.prompts = list(prompts)

    def read(self, texts: tf.Tensor) -> Tagged:
        """The texts must be valid UTF-8."""
        zeros = tf.zeros_like(texts, "int32")
        if not self.several:
            return Tagged(texts, zeros, zeros, tf.cast(zeros, "bool"))
        rests = replace(texts, TAG, "", replace_global=False)
        tags = tf.strings.substr(texts, zeros, tf.strings.length(texts) - tf.strings.length(rests))
        source = _index(replace(tags, TAG, r"\1"), self._directions.sources)
        target = _index(replace(tags, TAG, r"\2"), self._directions.targets)
        known = (source >= 0) & (target >= 0)
        direction = tf.gather(self._completed, tf.where(known, source * len(self.targets) + target, 0))
        direction = tf.where(known, direction, -1)
        refused = direction < 0
        start = tf.strings.length(texts, "UTF8_CHAR") - tf.strings.length(rests, "UTF8_CHAR")
        return Tagged(
            tf.where(refused, "", rests), tf.where(refused, self._completed[-1], direction), start, refused
        )

    def source(self, direction: tf.Tensor) -> tf.Tensor:
        """The index in `sources` of each direction's source."""
        return direction // len(self.targets)

    def of_source(self, direction: tf.Tensor, value: Callable[[str | None], Any]) -> tf.Tensor:
        """`value(language)` for each row."""
        return _for_each_row(list(map(value, self.sources)), direction, lambda: self.source(direction))

    def of_target(self, direction: tf.Tensor, value: Callable[[str | None], Any]) -> tf.Tensor:
        values = list(map(value, self.targets))
        return _for_each_row(values, direction, lambda: direction % len(self.targets))

    def of_prompt(self, direction: tf.Tensor, value: Callable[[TaskPrompt], Any]) -> tf.Tensor:
        values = list(map(value, self.prompts))
        return _for_each_row(values, direction, lambda: tf.gather(self._prompt_of, direction))


def _for_each_row(values: list, direction: tf.Tensor, index: Callable[[], tf.Tensor]) -> tf.Tensor:
    if len(set(values)) == 1:
        return tf.fill(tf.shape(direction), values[0])
    return tf.gather(tf.constant(values), index())


def _index(names: tf.Tensor, languages: tuple[str, ...]) -> tf.Tensor:
    """The index of the language that each name spells: one past the last for "", and -1 if there is none."""
    known = {name: languages.index(language) for name, language in spellings(languages).items()}
    known[""] = len(languages)
    names = replace(tf.strings.lower(names, "utf-8"), "_", "-")
    found = look_up(known, tf.concat([names, replace(names, *REGION)], axis=0))
    as_written, in_any_region = tf.split(found, 2)
    return tf.where(as_written >= 0, as_written, in_any_region)
