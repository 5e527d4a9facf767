"""Batching across clients. `Batcher` turns a request into tasks, and each lane's `Scheduler` groups them."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from grpc import StatusCode

from keras_transformer.artifacts import Arrays
from keras_transformer.inference.requests import RunOptions
from keras_transformer.inference.signatures import joined
from keras_transformer.server.core.config import Batching
from keras_transformer.server.core.costs import Lane, batch_cost, common_rows, in_parts, lane_of
from keras_transformer.server.core.metrics import Metrics
from keras_transformer.server.core.servable import Call, Servable
from keras_transformer.server.core.status import (
    ServingError,
    cancelled,
    deadline_exceeded,
    invalid,
    unexpected,
)

# Clients that were just answered often send again at once. The next batch waits for them for this share of
# the last one's run time, and no longer than these seconds.
_GATHER_SHARE, _GATHER_SECONDS = 0.1, 0.25
_MIN_OVERDUE_SECONDS = 1.0  # no running batch counts as overdue before this

# A task's outputs or error. Only copies of these errors are raised: a traceback would tie the request into
# a reference cycle, and keep it in memory until the next garbage collection.
Outcome = Arrays | ServingError
_STOPPING = StatusCode.UNAVAILABLE, "The server is stopping."


@dataclass(frozen=True)
class QueueKey:
    """Tasks with equal keys wait in the same queue."""

    model: str
    servable: Servable
    signature: str
    row_shapes: tuple[tuple[int, ...], ...]  # Each input's shape is here, without the batch dimension.
    shared: bool  # If this is true, the tasks may run in one batch.
    lane: Lane


@dataclass(eq=False)
class BatchTask:
    """A request, or one part of a large request."""

    inputs: Arrays
    rows: int
    cost: int
    deadline: float
    arrived: float = field(default_factory=time.monotonic)
    # This future is never marked as running, so that a caller can cancel it even while its batch runs.
    future: Future[Outcome] = field(default_factory=Future)

    def is_wanted(self) -> bool:
        return not self.future.done() and time.monotonic() < self.deadline

    def finish(self, outcome: Outcome) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled
            self.future.set_result(outcome)

    def wait(self) -> Arrays:
        """The outputs, or a `ServingError` if the task fails, expires or is cancelled."""
        try:
            outcome = self.future.result(seconds_until(self.deadline))
        except (CancelledError, TimeoutError):
            outcome = cancelled()
        if not isinstance(outcome, ServingError):
            return outcome
        # gRPC reports an expired deadline as a cancellation, so the clock decides.
        if not self.future.done() or time.monotonic() >= self.deadline:
            raise deadline_exceeded()
        raise ServingError(outcome.code, outcome.message)


@dataclass(eq=False)
class _RunningBatch:
    """The tasks that one thread is running."""

    key: QueueKey
    tasks: list[BatchTask]
    began: float
    full: bool


@dataclass
class _Queue:
    """The tasks and timing estimates for one key. Deleted when idle, so that the estimates stay current."""

    waiting: list[BatchTask] = field(default_factory=list)  # The oldest task is first.
    running: list[_RunningBatch] = field(default_factory=list)
    expected_tasks: int = 0  # the next batch waits for this many, until `gather_until`
    gather_until: float = 0
    batch_seconds: float = 0  # This is the longest recent run. It decays with each shorter one.
    row_seconds: float = 0  # This is a moving average over full batches, or 0 until there has been one.

    def drop_unwanted(self) -> None:
        self.waiting = [task for task in self.waiting if task.is_wanted()]

    def running_rows(self) -> int:
        return sum(task.rows for batch in self.running for task in batch.tasks)


class Scheduler:
    """The queues, and the threads that empty them.

    It avoids small batches, whose rows cost several times more, but never delays a client that is alone.
    """

    def __init__(
        self, settings: Batching, run: Callable[[QueueKey, list[BatchTask]], dict[BatchTask, Outcome]]
    ) -> None:
        self._settings, self._run = settings, run
        self._changed = threading.Condition()  # It guards the queues and all that they hold.
        self._queues: dict[QueueKey, _Queue] = {}
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._work, name="batch", daemon=True) for _ in range(settings.threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, key: QueueKey, task: BatchTask, *, admitted: bool = False) -> None:
        """Queue `task`, or refuse it if there is no room. A request's later parts are already `admitted`."""
        with self._changed:
            if self._stopped:
                raise ServingError(*_STOPPING)
            queue = self._queues.setdefault(key, _Queue())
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

    def _check_room(self, queue: _Queue, task: BatchTask) -> None:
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
            self._finish(batch, self._run(batch.key, batch.tasks))
            batch.tasks.clear()  # an idle thread must not keep its last requests in memory

    def _next_batch(self) -> _RunningBatch | None:
        """Wait until a batch is due, and take it from the queue whose first task is oldest."""
        with self._changed:
            while not self._stopped:
                now = time.monotonic()
                for key, queue in list(self._queues.items()):
                    queue.drop_unwanted()
                    if not queue.waiting and not queue.running and now >= queue.gather_until:
                        del self._queues[key]
                starts = {key: self._start_time(key, queue) for key, queue in self._queues.items()}
                if due := [key for key, start in starts.items() if start <= now]:
                    self._changed.notify()  # there may be more for another thread
                    return self._start(min(due, key=lambda k: self._queues[k].waiting[0].arrived), now)
                self._changed.wait(seconds_until(min(starts.values(), default=math.inf)))
            return None

    def _start_time(self, key: QueueKey, queue: _Queue) -> float:
        """When this queue's next batch should start, if no task arrives and no batch ends before then."""
        if not queue.waiting:
            return math.inf
        if not key.shared or self._fills_a_batch(queue.waiting):
            return 0
        # A small batch would compete with a running one for the cores, so it waits until that one has ended
        # or is overdue. It also waits for `batch_timeout_micros`, and for the clients that are expected back.
        overdue_after = max(_MIN_OVERDUE_SECONDS, 2 * queue.batch_seconds)
        return max(
            queue.waiting[0].arrived + self._settings.wait_seconds,
            queue.gather_until if len(queue.waiting) < queue.expected_tasks else 0,
            *(batch.began + overdue_after for batch in queue.running),
        )

    def _fills_a_batch(self, tasks: list[BatchTask]) -> bool:
        rows, cost = sum(task.rows for task in tasks), sum(task.cost for task in tasks)
        return rows >= self._settings.batch_rows or cost >= batch_cost(self._settings)

    def _start(self, key: QueueKey, now: float) -> _RunningBatch:
        queue = self._queues[key]
        full = not key.shared or self._fills_a_batch(queue.waiting)
        tasks = self._choose(queue.waiting) if key.shared else queue.waiting[:1]
        queue.waiting = [task for task in queue.waiting if task not in tasks]
        queue.running.append(_RunningBatch(key, tasks, now, full))
        return queue.running[-1]

    def _choose(self, waiting: list[BatchTask]) -> list[BatchTask]:
        """Take the oldest task, so that none starves, and those nearest to it in cost, which pad least."""

        def log_cost(task: BatchTask) -> float:
            return math.log1p(task.cost / task.rows)

        oldest, *others = waiting
        most_rows, most_cost = self._settings.batch_rows, batch_cost(self._settings)
        chosen, rows, cost = [oldest], oldest.rows, oldest.cost
        for task in sorted(others, key=lambda task: abs(log_cost(task) - log_cost(oldest))):
            if rows + task.rows <= most_rows and cost + task.cost <= most_cost:
                chosen.append(task)
                rows, cost = rows + task.rows, cost + task.cost
        return chosen

    def _finish(self, batch: _RunningBatch, outcomes: dict[BatchTask, Outcome]) -> None:
        """Update the queue's estimates, and answer the batch's callers."""
        with self._changed:
            now, queue = time.monotonic(), self._queues[batch.key]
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


