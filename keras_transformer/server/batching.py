"""Batching across clients.

`Batcher` turns a request into tasks, and runs a batch of tasks as one call of the model. `Scheduler` queues
the tasks, and decides which of them go together, and when.
"""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from grpc import StatusCode

from keras_transformer.artifacts import Arrays
from keras_transformer.inference.base import RunOptions
from keras_transformer.server.config import Batching
from keras_transformer.server.metrics import Metrics
from keras_transformer.server.servable import Call, Servable
from keras_transformer.server.status import ServingError, invalid, unexpected

_BATCH_BYTES = 32_768  # of text; more would keep a batch's clients waiting for a long time
_LONG_ROW_BYTES = 2048  # such a text takes many times longer than a sentence, so the two never share a batch

# Clients that were just answered often send again at once. The next batch waits for them for this share of
# the last one's run time, and no longer than these seconds.
_GATHER_SHARE, _GATHER_SECONDS = 0.1, 0.25
_MIN_OVERDUE_SECONDS = 1.0  # no running batch counts as overdue before this

# A task's outputs or error. Only copies of these errors are raised: a traceback would tie the request into
# a reference cycle, and keep it in memory until the next garbage collection.
_Outcome = Arrays | ServingError
_STOPPING = StatusCode.UNAVAILABLE, "The server is stopping."


@dataclass(frozen=True)
class Route:
    """Tasks with equal routes wait in the same queue."""

    model: str
    servable: Servable
    signature: str
    row_shapes: tuple[tuple[int, ...], ...]  # of each input, without the batch dimension
    shared: bool  # whether the tasks may run together
    slow: bool  # slow tasks never take the last free thread


@dataclass(eq=False)
class Task:
    """A request, or one part of a large request."""

    inputs: Arrays
    rows: int
    size: int  # bytes of text
    deadline: float
    arrived: float = field(default_factory=time.monotonic)
    # Never marked as running, so that a caller can cancel it, and leave, even while its batch runs.
    future: Future[_Outcome] = field(default_factory=Future)

    def is_wanted(self) -> bool:
        return not self.future.done() and time.monotonic() < self.deadline

    def finish(self, outcome: _Outcome) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled
            self.future.set_result(outcome)

    def wait(self) -> Arrays:
        """The outputs, or a `ServingError` if the task fails, expires or is cancelled."""
        try:
            outcome = self.future.result(_seconds_until(self.deadline))
        except (CancelledError, TimeoutError):
            outcome = ServingError(StatusCode.CANCELLED, "The client has gone.")
        if not isinstance(outcome, ServingError):
            return outcome
        # gRPC reports an expired deadline as a cancellation, so the clock decides.
        if not self.future.done() or time.monotonic() >= self.deadline:
            raise ServingError(
                StatusCode.DEADLINE_EXCEEDED, "The deadline passed before there was an answer."
            )
        raise ServingError(outcome.code, outcome.message)


class Batcher:
    """Runs requests on the scheduler's threads, joined with other clients' where the signature allows it."""

    def __init__(self, settings: Batching, metrics: Metrics) -> None:
        if not settings.enabled:  # each request needs a thread of its own, as none can join another
            settings = dataclasses.replace(settings, threads=2 * settings.threads)
        self._settings = settings
        self._metrics = metrics
        self.scheduler = Scheduler(settings, self._run_batch)
        metrics.queue_depth.set_function(self.scheduler.depth)

    def run(
        self, model: str, servable: Servable, call: Call, deadline: float, cancellation: Future[None]
    ) -> Arrays:
        """Wait for all of the signature's outputs. `deadline` is on the clock of `time.monotonic`."""
        rows = _common_rows(call.inputs)
        if self._settings.strict:
            self._refuse_as_tf_serving(rows)
        batchable = bool(self._settings.enabled and rows and (call.by_rows or self._settings.strict))
        sizes = _row_sizes(call.inputs, rows)
        row_shapes = tuple(call.inputs[name].shape[1:] for name in sorted(call.inputs)) if batchable else ()

        def answer(inputs: Arrays, sizes: np.ndarray, *, admitted: bool = False) -> Arrays:
            large = len(sizes) > self._settings.batch_rows
            slow = large or bool(sizes.max() > _LONG_ROW_BYTES)
            route = Route(model, servable, call.signature, row_shapes, batchable and not large, slow)
            task = Task(inputs, len(sizes), int(sizes.sum()), deadline)
            future = task.future  # the callback outlives the task, and must not keep its inputs
            cancellation.add_done_callback(lambda _: future.cancel())
            self.scheduler.submit(route, task, admitted=admitted)
            outputs = task.wait()
            if self._settings.strict and route.shared and _common_rows(outputs) != task.rows:
                message = "With batching, the first dimension of every output must be that of the inputs."
                raise ServingError(StatusCode.FAILED_PRECONDITION, message)
            return outputs

        parts = self._cut(sizes) if batchable and call.fixed_width else []
        if len(parts) < 2:
            return answer(call.inputs, sizes)
        found: list[Arrays] = []
        for part in parts:  # one at a time, so that other clients get their turns in between
            inputs = {name: array[part] for name, array in call.inputs.items()}
            found.append(answer(inputs, sizes[part], admitted=bool(found)))
        order = np.argsort(np.concatenate(parts))
        return {name: array[order] for name, array in _concatenate(found).items()}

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
            full = len(parts[-1]) == self._settings.batch_rows or size + sizes[row] > _BATCH_BYTES
            if parts[-1] and full:
                parts.append([])
                size = 0
            parts[-1].append(row)
            size += sizes[row]
        return parts

    def _run_batch(self, route: Route, tasks: list[Task]) -> dict[Task, _Outcome]:
        """Run the tasks as one batch. If that fails, run each half, and so on down to the tasks at fault."""
        tasks = [task for task in tasks if task.is_wanted()]
        if not tasks:
            return {}
        began, rows = time.monotonic(), sum(task.rows for task in tasks)
        options = RunOptions(timeout=_seconds_until(max(task.deadline for task in tasks)))
        try:
            inputs = _concatenate([task.inputs for task in tasks])
            outputs = route.servable.runner.run(route.signature, inputs, options)
        except ServingError as error:
            if len(tasks) == 1:
                return {tasks[0]: ServingError(error.code, error.message)}  # a copy has no traceback
        except Exception as error:  # a bug of ours fails these tasks, and leaves the thread alive
            return dict.fromkeys(tasks, unexpected(error, "running a batch"))
        else:
            self._metrics.count_run(route.model, rows, time.monotonic() - began)
            if len(tasks) == 1:
                return {tasks[0]: outputs}
            if _common_rows(outputs) == rows:
                return _split(outputs, tasks)
        middle = len(tasks) // 2
        return self._run_batch(route, tasks[:middle]) | self._run_batch(route, tasks[middle:])


