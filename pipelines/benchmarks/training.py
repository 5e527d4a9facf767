"""Training speed beside PyTorch's `nn.Transformer`: real target tokens a second.

    python pipelines/benchmarks/training.py train.en train.de [--preset base --precision bfloat16]

All contestants get the same text, vocabulary, architecture, precision, loss, optimizer and token budget.
Each lives in a process of its own; they take turns, so that a slow minute slows them all.
"""

import argparse
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from keras_transformer import ParallelCorpus, Tokenizer

Train = Callable[[int], int]  # takes that many steps, and returns the real target tokens that they held


def ours(
    args: argparse.Namespace,
    config: dict[str, Any],
    tokenizer: Tokenizer,
    replicas: int = 0,
    packed: bool = True,
) -> Train:
    """Our model. `replicas=1` mirrors it on all devices, and a larger number on that many logical CPUs."""
    import keras

    from keras_transformer import Transformer, TransformerConfig

    scope: Any = contextlib.nullcontext()
    if replicas:
        import tensorflow as tf

        cpus = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
        devices = tf.config.list_logical_devices("CPU") if replicas > 1 else None
        scope = tf.distribute.MirroredStrategy(devices).scope()
    corpus = ParallelCorpus.from_files(args.source, args.target)
    data = corpus.batches(tokenizer, args.tokens)
    if not packed:  # as many pairs as hold the same number of real tokens
        data = corpus.dataset(tokenizer, round(len(corpus) / len(data))).repeat()
    policy = "float32" if args.precision == "float32" else f"mixed_{args.precision}"
    with scope:
        model = Transformer(TransformerConfig(**config), dtype=keras.DTypePolicy(policy))
        model.compile()

    def train(steps: int) -> int:
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)
        return int(model.metrics[0].count.numpy())  # the mean loss is over real target tokens

    return train


def pytorch(args: argparse.Namespace, config: dict[str, Any], tokenizer: Tokenizer, compiled: bool) -> Train:
    from pytorch_peer import trainer

    sources, targets = zip(*ParallelCorpus.from_files(args.source, args.target), strict=True)
    pairs = list(zip(tokenizer.encode(sources), tokenizer.encode(targets), strict=True))
    return trainer(config, pairs, args.tokens, args.precision, compiled)


CONTESTANTS = {
    "fit": ours,
    "fit, MirroredStrategy": functools.partial(ours, replicas=1),
    "fit, two CPU replicas": functools.partial(ours, replicas=2),
    "fit on dataset": functools.partial(ours, packed=False),
    "PyTorch eager": lambda *setup: pytorch(*setup, compiled=False),
    "PyTorch eager, malloc tuned": lambda *setup: pytorch(*setup, compiled=False),
    "PyTorch compiled": lambda *setup: pytorch(*setup, compiled=True),
}

# We make TensorFlow reuse freed memory. PyTorch has no such switch on a CPU, but glibc's malloc has these.
TUNED_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_TOP_PAD_": "268435456",
    "MALLOC_ARENA_MAX": "1",
}


def contestant(name: str, pipe: Connection, *setup: Any) -> None:
    train = CONTESTANTS[name](*setup)
    while steps := pipe.recv():
        start = time.perf_counter()
        tokens = train(steps)
        pipe.send(tokens / (time.perf_counter() - start))


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    flags = next((line.split() for line in lines if line.startswith("flags")), [])
    kinds = {"avx512_vnni": "AVX-512 and VNNI", "avx512f": "AVX-512", "avx2": "AVX2"}
    return next((f"{name} with {kind}" for flag, kind in kinds.items() if flag in flags), name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--warm-up", type=int, default=50, help="untimed steps, in which all compile")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=30, help="in each round")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    args = parser.parse_args()

    import keras

    from keras_transformer import TransformerConfig

    config = TransformerConfig.preset(args.preset)
    tokenizer = Tokenizer.train(ParallelCorpus.from_files(args.source, args.target), config.vocab_size)
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in args.only:
        pipes[name], far_end = context.Pipe()
        setup = name, far_end, args, dataclasses.asdict(config), tokenizer
        with mock.patch.dict(os.environ, TUNED_MALLOC if name.endswith("malloc tuned") else {}):
            context.Process(target=contestant, args=setup, daemon=True).start()
        far_end.close()
        pipes[name].send(args.warm_up)
    for pipe in pipes.values():
        pipe.recv()

    speeds: dict[str, list[float]] = {name: [] for name in pipes}
    for number in range(args.rounds):
        for name, pipe in pipes.items():
            pipe.send(args.steps)
            speeds[name].append(pipe.recv())
        print(
            f"round {number + 1}:",
            *(f"{name} {found[-1]:,.0f};" for name, found in speeds.items()),
            flush=True,
        )
    for pipe in pipes.values():
        pipe.send(0)

    print(
        f"\n{args.preset}, {args.precision}, {args.tokens} tokens a batch, {keras.backend.backend()} backend"
    )
    print(f"{os.cpu_count()} cores of {processor()}\n")
    print("| Contestant | Target tokens a second (median) | First row's ratio to it: median (range) |")
    print("|---|---|---|")
    for name, found in speeds.items():
        ratios = [first / this for first, this in zip(speeds[args.only[0]], found, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(found):,.0f} | {spread} |")


if __name__ == "__main__":
    main()
