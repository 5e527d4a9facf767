"""Estimating a request's cost before it runs, to choose its lane and to split it into parts.

The unit is one hypothesis growing by one subword. An ordinary sentence costs about 300.
"""

import enum
import re

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.hyperparameters import EXTRA_LENGTH
from keras_transformer.inference.options import (
    MAX_BEAM_SIZE,
    MAX_OUTPUT_PIECES,
    MAX_TEXT_BYTES,
    SearchDefaults,
)
from keras_transformer.server.core.config import Batching

_BYTES_PER_PIECE = 3
_SENTENCE_ENDS = b".!?\n\t"
_WIDE_STOP = "。".encode()
_TERM = re.compile(rb"(?m)^[^\t\n]+\t")  # A glossary's line that starts with a tab is no term.

_QUICK_ROW = 1000  # This is the cost of about two sentences.
_QUICK_REQUEST = 4000  # This is the cost of about a dozen sentences.
_LONG_ROW = 8192  # Twenty sentences cost about this, and so does one of hundreds of subwords in a wide beam.
_MIN_BATCH_COST, _BATCH_COST_PER_ROW = 32_768, 512


class Lane(enum.Enum):
    """A class of work with its own queues and threads, so that no request waits behind costlier ones."""

    QUICK = enum.auto()  # The request has a few sentences.
    BULK = enum.auto()  # Any other request runs here, in parts.
    LONG = enum.auto()  # These rows are too costly to share a batch.


def row_costs(inputs: Arrays) -> np.ndarray:
    """The most that each row is likely to cost. A request without rows counts as one row."""
    rows = common_rows(inputs) or 1
    costs = np.zeros(rows, np.int64)
    for name, array in inputs.items():
        if array.dtype == object and array.size:
            pieces = np.fromiter(map(len, array.flat), np.int64) // _BYTES_PER_PIECE
            costs += (
                (_search_costs(inputs, pieces) if name == "text" else pieces).reshape(rows, -1).sum(axis=1)
            )
    return costs


def is_quick(costs: np.ndarray, settings: Batching) -> bool:
    return len(costs) <= settings.batch_rows and costs.max() <= _QUICK_ROW and costs.sum() <= _QUICK_REQUEST


def lane_of(part: np.ndarray, request: np.ndarray, settings: Batching) -> Lane:
    """The lane for one part of a request. `part` and `request` hold the costs of their rows."""
    if is_quick(request, settings):
        return Lane.QUICK
    return Lane.LONG if part.max() > _LONG_ROW or part.sum() > batch_cost(settings) else Lane.BULK


def batch_cost(settings: Batching) -> int:
    """The most cost in one batch. A larger batch would keep its clients waiting too long."""
    return max(_MIN_BATCH_COST, _BATCH_COST_PER_ROW * settings.batch_rows)


def in_parts(costs: np.ndarray, settings: Batching) -> list[list[int]]:
    """Row numbers, in groups of similar cost that each fit a batch."""
    parts, total = [list[int]()], 0
    for row in np.argsort(costs, kind="stable").tolist():
        full = len(parts[-1]) == settings.batch_rows or total + costs[row] > batch_cost(settings)
        if parts[-1] and (full or costs[row] > _LONG_ROW):
            parts.append([])
            total = 0
        parts[-1].append(row)
        total += costs[row]
    return parts


def common_rows(arrays: Arrays) -> int | None:
    """The arrays' first dimension, or None unless they all have the same."""
    counts = {len(array) if array.ndim else None for array in arrays.values()}
    return counts.pop() if len(counts) == 1 else None


def _search_costs(inputs: Arrays, pieces: np.ndarray) -> np.ndarray:
    """Each text's cost: its beam size times the sum of its sentences' length limits."""

    def option(values: list) -> np.ndarray:
        """As in the graph, an option with too few values is unset for the remaining texts."""
        return np.array((values + [-1] * len(pieces))[: len(pieces)], np.int64)

    def numbers(name: str) -> np.ndarray:
        given = inputs.get(name)
        return option(given.ravel().tolist() if given is not None and given.dtype == np.int32 else [])

    texts = (text[:MAX_TEXT_BYTES] for text in inputs["text"].flat)
    ends = [len(text) - len(text.translate(None, _SENTENCE_ENDS)) + text.count(_WIDE_STOP) for text in texts]
    beam = numbers("beam_size")
    beam = np.where(beam < 0, SearchDefaults.beam_size, beam.clip(1, MAX_BEAM_SIZE))
    if (glossary := inputs.get("glossary")) is not None and glossary.dtype == object:
        has_terms = option([bool(_TERM.search(one, 0, MAX_TEXT_BYTES)) for one in glossary.flat])
        beam[has_terms > 0] = MAX_BEAM_SIZE  # a search with terms may use the widest beam
    limit = numbers("max_length").clip(EXTRA_LENGTH, MAX_OUTPUT_PIECES)
    return beam * (pieces + np.maximum(ends, 1) * limit)
