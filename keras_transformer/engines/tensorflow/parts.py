"""Texts as lists of parts, and other small tools for strings in a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf

from keras_transformer.text.protection import OPEN

replace, matches = tf.strings.regex_replace, tf.strings.regex_full_match

_COMPARED_BYTES = 256  # Only so much of a part is looked for at every place, which bounds the memory.


class Parts(NamedTuple):
    """The parts of `count` texts, in one list."""

    values: tf.Tensor
    rows: tf.Tensor  # The text that each part belongs to.
    places: tf.Tensor  # Each part's index in its text.
    count: tf.Tensor

    @classmethod
    def split(cls, texts: tf.Tensor, separator: str) -> Self:
        found = tf.raw_ops.StringSplitV2(input=texts, sep=separator)
        rows, places = tf.unstack(tf.cast(found.indices, "int32"), 2, axis=1)
        return cls(found.values, rows, places, tf.size(texts))

    @classmethod
    def around(cls, texts: tf.Tensor, pattern: str) -> Self:
        """The parts alternate: text, span, text, ..., text. Each span is a match of `pattern`."""
        return cls.split(replace(texts, pattern, rf"{OPEN}\0{OPEN}"), OPEN)

    @property
    def is_span(self) -> tf.Tensor:
        return tf.equal(self.places % 2, 1)

    def join(self, texts: tf.Tensor, spans: tf.Tensor) -> tf.Tensor:
        return tf.strings.unsorted_segment_join(tf.where(self.is_span, spans, texts), self.rows, self.count)

    def rejoin(self, values: tf.Tensor, separator: str) -> tf.Tensor:
        """Undo `split`, with these values. TensorFlow's own `separator` is left out after an empty start."""
        separated = tf.strings.join([tf.where(self.places > 0, separator, ""), values])
        return tf.strings.unsorted_segment_join(separated, self.rows, self.count)

    def bounds(self, unit: str = "BYTE") -> tuple[tf.Tensor, tf.Tensor]:
        """Where each part starts and ends in its text, without the separators."""
        lengths = tf.strings.length(self.values, unit)
        before = tf.cumsum(lengths, exclusive=True)
        starts = before - tf.gather(before, tf.range(tf.size(before)) - self.places)
        return starts, starts + lengths


def for_any_size(function: Any, arguments: tuple) -> Any:
    """The trace of a `tf.function` for tensors of these types and ranks."""
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * x.shape.rank, x.dtype), arguments)
    return function.get_concrete_function(*specs)


def traced(function: Callable) -> Callable:
    """A function of tensors that the graph holds once, however many places call it."""
    compiled = tf.function(function, autograph=False)
    return lambda *arguments: for_any_size(compiled, arguments)(*arguments)


def loop(goes_on: Callable, turn: Callable, *state: Any) -> Any:
    """`tf.while_loop` over tensors whose sizes may change."""
    shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), state)
    return tf.while_loop(goes_on, turn, state, shapes)


def characters(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.length(texts, "UTF8_CHAR")


def cut_at(texts: tf.Tensor, places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each text's first `places` characters, and the rest."""
    heads = tf.strings.substr(texts, tf.zeros_like(places), places, "UTF8_CHAR")
    return heads, tf.strings.substr(texts, tf.strings.length(heads), tf.strings.length(texts))


def following(values: tf.Tensor, filler: object, by: int = 1) -> tf.Tensor:
    """In each place, the value that is `by` places later, or earlier if that is negative."""
    padding = [filler] * abs(by)
    return tf.concat([values, padding], 0)[by:] if by > 0 else tf.concat([padding, values], 0)[:by]


def indices(wanted: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.where(wanted)[:, 0], "int32")


def order_of(keys: tf.Tensor) -> tf.Tensor:
    """A stable `argsort`, in fewer ops."""
    return tf.math.top_k(-keys, tf.size(keys)).indices


def counted(flags: tf.Tensor, axis: int | list[int] | None = -1) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, "int32"), axis)


def padded(values: tf.Tensor, count: tf.Tensor | int, filler: object = 0) -> tf.Tensor:
    """`[rows, columns]` with `count` more columns."""
    return tf.pad(values, [[0, 0], [0, count]], constant_values=filler)


def first_by(groups: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The index of the first member of each of `count` groups, or a huge one. A negative group is none."""
    return tf.math.unsorted_segment_min(tf.range(tf.size(groups)), groups, count)


def sizes_by(groups: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.ones_like(groups), groups, count)


def places_in_rows(rows: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """For each of the sorted `rows`, of which there are `count`, how many equal ones come before it."""
    return tf.range(tf.size(rows)) - tf.gather(first_by(rows, count), rows)


def first_places(texts: tf.Tensor, parts: tf.Tensor) -> tf.Tensor:
    """The byte at which each text first has its part, or -1. An empty part is nowhere."""
    sizes = tf.strings.length(parts)
    counts = tf.where(sizes > 0, tf.maximum(tf.strings.length(texts) - sizes + 1, 0), 0)
    places = tf.ragged.range(counts, row_splits_dtype="int32")
    rows, starts = places.value_rowids(), places.values
    # All bytes go in one string, so that no text is copied for each of its places.
    joined, offsets = tf.strings.reduce_join(texts), tf.cumsum(tf.strings.length(texts), exclusive=True)
    heads = tf.strings.substr(parts, 0, _COMPARED_BYTES)
    windows = tf.strings.substr(
        joined, tf.gather(offsets, rows) + starts, tf.gather(tf.strings.length(heads), rows)
    )
    first = tf.math.unsorted_segment_min(
        starts, tf.where(tf.equal(windows, tf.gather(heads, rows)), rows, -1), tf.size(texts)
    )
    first = tf.where(first < counts, first, 0)
    return tf.where((counts > 0) & tf.equal(tf.strings.substr(texts, first, sizes), parts), first, -1)


def with_spans_replaced(
    texts: tf.Tensor, owners: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor, values: tf.Tensor
) -> tf.Tensor:
    """Each of `values` replaces some bytes of the text that owns it. They are in order, and apart."""
    done = tf.where(tf.equal(owners, following(owners, -1, -1)), following(ends, 0, -1), 0)
    pieces = tf.strings.join([tf.strings.substr(tf.gather(texts, owners), done, starts - done), values])
    last_end = tf.maximum(tf.math.unsorted_segment_max(ends, owners, tf.size(texts)), 0)
    rest = tf.strings.substr(texts, last_end, tf.strings.length(texts) - last_end)
    return tf.strings.join([tf.strings.unsorted_segment_join(pieces, owners, tf.size(texts)), rest])


def look_up(table: dict[str, int], keys: tf.Tensor) -> tf.Tensor:
    """Each key's value, or -1."""
    # `unique` numbers the table's keys first, which makes it a hash table that needs no resource.
    _, ids = tf.unique(tf.concat([tf.constant(list(table), "string"), keys], 0))
    return tf.gather([*table.values(), -1], tf.minimum(ids[len(table) :], len(table)))


def any_by(flags: tf.Tensor, groups: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Whether each of `count` groups has a flag that is set. A negative group is none."""
    return tf.math.unsorted_segment_sum(tf.cast(flags, "int32"), groups, count) > 0
