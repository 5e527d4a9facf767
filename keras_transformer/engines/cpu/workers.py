"""Running many rows as batches of similar ones, on all cores."""

import ctypes
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from keras_transformer.engines.cpu.network import Check, CpuModel, Network
from keras_transformer.inference.requests import RunOptions

Item = TypeVar("Item")


class Closed(Exception):
    """The engine was closed before the work was done."""


class Urgency:
    """When one call's work must end, and whether it is long."""

    def __init__(self, options: RunOptions) -> None:
        self._deadline = math.inf if options.timeout is None else time.monotonic() + options.timeout
        self._cancellation, self.background = options.cancellation, options.background

    def check(self) -> None:
        if self._cancellation and self._cancellation.cancelled():
            raise CancelledError
        if time.monotonic() > self._deadline:
            raise TimeoutError("The deadline passed before the work was done.")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class BatchPool:
    """Gives a lone batch all threads, and several batches a thread each, so that no thread waits."""

    def __init__(self, model: CpuModel, threads: int | None) -> None:
        self.asked_threads, self.threads = threads, threads or usable_cores()
        self._threads_when_alone = self.threads if model.gains_from_threads else 1
        # Batches that run side by side would rather share threads than take a second copy of the weights.
        self._threads_in_company = self._threads_when_alone if model.has_fixed_threads else 1
        self.model: CpuModel | None = model
        self._calls = 0
        self._networks: dict[int, Network] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(self.threads, "batches")
        _pools.add(self)

    def restart_after_fork(self) -> None:
        """A fork copies no thread but the caller's, so whatever had or was held by another is replaced."""
        # ONNX Runtime would wait for a session's threads as it frees it, so that must never happen.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._networks))
        usable = not self._calls and 1 in self._networks
        self._networks, self._calls = {1: self._networks[1]} if usable else {}, 0
        self._lock, self._pool = threading.Lock(), ThreadPoolExecutor(self.threads, "batches")

    def prepare(self) -> None:
        """Do now what the first calls would otherwise wait for."""
        for threads in (self._threads_in_company, self._threads_when_alone):
            self._network(threads)

    def close(self) -> None:
        """End all work at its next step, and free the weights."""
        with self._lock:
            self.model, self._networks = None, {}

    def run(
        self, work: Callable[[Network, list[Item], Check], None], batches: list[list[Item]], urgency: Urgency
    ) -> None:
        """Once a batch has failed, as on Ctrl-C, the others stop too."""
        if not batches:
            return
        over = False

        def check() -> None:
            if self.model is None or over:
                raise Closed
            urgency.check()

        def run_batch(threads: int, batch: list[Item]) -> None:
            check()
            work(self._network(threads), batch, check)

        # The shared pool takes batches in turn, so long work has one of its own.
        pool = ThreadPoolExecutor(self.threads, "long-batches") if urgency.background else self._pool
        try:
            with self._lock:
                self._calls += 1
                alone = self._calls == len(batches) == 1
            if alone:
                run_batch(self._threads_when_alone, batches[0])
            else:
                list(pool.map(run_batch, [self._threads_in_company] * len(batches), batches))
        finally:
            over = True
            with self._lock:
                self._calls -= 1
            if urgency.background:
                pool.shutdown(cancel_futures=True)

    def _network(self, threads: int) -> Network:
        """It is made when it is first needed."""
        with self._lock:
            if self.model is None:
                raise Closed
            if threads not in self._networks:
                self._networks[threads] = self.model.network(threads)
            return self._networks[threads]


_pools: weakref.WeakSet[BatchPool] = weakref.WeakSet()


def _restart_pools() -> None:
    for pool in _pools:
        pool.restart_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_pools)


def in_batches(
    rows: Sequence[Item], size: Callable[[Item], int], count: int, fits: Callable[[list[Item]], bool]
) -> Iterator[list[Item]]:
    """About `count` batches of similar rows and equal total size, the longest rows first.

    There are more if a batch of several rows would not be one that `fits` in memory.
    """
    share, total = sum(map(size, rows)) / count, 0
    batch: list[Item] = []
    for row in sorted(rows, key=size, reverse=True):
        if batch and (total >= share or not fits([*batch, row])):
            yield batch
            total, batch = 0, []
        batch.append(row)
        total += size(row)
    if batch:
        yield batch
