"""Running the network on ids, in batches: searching for targets, or reading those that are given."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from keras_transformer.engines.cpu.alignment import piece_links
from keras_transformer.engines.cpu.constraints import TokenFilter
from keras_transformer.engines.cpu.guidance import Entries, Example, Guide
from keras_transformer.engines.cpu.network import WIDE, Check, CpuModel, Network
from keras_transformer.engines.cpu.search import SentenceSearch, search
from keras_transformer.engines.cpu.workers import BatchPool, Urgency, in_batches
from keras_transformer.inference.requests import UNHURRIED
from keras_transformer.languages.directions import TaskPrompt
from keras_transformer.models.config import TransformerConfig

_SHARED_HYPOTHESES = 16  # Fewer are not worth splitting among threads, each of which reads all weights.
_CACHED_POSITIONS = 16_384  # The most in a batch's cache, if all its hypotheses reach their limit.
_READ_POSITIONS = 512  # The most in a batch of whole targets, where each has a full row of logits.
_EXAMPLE_POSITIONS = 128  # A search's few examples differ in length, so smaller batches have less padding.


class Runner:
    """Puts similar rows into batches of a size that suits the model, and gives those to its `pool`."""

    def __init__(
        self, model: CpuModel, config: TransformerConfig, tokens: TokenFilter, threads: int | None
    ) -> None:
        self.pool, self._tokens = BatchPool(model, threads), tokens
        # A larger batch makes matrix products no faster, and pushes a wide model's cache out of the CPU's.
        self._most_hypotheses = 128 if config.d_model < WIDE else 64

    def search(self, searches: list[SentenceSearch], urgency: Urgency) -> None:
        if not searches:
            return

        def work(network: Network, batch: list[SentenceSearch], check: Check) -> None:
            guide = _read_examples(network, batch, check) if batch[0].examples else None
            search(network.start([one.source for one in batch], check), batch, self._tokens, guide, check)

        def kind(one: SentenceSearch) -> tuple[int, bool, bool]:
            return one.beam_size, bool(one.terms), bool(one.examples)

        def fits(batch: list[SentenceSearch]) -> bool:
            hypotheses = len(batch) * batch[0].beam_size
            longest = max(len(batch[0].source), *(one.max_length for one in batch))
            return hypotheses <= self._most_hypotheses and hypotheses * longest <= _CACHED_POSITIONS

        batches: list[list[SentenceSearch]] = []
        for (beam_size, *_), group in groupby(sorted(searches, key=kind), kind):
            alike = list(group)
            count = min(self.pool.threads, -(-len(alike) * beam_size // _SHARED_HYPOTHESES))
            batches += in_batches(alike, lambda one: len(one.source), count, fits)
        self.pool.run(work, batches, urgency)

    def read(
        self,
        sources: list[list[int]],
        targets: list[list[int]],
        output: str,
        urgency: Urgency | None = None,
        digest: Callable[[int, np.ndarray], np.ndarray] | None = None,
    ) -> list[tuple[np.ndarray, ...]]:
        """For each pair: its target's log-probabilities `[T]`, and the decoder's `states` or `attention`.

        `digest` takes a pair's index and that second output, and returns the little that is to be kept.
        """
        if not sources:
            return []
        found: list[Any] = [None] * len(sources)

        def work(network: Network, rows: list[int], check: Check) -> None:
            for row, log_probs, other in _read_rows(network, sources, targets, rows, output):
                found[row] = log_probs, digest(row, other) if digest else other

        self.pool.run(
            work, _reading_batches(sources, targets, _READ_POSITIONS), urgency or Urgency(UNHURRIED)
        )
        return found

    def log_probs(
        self, prompts: list[TaskPrompt], sources: list[list[int]], targets: list[list[int]], urgency: Urgency
    ) -> list[np.ndarray]:
        """Those of each target's subwords. Its mark is read too, and left out of the result."""
        marked = [prompt.target_ids(ids) for prompt, ids in zip(prompts, targets, strict=True)]
        found = self.read(sources, marked, "states", urgency, lambda _, states: np.empty(0))
        return [own[len(own) - len(ids) :] for (own, _), ids in zip(found, targets, strict=True)]

    def align(
        self,
        searches: list[SentenceSearch],
        prompt_lengths: list[int],
        targets: list[list[int]],
        urgency: Urgency,
    ) -> list[tuple[np.ndarray, ...]]:
        """Each target's log-probabilities `[T]`, and its subwords' links to the source's `[T, S]`."""
        sources, marks = [one.source for one in searches], [one.starts[1:] for one in searches]

        def links(row: int, attention: np.ndarray) -> np.ndarray:
            attention = attention[len(marks[row]) :, :, :, : len(sources[row])]
            attention[..., : prompt_lengths[row]] = 0
            return piece_links(attention)

        whole = [[*own, *ids, self._tokens.eos_id] for own, ids in zip(marks, targets, strict=True)]
        found = zip(self.read(sources, whole, "attention", urgency, links), marks, strict=True)
        return [(log_probs[len(own) : -1], own_links) for (log_probs, own_links), own in found]


def _reading_batches(
    sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], most_positions: int
) -> list[list[int]]:
    def size(row: int) -> int:
        return max(len(sources[row]) + 1, len(targets[row]))

    return list(
        in_batches(range(len(sources)), size, 1, lambda rows: len(rows) * size(rows[0]) <= most_positions)
    )


def _read_rows(
    network: Network, sources: list[list[int]], targets: list[list[int]], rows: list[int], output: str
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    found = network.read([sources[row] for row in rows], [targets[row] for row in rows], output)
    for row, log_probs, other in zip(rows, *found, strict=True):
        yield row, log_probs[: len(targets[row])], other[: len(targets[row])]


def _read_examples(network: Network, batch: list[SentenceSearch], check: Check) -> Guide:
    """An example that several sentences share is read once."""
    examples = list(dict.fromkeys(example for one in batch for example in one.examples))
    sources, targets = [list(one.source) for one in examples], [list(one.target) for one in examples]
    found = {}
    for rows in _reading_batches(sources, targets, _EXAMPLE_POSITIONS):
        check()
        for row, log_probs, states in _read_rows(network, sources, targets, rows, "states"):
            found[examples[row]] = np.array(targets[row]), log_probs, states

    def entries(example: Example, base: float, marks: int) -> Entries:
        ids, log_probs, states = (part[marks:] for part in found[example])
        return Entries(
            ids, log_probs, states, np.full(len(ids), base), np.tril(ids[:, None] == ids, -1).sum(axis=1)
        )

    def joined(sentence: SentenceSearch) -> Entries:
        parts = (entries(*one, marks=len(sentence.starts) - 1) for one in sentence.examples.items())
        return Entries(*map(np.concatenate, zip(*parts, strict=True)))

    return Guide(list(map(joined, batch)))
