"""How long single sentences take while one client sends the costliest requests that the server accepts.

    python pipelines/benchmarks/fairness.py models/ende val.en

The costly client keeps two requests open, and every few seconds cancels one and sends another. The ordinary
one sends a sentence, waits for it, and pauses. Last, all is cancelled, and the server's CPU is watched.
"""

import argparse
import itertools
import os
import tempfile
import threading
import time
from pathlib import Path

import load
import numpy as np
from load import Outcome, Served
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from training import processor

CANCEL_EVERY = 3  # seconds
IDLE = 0.05  # of a core


def searching(texts: list[str], glossary: str = "", max_length: int = 1024) -> PredictRequest:
    """A request with the widest beam, and a length penalty under which the search runs on."""
    request = load.request(texts)
    request.model_spec.signature_name = "beam_search"
    options = {
        "int_val": ("DT_INT32", {"beam_size": 16, "max_length": max_length, "no_repeat_ngram": -1}),
        "float_val": ("DT_FLOAT", {"length_penalty": 5.0}),
        "bool_val": ("DT_BOOL", {"split": True}),
        "string_val": ("DT_STRING", {"target_prefix": b"", "glossary": glossary.encode()}),
    }
    shape = request.inputs["text"].tensor_shape
    for field, (dtype, values) in options.items():
        for name, value in values.items():
            tensor = {"dtype": dtype, "tensor_shape": shape, field: [value] * len(texts)}
            request.MergeFrom(PredictRequest(inputs={name: tensor}))
    return request


def costly(texts: list[str]) -> dict[str, list[PredictRequest]]:
    def paragraph(size: int) -> str:
        return (
            " ".join(itertools.islice(itertools.cycle(texts), size)).encode()[:size].decode(errors="ignore")
        )

    terms = "man\tMann\nthe\tder\n"
    return {
        "1,000 rows of 32 KB, and 32 of 2 KB; beam 16, a glossary": [
            searching([paragraph(32_768)] * 1000, terms, -1),
            searching([paragraph(2048)] * 32, terms, -1),
        ],
        "One sentence; beam 16, limit 1,024, penalty 5": [searching(texts[:1])],
        "1,000 sentences, and one of 32 KB; beam 16, a glossary": [
            searching(list(itertools.islice(itertools.cycle(texts), 1000)), terms, -1),
            searching([paragraph(32_768)], terms),
        ],
    }


def keep_sending(server: Served, requests: list[PredictRequest], stop: threading.Event) -> None:
    """Keep two requests in progress, by sending each again as soon as it has ended."""
    pair, turns = [requests[0], requests[-1]], itertools.cycle(range(2))
    calls, due = [server.predict.future(one) for one in pair], time.monotonic() + CANCEL_EVERY
    while not stop.wait(0.02):
        if time.monotonic() > due:
            calls[next(turns)].cancel()
            due += CANCEL_EVERY
        for index, call in enumerate(calls):
            if call.done():
                if not call.cancelled() and call.exception():
                    print(f"A costly request failed: {call.details()}")
                calls[index] = server.predict.future(pair[index])
    for call in calls:
        call.cancel()


def singles(server: Served, texts: list[str]) -> list[Outcome]:
    outcomes = []
    for text in texts:
        outcomes.append(server.ask(text, deadline=20))
        time.sleep(0.1)
    return outcomes


def seconds_until_idle(server: Served) -> float:
    began = time.perf_counter()
    while (now := time.perf_counter() - began) < 60 and server.process.cpu_percent(0.25) > 100 * IDLE:
        pass
    return now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base_path", type=Path, help="of a SavedModel or an ONNX export")
    parser.add_argument("source", help="one sentence a line")
    parser.add_argument("--lines", type=int, default=100)
    args = parser.parse_args()
    texts = load.sample(load.sentences(args.source), args.lines)
    print(f"\n{os.cpu_count()} cores of {processor()}, shared by the server and its clients\n")
    print("| Costly requests | Median ms | 95th ms | 95th, against idle | Sentences | Idle after, s |")
    print("|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as work,
        load.serve(args.base_path.absolute(), Path(work, "log")) as server,
    ):
        singles(server, texts[:4])  # untimed
        idle = singles(server, texts)

        def row(name: str, outcomes: list[Outcome], rest: str) -> None:
            own, usual = (np.percentile([one.seconds for one in some], 95) for some in (outcomes, idle))
            median, slow, _ = load.percentiles([one.seconds for one in outcomes])
            print(
                f"| {name} | {median} | {slow} | {own / usual:.1f} | {load.tally(outcomes)} | {rest} |",
                flush=True,
            )

        row("None", idle, "")
        for name, requests in costly(texts).items():
            stop = threading.Event()
            sender = threading.Thread(target=keep_sending, args=(server, requests, stop))
            sender.start()
            outcomes = singles(server, texts)
            stop.set()
            sender.join()
            row(name, outcomes, f"{seconds_until_idle(server):.2f}")


if __name__ == "__main__":
    main()
