"""Requests as batches: which may share one, how they are joined and parted, and how large ones are cut."""

import dataclasses
import math
import time
from functools import partial

import numpy as np
from grpc import StatusCode

from keras_transformer.server.cancellation import Cancellation
from keras_transformer.server.metrics import Metrics
from keras_transformer.server.scheduler import BATCH_BYTES, Route, Scheduler, Task
from keras_transformer.server.servable import Arrays, Call, Servable
from keras_transformer.server.settings import Batching
from keras_transformer.server.status import ServingError, invalid

_LONG_ROW = 2048  # bytes; such a text takes many times longer than a sentence, and does not hold those up
_EXPIRED = StatusCode.DEADLINE_EXCEEDED, "The deadline passed before there was an answer."


class Batcher:
    def __init__(self, settings: Batching, metrics: Metrics) -> None:
        if not settings.enabled:  # each request needs a thread of its own, as none can join another
            settings = dataclasses.replace(settings, threads=2 * settings.threads)
        self._settings = settings
        self._metrics = metrics
        self.scheduler = Scheduler(settings)
        metrics.queue_depth.set_function(self.scheduler.depth)

    def run(
        self, model: str, servable: Servable, call: Call, deadline: float, cancellation: Cancellation
    ) -> Arrays:
        """All of the signature's outputs. `deadline` is on the clock of `time.monotonic`."""
        rows = _common_rows(call.inputs)
        if self._settings.strict:
            self._refuse_as_tf_serving(rows)
        by_rows = bool(self._settings.enabled and rows and (call.by_rows or self._settings.strict))
        sizes = _row_sizes(call.inputs, rows)
        shapes = tuple((name, array.shape[1:]) for name, array in sorted(call.inputs.items()))

        def answer(inputs: Arrays, sizes: np.ndarray, admitted: bool = False) -> Arrays:
            large = len(sizes) > self._settings.batch_rows
            slow = large or bool(sizes.max() > _LONG_ROW)
            route = Route((id(servable), call.signature, by_rows and shapes), by_rows and not large, slow)
            run = partial(self._run_batch, model, servable, call.signature)
            task = Task(inputs, run, len(sizes), int(sizes.sum()), deadline)
            return self._wait_for(route, task, cancellation, admitted)

        parts = self._cut(sizes) if by_rows and call.fixed_width else []
        if len(parts) < 2:
            return answer(call.inputs, sizes)
        # One part at a time, so that other clients get their turns between them.
        found = [
            answer({name: array[part] for name, array in call.inputs.items()}, sizes[part], number > 0)
            for number, part in enumerate(parts)
        ]
        order = np.argsort(np.concatenate(parts))
        return {name: array[order] for name, array in _join(found).items()}

    def _refuse_as_tf_serving(self, rows: int | None) -> None:
        if rows is None:
            raise invalid(
                "With batching, send every input as a list, all of the same size in the first dimension."
            )
        most = self._settings.request_rows
        if most is not None and rows > most:
            raise invalid(f"The request has {rows} rows, and max_batch_size is {most}. Send fewer at a time.")

    def _cut(self, sizes: np.ndarray) -> list[list[int]]:
        """Row numbers, in groups of similar length that each fit a batch."""
        parts, size = [list[int]()], 0
        for row in np.argsort(sizes, kind="stable").tolist():
            if parts[-1] and (len(parts[-1]) == self._settings.batch_rows or size + sizes[row] > BATCH_BYTES):
                parts.append([])
                size = 0
            parts[-1].append(row)
            size += sizes[row]
        return parts

    def _wait_for(self, route: Route, task: Task, cancellation: Cancellation, admitted: bool) -> Arrays:
        cancellation.on_cancel(partial(task.abandon, StatusCode.CANCELLED, "The client has gone."))
        if task.is_wanted():
            self.scheduler.submit(route, task, admitted=admitted)
        if not task.done.wait(None if task.deadline == math.inf else task.deadline - time.monotonic()):
            task.abandon(*_EXPIRED)
        if task.outputs is None:
            self.scheduler.withdraw(route, task)
            # gRPC tells of a deadline that has passed as it does of a cancellation.
            expired = time.monotonic() >= task.deadline
            raise ServingError(*(task.error if task.error and not expired else _EXPIRED))
        if self._settings.strict and route.shared and _common_rows(task.outputs) != task.rows:
            message = "With batching, the first dimension of every output must be that of the inputs."
            raise ServingError(StatusCode.FAILED_PRECONDITION, message)
        return task.outputs

    def _run_batch(self, model: str, servable: Servable, signature: str, tasks: list[Task]) -> None:
        """If a batch fails, its halves are tried, and so on down to the requests that are at fault."""
        tasks = [task for task in tasks if task.is_wanted()]
        if not tasks:
            return
        began, rows = time.monotonic(), sum(task.rows for task in tasks)
        timeout = max(task.deadline for task in tasks) - began
        try:
            inputs = _join([task.inputs for task in tasks])
            outputs = servable.run(signature, inputs, None if timeout == math.inf else timeout)
        except ServingError as error:
            if len(tasks) == 1:
                tasks[0].error = error.code, error.message
                return
        else:
            self._metrics.count_run(model, rows, time.monotonic() - began)
            if len(tasks) == 1:
                tasks[0].outputs = outputs
                return
            if _common_rows(outputs) == rows:
                _part(outputs, tasks)
                return
        for half in (tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :]):
            self._run_batch(model, servable, signature, half)


def _common_rows(arrays: Arrays) -> int | None:
    """The first dimension, if all have the same."""
    counts = {len(array) if array.ndim else None for array in arrays.values()}
    return counts.pop() if len(counts) == 1 else None


def _row_sizes(inputs: Arrays, rows: int | None) -> np.ndarray:
    """The bytes of text in each row. A request without rows counts as one."""
    sizes = np.zeros(rows or 1, np.int64)
    for array in inputs.values():
        if array.dtype == object and array.size:
            sizes += np.fromiter(map(len, array.flat), np.int64).reshape(len(sizes), -1).sum(axis=1)
    return sizes


def _join(parts: list[Arrays]) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _part(outputs: Arrays, tasks: list[Task]) -> None:
    start = 0
    for task in tasks:
        task.outputs = {name: array[start : start + task.rows] for name, array in outputs.items()}
        start += task.rows
