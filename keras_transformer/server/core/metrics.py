"""Prometheus metrics, under TF Serving's names where it has them."""

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics import disable_created_metrics

from keras_transformer.inference.results import Translation, match_kind
from keras_transformer.languages.tags import Languages

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PREFIX = ":tensorflow:serving:"
_MICROSECONDS = [1000 * 2**power for power in range(18)]  # The buckets go from 1 ms to 2 minutes.
_ROWS = [2**power for power in range(11)]
_MOST_DIRECTIONS = 200  # Clients could otherwise add series for each of NLLB's 40,000.


class Metrics:
    """One server's metrics. Never label one with a client's text: each value adds a series for ever."""

    def __init__(self) -> None:
        disable_created_metrics()  # by default, each series has a second one with its creation time
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._requests = Counter(
            f"{_PREFIX}request_count", "Predict requests.", ["model_name", "status"], registry=self._registry
        )
        self._request_latency = self._histogram(
            f"{_PREFIX}request_latency", "Microseconds to answer.", _MICROSECONDS, "API", "entrypoint"
        )
        self._runtime_latency = self._histogram(
            f"{_PREFIX}runtime_latency", "Microseconds of a run.", _MICROSECONDS, "API", "runtime"
        )
        self._batch_size = self._histogram("keras_transformer_batch_size", "Rows in a run.", _ROWS)
        self.queue_depth = Gauge(
            "keras_transformer_queue_depth", "Requests waiting for a run.", registry=self._registry
        )
        self._translations = self._text_counter(
            "translations", "Texts, by their match in the memory.", "match"
        )
        self._warnings = self._text_counter("warnings", "Translations with each warning.", "code")
        self._directions: set[str] = set()

    def count_request(self, model: str, entrypoint: str, code: StatusCode, seconds: float) -> None:
        self._requests.labels(model, code.name).inc()
        if code == StatusCode.OK:  # Quick refusals would lower the latency, and TF Serving omits them too.
            self._request_latency.labels(model, "Predict", entrypoint).observe(seconds * 1e6)

    def count_run(self, model: str, rows: int, seconds: float) -> None:
        self._runtime_latency.labels(model, "Predict", "TF1").observe(seconds * 1e6)
        self._batch_size.labels(model).observe(rows)

    def count_translation(
        self, model: str, version: int, languages: Languages | None, found: Translation
    ) -> None:
        direction = ":".join(languages or ())
        if len(self._directions) < _MOST_DIRECTIONS:
            self._directions.add(direction)
        labels = model, str(version), direction if direction in self._directions else "other"
        self._translations.labels(*labels, match_kind(found)).inc()
        for code in found.warnings:
            self._warnings.labels(*labels, code).inc()

    def text(self) -> bytes:
        """The metrics page, of type `CONTENT_TYPE`."""
        # The library appends `_total` to a counter's name, and TF Serving does not.
        return generate_latest(self._registry).replace(b":request_count_total", b":request_count")

    def _text_counter(self, name: str, meaning: str, label: str) -> Counter:
        labels = ["model_name", "version", "direction", label]
        return Counter(f"keras_transformer_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: list[int], *labels: str) -> Histogram:
        return Histogram(name, meaning, ["model_name", *labels], buckets=buckets, registry=self._registry)
