"""The queue between requests and the threads that run them: who goes next, with whom, and when."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode

from keras_transformer.server.settings import Batching
from keras_transformer.server.status import ServingError, unexpected

BATCH_BYTES = 32_768  # of text; more would keep a batch's clients waiting for a long time

# After a batch, the next waits for the clients that were just answered: this share of its run time, at most.
_GATHER_SHARE, _GATHER_SECONDS = 0.1, 0.25
_LEAST_PATIENCE = 1.0  # seconds for which a running batch keeps smaller ones from starting beside it


@dataclass(eq=False)
class Task:
    """A request, or a part of one."""

    inputs: Any
    run: Callable[[list["Task"]], None]  # sets each task's `outputs` or `error`; the same within a lane
    rows: int
    size: int  # bytes of text
    deadline: float
    arrived: float = field(default_factory=time.monotonic)
    done: threading.Event = field(default_factory=threading.Event)
    outputs: Any = None
    # Not an exception, which would tie the request into a cycle with its traceback.
    error: tuple[StatusCode, str] | None = None

    def abandon(self, code: StatusCode, message: str) -> None:
        """Let the caller go without an answer."""
        if not self.done.is_set():
            self.error = code, message
            self.done.set()

    def is_wanted(self) -> bool:
        return not self.done.is_set() and time.monotonic() < self.deadline


@dataclass(frozen=True)
class Route:
    """Tasks with equal routes wait in one lane."""

    key: Hashable
    shared: bool  # whether they may run together
    slow: bool = False  # such tasks never take the last thread


@dataclass(eq=False)
class _Run:
    route: Route
    tasks: list[Task]
    began: float
    full: bool


@dataclass
class _Lane:
    """It lasts while it is busy, so what it has learnt is of the present load."""

    tasks: list[Task] = field(default_factory=list)  # oldest first
    runs: list[_Run] = field(default_factory=list)
    expected: int = 0  # the next batch waits for so many tasks, until `gather_until`
    gather_until: float = 0
    usual_seconds: float = 0  # of the longer runs
    row_seconds: float = 0  # the pace of full batches; 0 until there has been one


class Scheduler:
    """Avoids small batches, whose rows cost several times more, but never delays a client that is alone."""

    def __init__(self, settings: Batching) -> None:
        self._settings = settings
        self._changed = threading.Condition()
        self._lanes: dict[Route, _Lane] = {}
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, name="batch", daemon=True) for _ in range(settings.threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, route: Route, task: Task, *, admitted: bool = False) -> None:
        """Queue `task`, or refuse it. The later parts of a request are already `admitted`."""
        with self._changed:
            if self._closed:
                raise ServingError(StatusCode.UNAVAILABLE, "The server is stopping.")
            lane = self._lanes.setdefault(route, _Lane())
            if not admitted:
                self._check_room(lane, task)
            lane.tasks.append(task)
            self._changed.notify()

    def withdraw(self, route: Route, task: Task) -> None:
        """Free the place of a task that nobody waits for any more."""
        with self._changed:
            if (lane := self._lanes.get(route)) and task in lane.tasks:
                lane.tasks.remove(task)

    def depth(self) -> int:
        with self._changed:
            return sum(len(lane.tasks) for lane in self._lanes.values())

    def stop(self) -> None:
        """Fail what is queued, and start nothing more."""
        with self._changed:
            self._closed = True
            for lane in self._lanes.values():
                for task in lane.tasks:
                    task.abandon(StatusCode.UNAVAILABLE, "The server is stopping.")
            self._changed.notify_all()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _check_room(self, lane: _Lane, task: Task) -> None:
        batch = self._settings.batch_rows
        queued = sum(min(each.rows, batch) for each in lane.tasks)
        if queued + min(task.rows, batch) > batch * self._settings.queued_batches:
            raise ServingError(StatusCode.UNAVAILABLE, "The queue is full. Try again later.")
        # Left to expire in the queue or in their runs, such requests would use the server up for nothing.
        ahead = queued + sum(each.rows for run in lane.runs for each in run.tasks)
        wait = (ahead + batch) * lane.row_seconds
        if queued >= batch and task.arrived + wait > task.deadline:
            message = f"The queue is about {wait:.1f} seconds long, beyond the deadline. Try again later."
            raise ServingError(StatusCode.UNAVAILABLE, message)

    def _work(self) -> None:
        while run := self._next_run():
            try:
                run.tasks[0].run(run.tasks)
            except Exception as error:
                message = unexpected(error, "running a batch").message
                for task in run.tasks:
                    task.error = StatusCode.INTERNAL, message
            self._note_end(run)
            run.tasks.clear()  # or an idle thread would keep its last requests in memory

    def _next_run(self) -> _Run | None:
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                self._tidy(now)
                starts = {route: self._start_time(route, lane) for route, lane in self._lanes.items()}
                if ready := [route for route, start in starts.items() if start <= now]:
                    self._changed.notify()  # there may be more for another thread
                    return self._begin(min(ready, key=lambda r: self._lanes[r].tasks[0].arrived), now)
                soonest = min(starts.values(), default=math.inf)
                self._changed.wait(None if soonest == math.inf else soonest - now)
            return None

    def _tidy(self, now: float) -> None:
        for route, lane in list(self._lanes.items()):
            lane.tasks = [task for task in lane.tasks if task.is_wanted()]
            if not lane.tasks and not lane.runs and now >= lane.gather_until:
                del self._lanes[route]

    def _start_time(self, route: Route, lane: _Lane) -> float:
        """When this lane's next batch should begin, if nothing else happens."""
        if not lane.tasks:
            return math.inf
        if route.slow:
            running = sum(len(other.runs) for key, other in self._lanes.items() if key.slow)
            if running >= max(1, self._settings.threads - 1):
                return math.inf
        if not route.shared or self._is_full(lane.tasks):
            return 0
        # A small batch beside a running one would take its cores. It goes only if that one is overdue.
        patience = max(_LEAST_PATIENCE, 2 * lane.usual_seconds)
        return max(
            lane.tasks[0].arrived + self._settings.wait_seconds,
            lane.gather_until if len(lane.tasks) < lane.expected else 0,
            *(run.began + patience for run in lane.runs),
        )

    def _is_full(self, tasks: list[Task]) -> bool:
        rows, size = sum(task.rows for task in tasks), sum(task.size for task in tasks)
        return rows >= self._settings.batch_rows or size >= BATCH_BYTES

    def _begin(self, route: Route, now: float) -> _Run:
        lane = self._lanes[route]
        full = not route.shared or self._is_full(lane.tasks)
        tasks = self._choose(lane.tasks) if route.shared else lane.tasks[:1]
        lane.tasks = [task for task in lane.tasks if task not in tasks]
        lane.runs.append(_Run(route, tasks, now, full))
        return lane.runs[-1]

    def _choose(self, waiting: list[Task]) -> list[Task]:
        """The oldest task, so that none starves, and those nearest to it in length."""

        def length(task: Task) -> float:
            return math.log1p(task.size / task.rows)

        oldest, *others = waiting
        chosen, rows, size = [oldest], oldest.rows, oldest.size
        for task in sorted(others, key=lambda task: abs(length(task) - length(oldest))):
            if rows + task.rows <= self._settings.batch_rows and size + task.size <= BATCH_BYTES:
                chosen.append(task)
                rows, size = rows + task.rows, size + task.size
        return chosen

    def _note_end(self, run: _Run) -> None:
        with self._changed:
            now, lane = time.monotonic(), self._lanes[run.route]
            seconds = now - run.began
            if run.full:
                pace = seconds / max(1, sum(task.rows for each in lane.runs for task in each.tasks))
                lane.row_seconds += (pace - lane.row_seconds) * (0.3 if lane.row_seconds else 1)
            lane.runs.remove(run)
            lane.usual_seconds = max(seconds, 0.8 * lane.usual_seconds)
            lane.expected = len(lane.tasks) + len(run.tasks)
            lane.gather_until = now + min(_GATHER_SHARE * seconds, _GATHER_SECONDS)
            # Only now, or a client that came straight back would be counted twice, and wait for itself.
            for task in run.tasks:
                task.done.set()
