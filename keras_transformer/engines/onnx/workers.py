"""Running many rows as batches of similar ones, on all cores."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from keras_transformer.engines.onnx.network import Graphs, Network
from keras_transformer.models.config import TransformerConfig

Row = TypeVar("Row")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Gives one batch all threads, and several batches a thread each, which wastes less time in waiting."""

    def __init__(self, graphs: Graphs, config: TransformerConfig, threads: int) -> None:
        self._graphs, self._config, self.threads = graphs, config, threads
        self._networks: dict[int, Network] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(threads, "onnx")

    def network(self, threads: int) -> Network:
        """A session's number of threads is fixed, so each way has its own, made when it is first needed."""
        with self._lock:
            if threads not in self._networks:
                self._networks[threads] = Network(self._graphs, self._config, threads)
            return self._networks[threads]

    def run(self, work: Callable[[Network, list[Row]], None], batches: list[list[Row]]) -> None:
        if len(batches) == 1:
            work(self.network(self.threads), batches[0])
        elif batches:
            network = self.network(1)
            list(self._pool.map(lambda batch: work(network, batch), batches))


def in_batches(
    rows: Sequence[Row], size: Callable[[Row], int], count: int, fits: Callable[[list[Row]], bool]
) -> Iterator[list[Row]]:
    """About `count` batches of similar rows and equal total size, the longest rows first.

    There are more if a batch of several rows would not be one that `fits` in memory.
    """
    share, total, batch = sum(map(size, rows)) / count, 0, []
    for row in sorted(rows, key=size, reverse=True):
        if batch and (total >= share or not fits([*batch, row])):
            yield batch
            total, batch = 0, []
        batch.append(row)
        total += size(row)
    if batch:
        yield batch
