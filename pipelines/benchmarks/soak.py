"""Whether the server holds up: memory, version swaps among malformed requests, overload, and unloading.

    python pipelines/benchmarks/soak.py runs/ende test.en

A small model keeps this to minutes. Each check prints its figures, and the exit status is 1 if any fails.
"""

import argparse
import contextlib
import http.client
import itertools
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import load
from load import Served

WEIGHTS = "variables/variables.data-00000-of-00001"
CLIENTS = 32
QUICK = 1.0  # seconds, for a refusal


def verdict(holds: bool, figures: str) -> bool:
    print(f"{'ok    ' if holds else 'FAILED'} {figures}", flush=True)
    return holds


def await_state(server: Served, number: int, state: str) -> None:
    give_up = time.monotonic() + 900
    while server.states().get(number) != state:
        if time.monotonic() > give_up:
            raise TimeoutError(f"Version {number} is not {state}:\n{server.log.read_text()}")
        time.sleep(0.1)


def memory(server: Served, texts: list[str], warm_up: int, requests: int) -> bool:
    """Sentences are drawn at random, so that batches keep coming in new shapes."""
    chance, sizes, outcomes = random.Random(0), [], []
    for count in (warm_up, *[requests // 10] * 10):
        outcomes += server.closed_loop(chance.choices(texts, k=count), CLIENTS)[0]
        sizes.append(server.megabytes())
    growth = sizes[-1] / sizes[0] - 1
    return verdict(
        growth < 0.05 and len(load.seconds_of(outcomes)) == len(outcomes),
        f"Memory: {growth:+.1%} over {requests:,} requests, after {warm_up:,} to warm up "
        f"({load.tally(outcomes)}). MB: {' '.join(f'{size:,.0f}' for size in sizes)}",
    )


def malformed_calls(server: Served) -> list[Callable[[], object]]:
    def changed(change: Callable) -> Callable[[], object]:
        message = load.request(["A dog runs.", "A cat sleeps."])
        change(message)
        return lambda: server.predict(message)

    def post(body: bytes) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.rest_port)) as connection:
            connection.request("POST", "/v1/models/model:predict", body)
            connection.getresponse().read()

    raw = server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    bodies = b"{", b'{"instances": [1]}', b'{"instances": [["a"], "b"]}', b"\xff" * 100, b"[" * 10_000
    return [
        changed(lambda message: message.ClearField("inputs")),
        changed(lambda message: setattr(message.model_spec, "name", str(random.random()))),
        changed(lambda message: setattr(message.model_spec, "signature_name", "sing")),
        changed(lambda message: setattr(message.inputs["text"], "dtype", "DT_INT32")),
        changed(lambda message: setattr(message.inputs["text"].tensor_shape.dim[0], "size", 10**12)),
        changed(lambda message: message.inputs["text"].tensor_shape.dim.add(size=1)),
        changed(lambda message: message.inputs["text"].string_val.__setitem__(0, b"\xff\xfe\0")),
        lambda: server.predict(load.request([])),
        lambda: server.predict(load.request(["A dog runs."]), timeout=0.002),
        lambda: server.predict.future(load.request(["A dog runs."])).cancel(),
        lambda: raw(b"\xff" * 100),
        *(lambda body=body: post(body) for body in bodies),
    ]


def misbehave(server: Served, stop: threading.Event) -> int:
    calls, sent = itertools.cycle(malformed_calls(server)), 0
    while not stop.wait(0.05):
        with contextlib.suppress(grpc.RpcError):
            next(calls)()
        sent += 1
    return sent


