"""What every API calls: it admits a request within the limits, holds its version, and runs it in a batch."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from grpc import StatusCode

from keras_transformer.artifacts import Arrays
from keras_transformer.errors import UserError
from keras_transformer.inference.requests import RunOptions
from keras_transformer.inference.signatures import SignatureEngine, joined
from keras_transformer.languages.directions import Directions
from keras_transformer.protocol.messages import Message, ModelSpec, PredictResponse, to_tensor
from keras_transformer.server.core.batching import Batcher
from keras_transformer.server.core.config import Batching, Limits
from keras_transformer.server.core.costs import is_quick
from keras_transformer.server.core.metrics import Metrics
from keras_transformer.server.core.servable import Call, Servable
from keras_transformer.server.core.status import ServingError, cancelled, deadline_exceeded, invalid
from keras_transformer.server.core.translating import TRANSLATING_SIGNATURES, ServedTranslator
from keras_transformer.server.core.versions import Models
from keras_transformer.server.core.wording import WordingFiles

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RequestContext:
    """How one request arrived, and what tells that its answer is no longer wanted."""

    deadline: float  # The clock is `time.monotonic`.
    entrypoint: Literal["GRPC", "REST"]
    cancellation: Future[None]  # the transport cancels it when the client has gone

    def check(self) -> None:
        """Raise if the client has gone, or its deadline has passed."""
        if time.monotonic() > self.deadline:  # gRPC reports this as a cancellation too.
            raise deadline_exceeded()
        if self.cancellation.cancelled():
            raise cancelled()


class Budget:
    """A limit on the total that the requests in progress hold."""

    def __init__(self, most: int, unit: str) -> None:
        self._most, self._unit = most, unit
        self._lock = threading.Lock()
        self.used = 0

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        with self._lock:
            if self.used + amount > self._most:
                message = f"The queue is full: it holds {self._most:,} {self._unit}. Try again later."
                raise ServingError(StatusCode.UNAVAILABLE, message)
            self.used += amount
        try:
            yield
        finally:
            with self._lock:
                self.used -= amount


class Service:
    """The models and their queues. Errors are `ServingError`s, with the codes that TF Serving answers."""

    def __init__(
        self, models: Models, limits: Limits, batching: Batching, counts_texts: bool = False
    ) -> None:
        """`counts_texts` has every translation checked for warnings, which only metrics need of a Predict."""
        self.files, self._counts_texts = WordingFiles(), counts_texts
        self._told_of_examples: set[tuple[str, int]] = set()
        self.models, self.limits, self.metrics = models, limits, Metrics()
        self._batching, self._batcher = batching, Batcher(batching, self.metrics)
        self._requests = Budget(limits.requests, "requests")
        self._bytes = Budget(limits.held_bytes, "bytes")
        # Costly requests stay for long, and must leave room for the others.
        self._costly = Budget(limits.requests - limits.requests // 4, "costly requests")
        self._costly_bytes = Budget(limits.held_bytes - limits.held_bytes // 8, "bytes of costly requests")

    @property
    def in_progress(self) -> int:
        """Predictions that are waiting or running."""
        return self._requests.used

    @contextmanager
    def request(self, spec: Message, context: RequestContext) -> Iterator[tuple[int, Servable]]:
        """Admit a request, hold the version that it names, and count how it ends."""
        began, code = time.monotonic(), StatusCode.INTERNAL
        try:
            with self._requests.taking(1), self.models.use(spec) as held:
                yield held
            code = StatusCode.OK
        except ServingError as error:
            code = error.code
            raise
        finally:
            known = spec.name if spec.name in self.models.names() else ""  # clients must not add series
            self.metrics.count_request(known, context.entrypoint, code, time.monotonic() - began)

    def run(self, name: str, servable: Servable, call: Call, context: RequestContext) -> Arrays:
        """Wait for the outputs, until the deadline or a cancellation. Call this inside `request`."""
        size, costly = call.size(), int(not is_quick(call.costs, self._batching))
        with self._costly.taking(costly), self._costly_bytes.taking(costly * size), self._bytes.taking(size):
            return self._batcher.run(name, servable, call, context.deadline, context.cancellation)

    def predict(self, request: Message, context: RequestContext) -> Message:
        """Answer a PredictRequest."""
        name = request.model_spec.name
        with self.request(request.model_spec, context) as (version, servable):
            call = servable.read(request, self.limits)
            run = partial(self.run, name, servable, call, context)
            looks = (self.files or self._counts_texts) and call.signature in TRANSLATING_SIGNATURES
            if looks and (served := self._translator(name, version, servable, context)):
                self._batcher.check(call)
                found = served.predict(call, run)
            else:
                found = run()
            return PredictResponse(
                model_spec={"name": name, "version": {"value": version}, "signature_name": call.signature},
                outputs={key: to_tensor(found[key], packed=False) for key in call.outputs},
            )

    def translators(self) -> dict[str, Directions]:
        """The loaded models that can translate, in the order configured, with their recorded directions."""
        found = {}
        for name in self.models.names():
            with suppress(ServingError), self.models.use(ModelSpec(name=name)) as (_, servable):
                if "beam_search" in servable.runner.signatures.signature_def:
                    found[name] = servable.directions or Directions()
        return found

    @contextmanager
    def translating(
        self, name: str, context: RequestContext, waiting: Callable[[], AbstractContextManager] = nullcontext
    ) -> Iterator[ServedTranslator]:
        """Hold the model's highest version. All its calls in the block count as one request.

        Each wait for the model happens inside `waiting()`. A `UserError` becomes INVALID_ARGUMENT.
        """

        with self.request(ModelSpec(name=name), context) as (version, servable):
            if not (served := self._translator(name, version, servable, context, waiting)):
                raise invalid(f"The model '{name}' was not written by `keras-transformer export`.")
            try:
                yield served
            except UserError as error:
                raise invalid(str(error)) from None

    def _translator(
        self,
        name: str,
        version: int,
        servable: Servable,
        context: RequestContext,
        waiting: Callable[[], AbstractContextManager] = nullcontext,
    ) -> ServedTranslator | None:
        def queue(signature: str, inputs: Arrays, _run: RunOptions) -> Arrays:
            # A text may have become several rows, which is no fault of the client's.
            rows = len(inputs["text"])
            most = self._batching.request_rows or rows
            parts = ({key: one[at : at + most] for key, one in inputs.items()} for at in range(0, rows, most))
            with waiting():
                return joined(
                    [self.run(name, servable, servable.call(signature, one), context) for one in parts]
                )

        if servable.directions is None or servable.search is None:
            return None
        takes_examples = "with_examples" in servable.runner.signatures.signature_def
        if self.files.has_memory and not takes_examples and (name, version) not in self._told_of_examples:
            self._told_of_examples.add((name, version))
            logger.warning(
                "Version %d of '%s' uses only exact matches. Export it again for near ones.", version, name
            )
        engine = SignatureEngine(queue, servable.directions, takes_examples=takes_examples)
        count = partial(self.metrics.count_translation, name, version) if self._counts_texts else None
        return ServedTranslator(engine, servable.search, self.files, count, context.check)

    def close(self) -> None:
        """Fail what is queued, cancel what is running, and unload the models."""
        self.files.close()
        self._batcher.stop()
        self.models.close()
        self._batcher.join()