class Batcher:
    """Runs requests on the schedulers' threads, joined with other clients' where the signature allows it."""

    def __init__(self, settings: Batching, metrics: Metrics) -> None:
        if not settings.enabled:  # each request needs a thread of its own, as none can join another
            settings = replace(settings, threads=2 * settings.threads)
        self._settings, self._metrics = settings, metrics
        costly = replace(settings, threads=max(1, settings.threads // 2))
        self._lanes = {
            lane: Scheduler(settings if lane is Lane.QUICK else costly, self._run_batch) for lane in Lane
        }
        metrics.queue_depth.set_function(lambda: sum(lane.depth() for lane in self._lanes.values()))

    def run(
        self, model: str, servable: Servable, call: Call, deadline: float, cancellation: Future[None]
    ) -> Arrays:
        """Wait for all of the signature's outputs. `deadline` is on the clock of `time.monotonic`."""
        settings, rows = self._settings, common_rows(call.inputs)
        self.check(call)
        batchable = bool(settings.enabled and rows and (call.by_rows or settings.strict))
        row_shapes = tuple(call.inputs[name].shape[1:] for name in sorted(call.inputs)) if batchable else ()

        def answer(inputs: Arrays, costs: np.ndarray, *, admitted: bool = False) -> Arrays:
            lane = lane_of(costs, call.costs, settings)
            shared = batchable and lane is not Lane.LONG and len(costs) <= settings.batch_rows
            task = BatchTask(inputs, len(costs), int(costs.sum()), deadline)
            future = task.future  # the callback outlives the task, and must not keep its inputs
            cancellation.add_done_callback(lambda _: future.cancel())
            key = QueueKey(model, servable, call.signature, row_shapes, shared, lane)
            self._lanes[lane].submit(key, task, admitted=admitted)
            outputs = task.wait()
            if settings.strict and len(costs) <= settings.batch_rows and common_rows(outputs) != task.rows:
                message = "With batching, the first dimension of every output must be that of the inputs."
                raise ServingError(StatusCode.FAILED_PRECONDITION, message)
            return outputs

        parts = in_parts(call.costs, settings) if batchable and call.joinable else []
        if len(parts) < 2:
            return answer(call.inputs, call.costs)
        found: list[Arrays] = []
        for part in parts:  # The parts run one at a time, so that other clients' requests run in between.
            inputs = {name: array[part] for name, array in call.inputs.items()}
            found.append(answer(inputs, call.costs[part], admitted=bool(found)))
        order = np.argsort(np.concatenate(parts))
        return {name: array[order] for name, array in joined(found).items()}

    def stop(self) -> None:
        for scheduler in self._lanes.values():
            scheduler.stop()

    def join(self) -> None:
        for scheduler in self._lanes.values():
            scheduler.join()

    def check(self, call: Call) -> None:
        """With strict settings, refuse what TF Serving cannot batch."""
        if not self._settings.strict:
            return
        if (rows := common_rows(call.inputs)) is None:
            raise invalid(
                "With batching, send every input as a list, all of the same size in the first dimension."
            )
        most = self._settings.request_rows
        if most is not None and rows > most:
            raise invalid(f"The request has {rows} rows, and max_batch_size is {most}. Send fewer at a time.")

    def _run_batch(self, key: QueueKey, tasks: list[BatchTask]) -> dict[BatchTask, Outcome]:
        """Run the tasks as one batch. If that fails, run each half, and so on down to the tasks at fault."""
        tasks = [task for task in tasks if task.is_wanted()]
        if not tasks:
            return {}
        began, rows = time.monotonic(), sum(task.rows for task in tasks)
        options = RunOptions(
            timeout=seconds_until(max(task.deadline for task in tasks)),
            cancellation=_when_all_end(tasks),
            background=key.lane is not Lane.QUICK,
        )
        try:
            inputs = joined([task.inputs for task in tasks]) if len(tasks) > 1 else tasks[0].inputs
            outputs = key.servable.runner.run(key.signature, inputs, options)
        except ServingError as error:
            if len(tasks) == 1:
                return {tasks[0]: ServingError(error.code, error.message)}  # a copy has no traceback
        except Exception as error:  # a bug of ours fails these tasks, and leaves the thread alive
            return dict.fromkeys(tasks, unexpected(error, "running a batch"))
        else:
            self._metrics.count_run(key.model, rows, time.monotonic() - began)
            if len(tasks) == 1:
                return {tasks[0]: outputs}
            if common_rows(outputs) == rows:
                return _split(outputs, tasks)
        middle = len(tasks) // 2
        return self._run_batch(key, tasks[:middle]) | self._run_batch(key, tasks[middle:])


def _when_all_end(tasks: list[BatchTask]) -> Future[None]:
    """A future that is cancelled once nobody waits for any of the tasks."""
    abandoned, ended, count = Future[None](), itertools.count(1), len(tasks)
    for task in tasks:
        task.future.add_done_callback(lambda _: next(ended) == count and abandoned.cancel())
    return abandoned


def _split(outputs: Arrays, tasks: list[BatchTask]) -> dict[BatchTask, Outcome]:
    """Give each task its own rows of a batch's outputs."""
    return {
        task: {name: array[end - task.rows : end] for name, array in outputs.items()}
        for task, end in zip(tasks, itertools.accumulate(task.rows for task in tasks), strict=True)
    }


def seconds_until(moment: float) -> float | None:
    """A timeout that ends at `moment`, or None if that is infinite."""
    return None if moment == math.inf else moment - time.monotonic()
