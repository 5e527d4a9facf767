"""The server's throughput and latency, with clients that send one sentence at a time.

    python pipelines/benchmarks/serving.py runs/t5 newstest2014.en

Closed-loop clients meet a server with batching off and one with it on, and `Translator.translate` gets the
same sentences as one list. Then requests arrive at random (Poisson), at shares of the rate that batching
reached. Last, one client's calls are paired with calls of the same export in this process.

With --against VERSION, it only compares the server on the SavedModel with the server on that ONNX export.
If MODEL is itself a version of an ONNX export, it only compares its server with `Translator.translate`.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import load
from load import Outcome, Served
from training import processor

from keras_transformer import Translator
from keras_transformer.artifacts import Kind, kind_of


def row(name: str, outcomes: list[Outcome], rate: float) -> None:
    figures = " | ".join(load.percentiles(load.seconds_of(outcomes)))
    print(f"| {name} | {rate:,.1f} | {figures} | {load.tally(outcomes)} |", flush=True)


def closed_loop(name: str, server: Served, texts: list[str], clients: int) -> float:
    server.closed_loop(texts[:4], 4)  # untimed
    outcomes, rate = server.closed_loop(texts, clients)
    row(f"{clients} clients, {name}", outcomes, rate)
    return rate


def offline(model: Path, texts: list[str], engine: str = "tensorflow") -> float:
    translator = Translator.load(model, engine=engine)
    translator.translate(texts[:4])  # untimed: it traces the graph
    began = time.perf_counter()
    translator.translate(texts)
    rate = len(texts) / (time.perf_counter() - began)
    print(f"| Offline `translate` | {rate:,.1f} | - | - | - | {len(texts):,} in one list |", flush=True)
    return rate


def extra_seconds(server: Served, version: Path, texts: list[str]) -> list[float]:
    """How much longer each text takes through the server than in this process."""
    import tensorflow as tf
    import tensorflow_text  # noqa: F401

    loaded = tf.saved_model.load(str(version))

    def here(text: str) -> None:
        loaded.signatures["serving_default"](text=tf.constant([text]))["translation"].numpy()

    def served(text: str) -> None:
        server.predict(load.request([text]))

    here(texts[0])  # untimed
    extra = []
    for number, text in enumerate(texts):
        seconds = {}
        for call in (here, served) if number % 2 else (served, here):
            time.sleep(0.1)  # until the other's threads have stopped spinning
            began = time.perf_counter()
            call(text)
            seconds[call] = time.perf_counter() - began
        extra.append(seconds[served] - seconds[here])
    return extra


def compare(base_paths: dict[str, Path], texts: list[str], clients: int, log: Path) -> None:
    ready = {}
    for name, base_path in base_paths.items():
        began = time.perf_counter()
        with load.serve(base_path, log) as server:
            ready[name] = f"{time.perf_counter() - began:.1f} s"
            closed_loop(name, server, texts, clients)
            ready[name] += f", and then takes {server.megabytes():,.0f} MB"
    print("", *(f"On {name}, the server is ready in {figures}." for name, figures in ready.items()), sep="\n")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("source", help="one sentence a line")
    parser.add_argument("--export", type=Path, metavar="VERSION", help="MODEL's export, if there is one")
    parser.add_argument("--against", type=Path, metavar="VERSION", help="an ONNX export of MODEL")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--lines", type=int, default=320, help="with batching, and offline")
    parser.add_argument("--lines-unbatched", type=int, default=96)
    parser.add_argument("--poisson", type=float, nargs="*", default=[0.25, 0.75], metavar="SHARE")
    parser.add_argument("--seconds", type=float, default=25, help="of each Poisson run")
    parser.add_argument("--pairs", type=int, default=40)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    every = load.sentences(args.source)
    texts = load.sample(every, args.lines)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        is_onnx = kind_of(args.model) is Kind.ONNX
        version = args.model.absolute() if is_onnx else load.exported(args.model, args.export, work)
        (work / "base").mkdir()
        (work / "base" / "1").symlink_to(version)
        print(f"\n{os.cpu_count()} cores of {processor()}, shared by the server and its clients\n")
        print("| Load | Sentences a second | Median ms | 95th ms | 99th ms | Requests |")
        print("|---|---|---|---|---|---|")
        if is_onnx:
            with load.serve(work / "base", work / "log") as server:
                served = closed_loop("ONNX export", server, texts, args.clients)
            print(f"\nThe server gives {served / offline(version, texts, 'auto'):.0%} of offline.")
            return
        if args.against:
            (work / "onnx").mkdir()
            (work / "onnx" / "1").symlink_to(args.against.absolute())
            compare({"SavedModel": work / "base", "ONNX": work / "onnx"}, texts, args.clients, work / "log")
            return
        with load.serve(work / "base", work / "log", "--enable_batching=false") as server:
            off = closed_loop("batching off", server, load.sample(every, args.lines_unbatched), args.clients)
        with load.serve(work / "base", work / "log") as server:
            on = closed_loop("batching on", server, texts, args.clients)
            in_one_list = offline(args.model, texts)
            for share in args.poisson:
                row(f"Poisson, {share:.0%} of batching on", *server.poisson(texts, share * on, args.seconds))
            extra = extra_seconds(server, version, load.sample(every, args.pairs))
    low, median, high = (1000 * each for each in statistics.quantiles(extra))
    print(f"\nBatching on is {on / off:.2f} times batching off, and {on / in_one_list:.0%} of offline.")
    print(
        f"One client waits {median:+.1f} ms against a call in its own process "
        f"(median of {len(extra)} pairs; quartiles {low:+.1f} and {high:+.1f})."
    )


if __name__ == "__main__":
    main()
