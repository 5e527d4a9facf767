"""Training speed beside PyTorch's `nn.Transformer` and OpenNMT-tf: real target tokens a second.

    python pipelines/benchmarks/training.py train.en train.de [--preset base --precision bfloat16]

All contestants get the same text, vocabulary, architecture, precision, loss, optimizer and token budget,
unless their names say otherwise. OpenNMT-tf takes part if --opennmt names its Python; see opennmt_peer.py.
Each lives in a process of its own; they take turns, so that a slow minute slows them all.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from keras_transformer import ParallelCorpus, Tokenizer
from keras_transformer.progress import counted

Train = Callable[[int], int]  # takes that many steps, and returns the real target tokens that they held


def ours(
    args: argparse.Namespace,
    config: dict[str, Any],
    tokenizer: Tokenizer,
    replicas: int = 0,
    packed: bool = True,
    muon: bool = False,
) -> Train:
    """Our model. `replicas=1` mirrors it on all devices, and a larger number on that many logical CPUs.

    `muon` takes the step that `train` does with `tiny`, which also has rotary positions.
    """
    import keras

    from keras_transformer import Transformer, TransformerConfig
    from keras_transformer.training.recipe import Recipe
    from keras_transformer.training.run import make_optimizer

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
    config = config | {"positions": "rotary"} if muon else config
    with scope:
        model = Transformer(TransformerConfig(**config), dtype=keras.DTypePolicy(policy))
        recipe = Recipe(optimizer="muon", weight_decay=0.1, precision=args.precision)
        model.compile(make_optimizer(model, recipe) if muon else None)
        if muon:
            model.optimizer.learning_rate = 0.003

    def train(steps: int) -> int:
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)
        return int(model.metrics[0].count.numpy())  # the mean loss is over real target tokens

    return train


def in_float32(args: argparse.Namespace, config: dict[str, Any], tokenizer: Tokenizer) -> Train:
    return ours(argparse.Namespace(**vars(args) | {"precision": "float32"}), config, tokenizer, muon=True)


def on_second_corpus(args: argparse.Namespace, config: dict[str, Any], _: Tokenizer) -> Train:
    source, target = args.second_corpus
    tokenizer = Tokenizer.train(ParallelCorpus.from_files(source, target), config["vocab_size"])
    other = argparse.Namespace(**vars(args) | {"source": source, "target": target})
    return ours(other, config, tokenizer, muon=True)


def encoded_sides(args: argparse.Namespace, tokenizer: Tokenizer) -> list[list[list[int]]]:
    return list(map(tokenizer.encode, zip(*ParallelCorpus.from_files(args.source, args.target), strict=True)))


def pytorch(args: argparse.Namespace, config: dict[str, Any], tokenizer: Tokenizer, compiled: bool) -> Train:
    from pytorch_peer import trainer

    pairs = list(zip(*encoded_sides(args, tokenizer), strict=True))
    return trainer(config, pairs, args.tokens, args.precision, compiled)


def opennmt(args: argparse.Namespace, config: dict[str, Any], tokenizer: Tokenizer) -> Train:
    folder = Path(args.scratch)
    (folder / "config.json").write_text(json.dumps(config | {"tokens": args.tokens}))
    for name, side in zip(("source", "target"), encoded_sides(args, tokenizer), strict=True):
        (folder / name).write_text("".join(" ".join(map(str, ids)) + "\n" for ids in side))
    # It inherits the variables with which we make TensorFlow reuse its memory, and gains by them too.
    command = [args.opennmt, Path(__file__).with_name("opennmt_peer.py"), folder]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def train(steps: int) -> int:
        print(steps, file=peer.stdin, flush=True)
        return int(peer.stdout.readline())

    return train


CONTESTANTS = {
    "fit": ours,
    "fit with Muon": functools.partial(ours, muon=True),
    "fit with Muon, in float32": in_float32,
    "fit with Muon, second corpus": on_second_corpus,
    "fit, MirroredStrategy": functools.partial(ours, replicas=1),
    "fit, two CPU replicas": functools.partial(ours, replicas=2),
    "fit on dataset": functools.partial(ours, packed=False),
    "PyTorch eager": lambda *setup: pytorch(*setup, compiled=False),
    "PyTorch eager, malloc tuned": lambda *setup: pytorch(*setup, compiled=False),
    "PyTorch compiled": lambda *setup: pytorch(*setup, compiled=True),
    "OpenNMT-tf": opennmt,
}

# We make TensorFlow reuse freed memory. PyTorch has no such switch on a CPU, but glibc's malloc has these.
TUNED_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_TOP_PAD_": "268435456",
    "MALLOC_ARENA_MAX": "1",
}


def cpu_seconds() -> float:
    """The time that this process and its children have computed for."""
    own = psutil.Process()
    return sum(sum(one.cpu_times()[:2]) for one in (own, *own.children()))


def contestant(name: str, pipe: Connection, args: argparse.Namespace, *setup: Any) -> None:
    train = CONTESTANTS[name](args, *setup)
    clock = cpu_seconds if args.cpu_time else time.perf_counter
    while steps := pipe.recv():
        start = clock()
        tokens = train(steps)
        pipe.send(tokens / (clock() - start))


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    flags = next((line.split() for line in lines if line.startswith("flags")), [])
    kinds = {"avx512_bf16": "AVX-512 and bfloat16"}
    kinds |= {"avx512_vnni": "AVX-512 and VNNI", "avx512f": "AVX-512", "avx2": "AVX2"}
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
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--cpu-time", action="store_true", help="for one core that other work shares")
    parser.add_argument("--opennmt", metavar="PYTHON")
    parser.add_argument("--second-corpus", nargs=2, metavar=("SOURCE", "TARGET"))
    args = parser.parse_args()
    needs = {"OpenNMT-tf": args.opennmt, "fit with Muon, second corpus": args.second_corpus}
    if lacking := [name for name in args.only or () if not needs.get(name, True)]:
        parser.error(f"{lacking[0]} needs --opennmt or --second-corpus.")
    needs["fit with Muon, in float32"] = args.precision != "float32"
    args.only = args.only or [name for name in CONTESTANTS if needs.get(name, True)]
    with tempfile.TemporaryDirectory() as args.scratch:
        report(args, race(args))


def race(args: argparse.Namespace) -> dict[str, list[float]]:
    """Each contestant's speed in each round."""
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
    print("All have warmed up.", flush=True)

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
    return speeds


def report(args: argparse.Namespace, speeds: dict[str, list[float]]) -> None:
    import keras

    print(
        f"\n{args.preset}, {args.precision}, {args.tokens} tokens a batch, {keras.backend.backend()} backend"
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(f"{counted(cores, 'core')} of {processor()}\n")
    print("| Contestant | Target tokens a second (median) | First row's ratio to it: median (range) |")
    print("|---|---|---|")
    for name, found in speeds.items():
        ratios = [first / this for first, this in zip(speeds[args.only[0]], found, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(found):,.0f} | {spread} |")


if __name__ == "__main__":
    main()
