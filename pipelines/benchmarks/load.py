"""What the server's benchmarks share: a server in a process of its own, and clients on the stock stubs."""

import random
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import psutil
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_transformer import ParallelCorpus

COMMAND = [sys.executable, "-m", "keras_transformer"]


@dataclass(frozen=True)
class Outcome:
    code: str
    seconds: float


class Served:
    """A running `keras-transformer serve`."""

    def __init__(self, process: psutil.Process, channel: grpc.Channel, rest_port: int, log: Path) -> None:
        self.process, self.channel, self.rest_port, self.log = process, channel, rest_port, log
        self.predict = PredictionServiceStub(channel).Predict
        self._status = ModelServiceStub(channel).GetModelStatus

    def ask(self, text: str, deadline: float | None = None) -> Outcome:
        began, code = time.perf_counter(), "OK"
        try:
            self.predict(request([text]), timeout=deadline)
        except grpc.RpcError as error:
            code = error.code().name
        return Outcome(code, time.perf_counter() - began)

    def closed_loop(self, texts: Iterable[str], clients: int) -> tuple[list[Outcome], float]:
        """Each client sends its next text once it has an answer. Also gives the answers a second."""
        remaining, lock = iter(texts), threading.Lock()

        def take() -> str | None:
            with lock:
                return next(remaining, None)

        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            each = list(pool.map(lambda _: [self.ask(text) for text in iter(take, None)], range(clients)))
        outcomes = [outcome for some in each for outcome in some]
        return outcomes, len(seconds_of(outcomes)) / (time.perf_counter() - began)

    def poisson(
        self, texts: Sequence[str], rate: float, seconds: float, deadline: float | None = None
    ) -> tuple[list[Outcome], float]:
        """Requests come at random, whatever the server does. Also gives the rate that was really sent."""
        chance, outcomes, sent = random.Random(0), list[Outcome](), 0
        due = began = time.perf_counter()
        while (due := due + chance.expovariate(rate)) < began + seconds:
            time.sleep(max(0, due - time.perf_counter()))
            start = time.perf_counter()
            self.predict.future(request([texts[sent % len(texts)]]), timeout=deadline).add_done_callback(
                lambda call, start=start: outcomes.append(
                    Outcome(call.code().name, time.perf_counter() - start)
                )
            )
            sent += 1
        achieved = sent / max(seconds, time.perf_counter() - began)
        while len(outcomes) < sent:
            time.sleep(0.05)
        return outcomes, achieved

    def states(self) -> dict[int, str]:
        """A version that failed to load is FAILED."""
        found = self._status(GetModelStatusRequest(model_spec={"name": "model"})).model_version_status
        name = ModelVersionStatus.State.Name
        return {each.version: "FAILED" if each.status.error_code else name(each.state) for each in found}

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6


@contextmanager
def serve(
    base_path: Path, log: Path, *flags: str, python: Path | None = None, checkout: Path | None = None
) -> Iterator[Served]:
    """Runs the server with this Python and package, unless `python` or `checkout` names another."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        rest_port = free.getsockname()[1]
    where = [
        "--model_name=model",
        f"--model_base_path={base_path.absolute()}",
        "--port=0",
        f"--rest_api_port={rest_port}",
    ]
    command = [python or sys.executable, "-m", "keras_transformer", "serve", *where, *flags]
    with log.open("w") as stderr, psutil.Popen(command, cwd=checkout, stderr=stderr) as process:
        try:
            while not (found := re.search(r"over gRPC at (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            with grpc.insecure_channel(found[1], [("grpc.enable_http_proxy", 0)]) as channel:
                yield Served(process, channel, rest_port, log)
        finally:
            if process.poll() is None:
                process.terminate()


def exported(model: Path, given: Path | None, work: Path) -> Path:
    """The folder of one version."""
    if given is None:
        subprocess.run([*COMMAND, "export", model, work / "export"], check=True, stdout=subprocess.DEVNULL)
    return given.absolute() if given else work / "export" / "1"


def request(texts: Sequence[str]) -> PredictRequest:
    shape = {"dim": [{"size": len(texts)}]}
    tensor = {"dtype": "DT_STRING", "tensor_shape": shape, "string_val": [text.encode() for text in texts]}
    return PredictRequest(model_spec={"name": "model"}, inputs={"text": tensor})


def sentences(path: str) -> list[str]:
    return [source for source, _ in ParallelCorpus.from_files(path, path)]


def sample(texts: Sequence[str], count: int) -> list[str]:
    """Evenly spaced by length, so that samples of different sizes are equally hard; then shuffled."""
    ranked = sorted(texts, key=len)
    chosen = [ranked[int((number + 0.5) * len(ranked) / count)] for number in range(count)]
    random.Random(0).shuffle(chosen)
    return chosen


def seconds_of(outcomes: Iterable[Outcome], code: str = "OK") -> list[float]:
    return [outcome.seconds for outcome in outcomes if outcome.code == code]


def percentiles(seconds: Sequence[float]) -> list[str]:
    """The 50th, 95th and 99th, in milliseconds."""
    return [f"{1000 * each:,.0f}" for each in np.percentile(seconds, [50, 95, 99])] if seconds else ["-"] * 3


def tally(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(outcome.code for outcome in outcomes)
    return ", ".join(f"{count:,} {code}" for code, count in counts.most_common())