@dataclass(eq=False)
class _RunningBatch:
    """The tasks that one thread is running."""

    route: Route
    tasks: list[Task]
    began: float
    full: bool


@dataclass
class _Queue:
    """The tasks and timing estimates of one route. Deleted when idle, so that the estimates stay current."""

    waiting: list[Task] = field(default_factory=list)  # oldest first
    running: list[_RunningBatch] = field(default_factory=list)
    expected_tasks: int = 0  # the next batch waits for this many, until `gather_until`
    gather_until: float = 0
    batch_seconds: float = 0  # the longest recent run; it decays with each shorter one
    row_seconds: float = 0  # a moving average over full batches, or 0 until there has been one

    def drop_unwanted(self) -> None:
        self.waiting = [task for task in self.waiting if task.is_wanted()]

    def running_rows(self) -> int:
        return sum(task.rows for batch in self.running for task in batch.tasks)


class Scheduler:
    """The queues, and the threads that empty them.

    It avoids small batches, whose rows cost several times more, but never delays a client that is alone.
    """

    def __init__(self, settings: Batching, run: Callable[[Route, list[Task]], dict[Task, _Outcome]]) -> None:
        self._settings, self._run = settings, run
        self._changed = threading.Condition()  # guards the queues and all that they hold
        self._queues: dict[Route, _Queue] = {}
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._work, name="batch", daemon=True) for _ in range(settings.threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, route: Route, task: Task, *, admitted: bool = False) -> None:
        """Queue `task`, or refuse it if there is no room. A request's later parts are already `admitted`."""
        with self._changed:
            if self._stopped:
                raise ServingError(*_STOPPING)
            queue = self._queues.setdefault(route, _Queue())
            queue.drop_unwanted()
            if not admitted:
                self._check_room(queue, task)
            queue.waiting.append(task)
            self._changed.notify()

    def depth(self) -> int:
        with self._changed:
            return sum(task.is_wanted() for queue in self._queues.values() for task in queue.waiting)

    def stop(self) -> None:
        """Fail what is queued, and start nothing more."""
        with self._changed:
            self._stopped = True
            for queue in self._queues.values():
                for task in queue.waiting:
                    task.finish(ServingError(*_STOPPING))
            self._changed.notify_all()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _check_room(self, queue: _Queue, task: Task) -> None:
        batch_rows = self._settings.batch_rows
        queued = sum(min(each.rows, batch_rows) for each in queue.waiting)
        if queued + min(task.rows, batch_rows) > batch_rows * self._settings.queued_batches:
            raise ServingError(StatusCode.UNAVAILABLE, "The queue is full. Try again later.")
        # Refuse a task that would expire before its batch ends: running it would only delay the others.
        wait = (queued + queue.running_rows() + batch_rows) * queue.row_seconds
        if queued >= batch_rows and task.arrived + wait > task.deadline:
            message = f"The queue is about {wait:.1f} seconds long, beyond the deadline. Try again later."
            raise ServingError(StatusCode.UNAVAILABLE, message)

    def _work(self) -> None:
        while batch := self._next_batch():
            self._finish(batch, self._run(batch.route, batch.tasks))
            batch.tasks.clear()  # or an idle thread would keep its last requests in memory

    def _next_batch(self) -> _RunningBatch | None:
        """Wait until a batch is due, and take it from the queue whose first task is oldest."""
        with self._changed:
            while not self._stopped:
                now = time.monotonic()
                for route, queue in list(self._queues.items()):
                    queue.drop_unwanted()
                    if not queue.waiting and not queue.running and now >= queue.gather_until:
                        del self._queues[route]
                starts = {route: self._start_time(route, queue) for route, queue in self._queues.items()}
                if due := [route for route, start in starts.items() if start <= now]:
                    self._changed.notify()  # there may be more for another thread
                    return self._start(min(due, key=lambda r: self._queues[r].waiting[0].arrived), now)
                self._changed.wait(_seconds_until(min(starts.values(), default=math.inf)))
            return None

    def _start_time(self, route: Route, queue: _Queue) -> float:
        """When this queue's next batch should start, if no task arrives and no batch ends before then."""
        if not queue.waiting:
            return math.inf
        if route.slow:
            slow_batches = sum(len(other.running) for key, other in self._queues.items() if key.slow)
            if slow_batches >= max(1, self._settings.threads - 1):
                return math.inf
        if not route.shared or self._fills_a_batch(queue.waiting):
            return 0
        # A small batch would compete with a running one for the cores, so it waits until that one has ended
        # or is overdue. It also waits for `batch_timeout_micros`, and for the clients that are expected back.
        overdue_after = max(_MIN_OVERDUE_SECONDS, 2 * queue.batch_seconds)
        return max(
            queue.waiting[0].arrived + self._settings.wait_seconds,
            queue.gather_until if len(queue.waiting) < queue.expected_tasks else 0,
            *(batch.began + overdue_after for batch in queue.running),
        )

    def _fills_a_batch(self, tasks: list[Task]) -> bool:
        rows, size = sum(task.rows for task in tasks), sum(task.size for task in tasks)
        return rows >= self._settings.batch_rows or size >= _BATCH_BYTES

    def _start(self, route: Route, now: float) -> _RunningBatch:
        queue = self._queues[route]
        full = not route.shared or self._fills_a_batch(queue.waiting)
        tasks = self._choose(queue.waiting) if route.shared else queue.waiting[:1]
        queue.waiting = [task for task in queue.waiting if task not in tasks]
        queue.running.append(_RunningBatch(route, tasks, now, full))
        return queue.running[-1]

    def _choose(self, waiting: list[Task]) -> list[Task]:
        """The oldest task, so that none starves, and those nearest to it in length, for least padding."""

        def log_length(task: Task) -> float:
            return math.log1p(task.size / task.rows)

        oldest, *others = waiting
        chosen, rows, size = [oldest], oldest.rows, oldest.size
        for task in sorted(others, key=lambda task: abs(log_length(task) - log_length(oldest))):
            if rows + task.rows <= self._settings.batch_rows and size + task.size <= _BATCH_BYTES:
                chosen.append(task)
                rows, size = rows + task.rows, size + task.size
        return chosen

    def _finish(self, batch: _RunningBatch, outcomes: dict[Task, _Outcome]) -> None:
        """Update the queue's estimates, and answer the batch's callers."""
        with self._changed:
            now, queue = time.monotonic(), self._queues[batch.route]
            seconds = now - batch.began
            if batch.full:
                # Batches that run side by side share the cores, so count the rows of them all.
                row_seconds = seconds / max(1, queue.running_rows())
                weight = 0.3 if queue.row_seconds else 1
                queue.row_seconds += weight * (row_seconds - queue.row_seconds)
            queue.running.remove(batch)
            queue.batch_seconds = max(seconds, 0.8 * queue.batch_seconds)
            queue.expected_tasks = len(queue.waiting) + len(batch.tasks)
            queue.gather_until = now + min(_GATHER_SHARE * seconds, _GATHER_SECONDS)
            # Answer last. A client that sent again before `expected_tasks` was set would be counted twice,
            # and its new task would wait for a second one that never comes.
            for task, outcome in outcomes.items():
                task.finish(outcome)


def _seconds_until(moment: float) -> float | None:
    """A timeout that ends at `moment`, or None if that is infinite."""
    return None if moment == math.inf else moment - time.monotonic()


def _common_rows(arrays: Arrays) -> int | None:
    """The first dimension, if all have the same."""
    counts = {len(array) if array.ndim else None for array in arrays.values()}
    return counts.pop() if len(counts) == 1 else None


def _row_sizes(inputs: Arrays, rows: int | None) -> np.ndarray:
    """The bytes of text in each row. A request without rows counts as one row."""
    sizes = np.zeros(rows or 1, np.int64)
    for array in inputs.values():
        if array.dtype == object and array.size:
            sizes += np.fromiter(map(len, array.flat), np.int64).reshape(len(sizes), -1).sum(axis=1)
    return sizes


def _concatenate(parts: list[Arrays]) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _split(outputs: Arrays, tasks: list[Task]) -> dict[Task, _Outcome]:
    """Give each task its own rows of a batch's outputs."""
    return {
        task: {name: array[end - task.rows : end] for name, array in outputs.items()}
        for task, end in zip(tasks, accumulate(task.rows for task in tasks), strict=True)
    }
