"""Running a SavedModel in a TF1 session. This is the server's only module that imports TensorFlow."""

import math
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from grpc import StatusCode
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from keras_transformer.artifacts import Arrays
from keras_transformer.inference.requests import RunOptions
from keras_transformer.protocol.messages import Message, PredictionLog, SignatureDefMap
from keras_transformer.runtime import load_text_ops
from keras_transformer.server.core.status import ServingError, invalid, unloaded

_CODES = {code.value[0]: code for code in StatusCode}  # TensorFlow numbers its errors as gRPC does
_SLOTS = 32 + 4 * (os.cpu_count() or 1)  # One version can have this many runs at once. More would wait.
_THIS_THREAD = -1  # as `inter_op_thread_pool`, this runs the ops on the calling thread
_CLOSED = tf.errors.OpError, RuntimeError  # A closed session raises one of these.
_MAX_WARMUP_RECORDS = 1000


class SessionRunner:
    """Runs a SavedModel in a TF1 session, as TF Serving does.

    It therefore refuses the models that TF Serving refuses, even those that `tf.saved_model.load` accepts.
    """

    def __init__(self, folder: Path) -> None:
        load_text_ops()
        config = tf.compat.v1.ConfigProto(
            allow_soft_placement=True,
            intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
            inter_op_parallelism_threads=tf.config.threading.get_inter_op_parallelism_threads(),
        )
        graph = tf.Graph()
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        try:
            with graph.as_default():
                meta_graph = SavedModelLoader(str(folder)).load(self._session, ["serve"])
        except tf.errors.OpError as error:
            raise _graph_error(error) from None
        # Such a graph would hold one of the pool's threads, and a cancellation needs one that is free.
        self._has_one_thread = any(
            node.attr["executor_type"].s
            for function in meta_graph.graph_def.library.function
            for node in function.node_def
            if "executor_type" in node.attr
        )
        self.signatures = SignatureDefMap()
        for name, signature in meta_graph.signature_def.items():
            # TensorFlow's message classes are not ours, so the signature is copied through its bytes.
            self.signatures.signature_def[name].ParseFromString(signature.SerializeToString())
            for info in signature.inputs.values():
                if info.name:
                    _accept_any_shape(graph.get_tensor_by_name(info.name))
        with graph.as_default():
            self._interrupter = _Interrupter(self.signatures)
        self._interrupter.prepare(self._session)

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        """Compute every output of the signature.

        For each new subset of them, TensorFlow would spend seconds on optimising the graph, and keep the
        result for ever.
        """
        definition, session = self.signatures.signature_def[signature], self._session
        if session is None:
            raise unloaded()
        # Background work runs on the calling thread, since a long loop would hold one of the shared pool's.
        session_options = tf.compat.v1.RunOptions(
            inter_op_thread_pool=_THIS_THREAD if options.background or self._has_one_thread else 0
        )
        if options.timeout is not None:
            session_options.timeout_in_ms = max(1, math.ceil(options.timeout * 1000))
        feeds = {definition.inputs[key].name: array for key, array in inputs.items()}
        fetches = {key: definition.outputs[key].name for key in sorted(definition.outputs)}
        try:
            with self._interrupter.watching(session, signature, options.cancellation) as (watch, slot):
                results, _ = session.run((fetches, watch), feeds | slot, options=session_options)
        except tf.errors.OpError as error:
            raise _graph_error(error) from None
        return {
            key: np.asarray(value, tf.as_dtype(definition.outputs[key].dtype).as_numpy_dtype)
            for key, value in results.items()
        }

    def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()


class _Interrupter:
    """Cancels one run of a session. TensorFlow can cancel only all of them, but a failing op ends its run.

    Each run therefore takes a slot, and also waits on that slot's queue, which holds no thread. The run's own
    end puts True in the queue. A cancellation puts False, which fails an assertion.
    """

    def __init__(self, signatures: Message) -> None:
        """Add the queues' ops to the default graph, which holds the model."""
        graph = tf.compat.v1.get_default_graph()
        self._free: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in range(_SLOTS):
            self._free.put(slot)
        with tf.device("CPU"), tf.name_scope("interrupter"):
            self._slot = tf.compat.v1.placeholder(tf.int32, [])
            queues = [tf.queue.FIFOQueue(2, tf.bool, shapes=[[]]) for _ in range(_SLOTS)]
            own = tf.queue.QueueBase.from_list(self._slot, queues)
            waiting = tf.raw_ops.Assert(condition=own.dequeue(), data=["The client has gone."])
            self._interrupt, self._clear = own.enqueue(False), own.dequeue_many(own.size()).op
            self._watches = {}
            for name, signature in signatures.signature_def.items():
                names = [info.name for info in signature.outputs.values() if info.name and info.dtype]
                with graph.control_dependencies([tf.identity(graph.get_tensor_by_name(n)) for n in names]):
                    self._watches[name] = [waiting, own.enqueue(True)]

    def prepare(self, session: Any) -> None:
        """Run the ops once. A first run is slow, and cancellations come on a thread that must not wait."""
        for op in (self._interrupt, self._clear):
            self._run(session, op, 0)

    @contextmanager
    def watching(
        self, session: Any, signature: str, cancellation: Future[None] | None
    ) -> Iterator[tuple[list[Any], dict[Any, int]]]:
        """Yield the extra fetches and feeds with which `cancellation` can stop a run of the signature."""
        slot, lock = self._free.get(), threading.Lock()
        running, interrupted, failed = True, False, True

        def interrupt(_: object) -> None:
            nonlocal interrupted
            with lock:
                if running:
                    interrupted = True
                    self._run(session, self._interrupt, slot)

        try:
            if cancellation:
                cancellation.add_done_callback(interrupt)
            yield self._watches[signature], {self._slot: slot}
            failed = False
        finally:
            with lock:
                running = False
            if failed or interrupted:  # what was left in the queue would reach the slot's next run
                self._run(session, self._clear, slot)
            session = None  # a cancellation may outlive the version
            self._free.put(slot)

    def _run(self, session: Any, op: Any, slot: int) -> None:
        options = tf.compat.v1.RunOptions(inter_op_thread_pool=_THIS_THREAD)  # the pool may be busy
        with suppress(*_CLOSED):
            session.run(op, {self._slot: slot}, options=options)


def read_warm_up(folder: Path, name: str) -> list[Message]:
    """The PredictionLog records in a version's warm-up file."""
    try:
        records = tf.data.TFRecordDataset(str(folder / name)).take(_MAX_WARMUP_RECORDS + 1)
        logs = [PredictionLog.FromString(record) for record in records.as_numpy_iterator()]
    except (tf.errors.DataLossError, DecodeError):
        raise ServingError(StatusCode.DATA_LOSS, f"{name} is corrupt") from None
    if len(logs) > _MAX_WARMUP_RECORDS:
        raise invalid(f"{name} has more than {_MAX_WARMUP_RECORDS:,} records")
    return logs


def _accept_any_shape(placeholder: tf.Tensor) -> None:
    """Let an input of any shape reach the graph, as TF Serving does.

    Python's `Session.run` compares shapes, and no public API turns that off. This is the only private
    TensorFlow name that the server uses.
    """
    placeholder._shape_val = tf.TensorShape(None)  # noqa: SLF001


def _graph_error(error: tf.errors.OpError) -> ServingError:
    """The runtime's own error, without the wrapper in which Python's session adds our stack trace."""
    while isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    return ServingError(_CODES.get(error.error_code, StatusCode.UNKNOWN), error.message)