def swap(server: Served, version: Path, base: Path, count: int) -> list[float]:
    """Publish `count` versions, of which the second is corrupt and the third at first half copied.

    Gives the server's memory after each hand-over.
    """
    serving, sizes = 1, []
    for number in range(2, count + 2):
        folder = shutil.copytree(version, base / "incoming")
        damaged = {3: "saved_model.pb", 4: WEIGHTS}.get(number)
        if damaged:
            whole = (folder / damaged).read_bytes()
            (folder / damaged).write_bytes(whole[: len(whole) // 2] if number == 4 else whole[::-1])
        folder = folder.rename(base / str(number))
        if damaged:
            await_state(server, number, "FAILED")
            if number == 3:
                continue
            shutil.copy(version / damaged, folder / damaged)
        await_state(server, number, "AVAILABLE")
        await_state(server, serving, "END")
        shutil.rmtree(base / str(serving))
        serving = number
        sizes.append(server.megabytes())
    return sizes


def swaps(server: Served, texts: list[str], version: Path, base: Path, count: int) -> bool:
    stop, before = threading.Event(), server.megabytes()

    def until_stopped() -> Iterator[str]:
        return itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(texts))

    with ThreadPoolExecutor(2) as pool:
        valid, malformed = (
            pool.submit(server.closed_loop, until_stopped(), 8),
            pool.submit(misbehave, server, stop),
        )
        try:
            sizes = swap(server, version, base, count)
        finally:
            stop.set()
    outcomes = valid.result()[0]
    answered = load.seconds_of(outcomes)
    growth = sizes[-1] / sizes[0] - 1
    return verdict(
        growth < 0.05 and len(answered) == len(outcomes) > 0 and "Traceback" not in server.log.read_text(),
        f"Swaps: {count}, among {malformed.result():,} malformed requests. Valid: {load.tally(outcomes)}; "
        f"{' / '.join(load.percentiles(answered))} ms at the 50th / 95th / 99th percentile, at worst "
        f"{max(answered, default=0):.1f} s. Memory: {growth:+.1%} since the first. "
        f"MB before, and after each: {' '.join(f'{size:,.0f}' for size in (before, *sizes))}",
    )


def overload(server: Served, texts: list[str], seconds: float, deadline: float) -> bool:
    def alone() -> float:
        return statistics.median(load.seconds_of(server.closed_loop(load.sample(texts, 9), 1)[0]))

    usual, lines = alone(), load.sample(texts, 8 * CLIENTS)
    capacity = server.closed_loop(lines, CLIENTS)[1]
    outcomes, rate = server.poisson(lines, 10 * capacity, seconds, deadline)
    answered, refused = load.seconds_of(outcomes), load.seconds_of(outcomes, "UNAVAILABLE")
    afterwards, recovered = server.closed_loop(lines, CLIENTS)
    held = verdict(
        len(answered) + len(refused) == len(outcomes) and max(refused, default=0) < QUICK,
        f"Overload: {rate:,.0f} requests a second for {seconds:g} s, {rate / capacity:.1f} times capacity: "
        f"{load.tally(outcomes)}. Answers took {' / '.join(load.percentiles(answered))} ms and refusals "
        f"{' / '.join(load.percentiles(refused))} ms, at worst {1000 * max(refused, default=0):,.0f}",
    )
    return held & verdict(
        len(load.seconds_of(afterwards)) == len(lines) and recovered > 0.7 * capacity,
        f"Recovery: {recovered:,.1f} sentences a second against {capacity:,.1f} before "
        f"({load.tally(afterwards)}); one client waits {1000 * alone():,.0f} ms against {1000 * usual:,.0f}",
    )


def unloading(server: Served, version: Path, base: Path) -> bool:
    before, weights = server.megabytes(), (version / WEIGHTS).stat().st_size / 1e6
    (serving,) = (number for number, state in server.states().items() if state == "AVAILABLE")
    for folder in sorted(base.iterdir(), key=lambda folder: int(folder.name)):
        shutil.rmtree(folder.rename(base.with_name("outgoing")))
    await_state(server, serving, "END")
    freed = before - server.megabytes()
    return verdict(
        freed >= weights, f"Unloading: {freed:,.0f} of {before:,.0f} MB freed; weights are {weights:,.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("source", help="one sentence a line")
    parser.add_argument("--export", type=Path, metavar="VERSION", help="MODEL's export, if there is one")
    parser.add_argument("--warm-up", type=int, default=2000, help="requests before memory is first read")
    parser.add_argument("--requests", type=int, default=20_000, help="0 skips the memory check")
    parser.add_argument("--swaps", type=int, default=10, help="0 skips them")
    parser.add_argument("--overload", type=float, default=20, metavar="SECONDS", help="0 skips it")
    parser.add_argument("--deadline", type=float, default=120, help="of a request during the overload")
    args = parser.parse_args()
    texts = load.sentences(args.source)
    with tempfile.TemporaryDirectory() as folder:
        work, base = Path(folder), Path(folder, "base")
        version = load.exported(args.model, args.export, work)
        shutil.copytree(version, base / "1")
        with load.serve(base, work / "log") as server:
            held = [
                not args.requests or memory(server, texts, args.warm_up, args.requests),
                not args.swaps or swaps(server, texts, version, base, args.swaps),
                not args.overload or overload(server, texts, args.overload, args.deadline),
                unloading(server, version, base),
            ]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
