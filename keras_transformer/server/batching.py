"""Batching across clients: a request becomes tasks in its lane, and a batch of tasks one run of the model."""

import dataclasses
import itertools
import time
from concurrent.futures import Future

import numpy as np
from grpc import StatusCode

from keras_transformer.artifacts import Arrays
from keras_transformer.inference.base import RunOptions
from keras_transformer.inference.served import joined
from keras_transformer.server.config import Batching
from keras_transformer.server.costs import Lane, common_rows, in_parts, lane_of
from keras_transformer.server.metrics import Metrics
from keras_transformer.server.scheduler import Outcome, Route, Scheduler, Task, seconds_until
from keras_transformer.server.servable import Call, Servable
from keras_transformer.server.status import ServingError, invalid, unexpected


class Batcher:
    """Runs requests on the schedulers' threads, joined with other clients' where the signature allows it."""

    def __init__(self, settings: Batching, metrics: Metrics) -> None:
        if not settings.enabled:  # each request needs a thread of its own, as none can join another
            settings = dataclasses.replace(settings, threads=2 * settings.threads)
        self._settings, self._metrics = settings, metrics
        costly = dataclasses.replace(settings, threads=max(1, settings.threads // 2))
        self.lanes = {
            lane: Scheduler(settings if lane is Lane.QUICK else costly, self._run_batch) for lane in Lane
        }
        metrics.queue_depth.set_function(lambda: sum(lane.depth() for lane in self.lanes.values()))

    def run(
        self, model: str, servable: Servable, call: Call, deadline: float, cancellation: Future[None]
    ) -> Arrays:
        """Wait for all of the signature's outputs. `deadline` is on the clock of `time.monotonic`."""
        settings, rows = self._settings, common_rows(call.inputs)
        if settings.strict:
            self._refuse_as_tf_serving(rows)
        batchable = bool(settings.enabled and rows and (call.by_rows or settings.strict))
        row_shapes = tuple(call.inputs[name].shape[1:] for name in sorted(call.inputs)) if batchable else ()

        def answer(inputs: Arrays, costs: np.ndarray, *, admitted: bool = False) -> Arrays:
            lane = lane_of(costs, call.costs, settings)
            shared = batchable and lane is not Lane.LONG and len(costs) <= settings.batch_rows
            task = Task(inputs, len(costs), int(costs.sum()), deadline)
            future = task.future  # the callback outlives the task, and must not keep its inputs
            cancellation.add_done_callback(lambda _: future.cancel())
            route = Route(model, servable, call.signature, row_shapes, shared, lane)
            self.lanes[lane].submit(route, task, admitted=admitted)
            outputs = task.wait()
            if settings.strict and len(costs) <= settings.batch_rows and common_rows(outputs) != task.rows:
                message = "With batching, the first dimension of every output must be that of the inputs."
                raise ServingError(StatusCode.FAILED_PRECONDITION, message)
            return outputs

        parts = in_parts(call.costs, settings) if batchable and call.joinable else []
        if len(parts) < 2:
            return answer(call.inputs, call.costs)
        found: list[Arrays] = []
        for part in parts:  # one at a time, so that other clients get their turns in between
            inputs = {name: array[part] for name, array in call.inputs.items()}
            found.append(answer(inputs, call.costs[part], admitted=bool(found)))
        order = np.argsort(np.concatenate(parts))
        return {name: array[order] for name, array in joined(found).items()}

    def _refuse_as_tf_serving(self, rows: int | None) -> None:
        if rows is None:
            raise invalid(
                "With batching, send every input as a list, all of the same size in the first dimension."
            )
        most = self._settings.request_rows
        if most is not None and rows > most:
            raise invalid(f"The request has {rows} rows, and max_batch_size is {most}. Send fewer at a time.")

    def _run_batch(self, route: Route, tasks: list[Task]) -> dict[Task, Outcome]:
        """Run the tasks as one batch. If that fails, run each half, and so on down to the tasks at fault."""
        tasks = [task for task in tasks if task.is_wanted()]
        if not tasks:
            return {}
        began, rows = time.monotonic(), sum(task.rows for task in tasks)
        options = RunOptions(
            timeout=seconds_until(max(task.deadline for task in tasks)),
            cancellation=_when_all_end(tasks),
            background=route.lane is not Lane.QUICK,
        )
        try:
            inputs = joined([task.inputs for task in tasks]) if len(tasks) > 1 else tasks[0].inputs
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
            if common_rows(outputs) == rows:
                return _split(outputs, tasks)
        middle = len(tasks) // 2
        return self._run_batch(route, tasks[:middle]) | self._run_batch(route, tasks[middle:])


def _when_all_end(tasks: list[Task]) -> Future[None]:
    """A future that is cancelled once nobody waits for any of the tasks."""
    abandoned, ended, count = Future[None](), itertools.count(1), len(tasks)
    for task in tasks:
        task.future.add_done_callback(lambda _: next(ended) == count and abandoned.cancel())
    return abandoned


def _split(outputs: Arrays, tasks: list[Task]) -> dict[Task, Outcome]:
    """Give each task its own rows of a batch's outputs."""
    return {
        task: {name: array[end - task.rows : end] for name, array in outputs.items()}
        for task, end in zip(tasks, itertools.accumulate(task.rows for task in tasks), strict=True)
    }
