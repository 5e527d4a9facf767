"""Running the network on ids, in batches: searching for targets, or reading those that are given."""

from itertools import groupby
from typing import Any

import numpy as np

from keras_transformer.engines.cpu.constraints import TokenFilter
from keras_transformer.engines.cpu.onnx.network import Cache, Graphs, Network
from keras_transformer.engines.cpu.search import SentenceSearch, search
from keras_transformer.engines.cpu.workers import WIDE, BatchPool, Check, Urgency, in_batches
from keras_transformer.inference.requests import UNHURRIED
from keras_transformer.languages.directions import TaskPrompt
from keras_transformer.models.config import TransformerConfig

_SHARED_HYPOTHESES = 16  # Fewer are not worth splitting among threads, each of which reads all weights.
_CACHED_POSITIONS = 16_384  # The most in a batch's cache, if all its hypotheses reach their limit.
_READ_POSITIONS = 512  # The most in a batch of whole targets, where each has a full row of logits.


class Runner:
    """Puts similar rows into batches of a size that suits the model, and gives those to its `pool`."""

    def __init__(
        self, graphs: Graphs, config: TransformerConfig, tokens: TokenFilter, threads: int | None
    ) -> None:
        self.pool, self._tokens = BatchPool(graphs, config, threads), tokens
        # A larger batch makes matrix products no faster, and pushes a wide model's cache out of the CPU's.
        self._most_hypotheses = 128 if config.d_model < WIDE else 64

    def search(self, searches: list[SentenceSearch], urgency: Urgency) -> None:
        def work(network: Network, batch: list[SentenceSearch], check: Check) -> None:
            cache = Cache(network, [one.source for one in batch])
            search(cache, batch, self._tokens, check)

        def kind(one: SentenceSearch) -> tuple[int, bool]:
            return one.beam_size, bool(one.terms)

        def fits(batch: list[SentenceSearch]) -> bool:
            hypotheses = len(batch) * batch[0].beam_size
            longest = max(len(batch[0].source), *(one.max_length for one in batch))
            return hypotheses <= self._most_hypotheses and hypotheses * longest <= _CACHED_POSITIONS

        batches: list[list[SentenceSearch]] = []
        for (beam_size, _), group in groupby(sorted(searches, key=kind), kind):
            alike = list(group)
            count = min(self.pool.threads, -(-len(alike) * beam_size // _SHARED_HYPOTHESES))
            batches += in_batches(alike, lambda one: len(one.source), count, fits)
        self.pool.run(work, batches, urgency)

    def read(
        self, sources: list[list[int]], targets: list[list[int]], output: str, urgency: Urgency | None = None
    ) -> list[tuple[np.ndarray, ...]]:
        """For each pair: its target's log-probabilities `[T]`, and the decoder's `states` or `attention`."""
        found: list[Any] = [None] * len(sources)

        def work(network: Network, rows: list[int], check: Check) -> None:
            log_probs, other = network.read([sources[i] for i in rows], [targets[i] for i in rows], output)
            other = other.mean(axis=1) if output == "attention" else other  # The mean of the heads.
            for row, own_log_probs, own in zip(rows, log_probs, other, strict=True):
                found[row] = own_log_probs[: len(targets[row])], own[: len(targets[row])]

        def size(row: int) -> int:
            return max(len(sources[row]) + 1, len(targets[row]))

        batches = in_batches(
            range(len(sources)), size, 1, lambda rows: len(rows) * size(rows[0]) <= _READ_POSITIONS
        )
        self.pool.run(work, list(batches), urgency or Urgency(UNHURRIED))
        return found

    def read_after_prompts(
        self, prompts: list[TaskPrompt], sources: list[list[int]], targets: list[list[int]], urgency: Urgency
    ) -> list[tuple[np.ndarray, ...]]:
        """Like `read`, with attention. The targets' marks are read too, and left out of the result."""
        marked = [prompt.target_ids(ids) for prompt, ids in zip(prompts, targets, strict=True)]
        found = zip(self.read(sources, marked, "attention", urgency), marked, targets, strict=True)
        return [tuple(part[len(all_ids) - len(ids) :] for part in parts) for parts, all_ids, ids in found]
