"""The queues of one lane: which tasks go together, and when."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from grpc import StatusCode

from keras_transformer.artifacts import Arrays
from keras_transformer.server.config import Batching
from keras_transformer.server.costs import Lane, batch_cost
from keras_transformer.server.servable import Servable
from keras_transformer.server.status import ServingError, gone, too_late

# Clients that were just answered often send again at once. The next batch waits for them for this share of
# the last one's run time, and no longer than these seconds.
_GATHER_SHARE, _GATHER_SECONDS = 0.1, 0.25
_MIN_OVERDUE_SECONDS = 1.0  # no running batch counts as overdue before this

# A task's outputs or error. Only copies of these errors are raised: a traceback would tie the request into
# a reference cycle, and keep it in memory until the next garbage collection.
Outcome = Arrays | ServingError
_STOPPING = StatusCode.UNAVAILABLE, "The server is stopping."


@dataclass(frozen=True)
class Route:
    """Tasks with equal routes wait in the same queue."""

    model: str
    servable: Servable
    signature: str
    row_shapes: tuple[tuple[int, ...], ...]  # of each input, without the batch dimension
    shared: bool  # whether the tasks may run together
    lane: Lane


@dataclass(eq=False)
class Task:
    """A request, or one part of a large request."""

    inputs: Arrays
    rows: int
    cost: int
    deadline: float
    arrived: float = field(default_factory=time.monotonic)
    # Never marked as running, so that a caller can cancel it, and leave, even while its batch runs.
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
            outcome = gone()
        if not isinstance(outcome, ServingError):
            return outcome
        # gRPC reports an expired deadline as a cancellation, so the clock decides.
        if not self.future.done() or time.monotonic() >= self.deadline:
            raise too_late()
        raise ServingError(outcome.code, outcome.message)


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

    def __init__(self, settings: Batching, run: Callable[[Route, list[Task]], dict[Task, Outcome]]) -> None:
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
                self._changed.wait(seconds_until(min(starts.values(), default=math.inf)))
            return None

    def _start_time(self, route: Route, queue: _Queue) -> float:
        """When this queue's next batch should start, if no task arrives and no batch ends before then."""
        if not queue.waiting:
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
        rows, cost = sum(task.rows for task in tasks), sum(task.cost for task in tasks)
        return rows >= self._settings.batch_rows or cost >= batch_cost(self._settings)

    def _start(self, route: Route, now: float) -> _RunningBatch:
        queue = self._queues[route]
        full = not route.shared or self._fills_a_batch(queue.waiting)
        tasks = self._choose(queue.waiting) if route.shared else queue.waiting[:1]
        queue.waiting = [task for task in queue.waiting if task not in tasks]
        queue.running.append(_RunningBatch(route, tasks, now, full))
        return queue.running[-1]

    def _choose(self, waiting: list[Task]) -> list[Task]:
        """The oldest task, so that none starves, and those nearest to it in cost, for least padding."""

        def log_cost(task: Task) -> float:
            return math.log1p(task.cost / task.rows)

        oldest, *others = waiting
        chosen, rows, cost = [oldest], oldest.rows, oldest.cost
        for task in sorted(others, key=lambda task: abs(log_cost(task) - log_cost(oldest))):
            if rows + task.rows <= self._settings.batch_rows and cost + task.cost <= batch_cost(
                self._settings
            ):
                chosen.append(task)
                rows, cost = rows + task.rows, cost + task.cost
        return chosen

    def _finish(self, batch: _RunningBatch, outcomes: dict[Task, Outcome]) -> None:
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


def seconds_until(moment: float) -> float | None:
    """A timeout that ends at `moment`, or None if that is infinite."""
    return None if moment == math.inf else moment - time.monotonic()
