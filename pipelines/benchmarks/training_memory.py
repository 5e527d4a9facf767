"""The peak memory and the time of a training step, beside those of another checkout of this package.

    python pipelines/benchmarks/training_memory.py train.en train.de [--against FOLDER]

Each runs in a process of its own, one after the other. Linux only.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from pathlib import Path


def measure(args: argparse.Namespace) -> None:
    import keras

    from keras_transformer import ParallelCorpus, Tokenizer, Transformer, TransformerConfig

    corpus = ParallelCorpus.from_files(args.source, args.target)
    # A small corpus has too few subwords for the preset's vocabulary. Unused ones cost just as much.
    batches = corpus.batches(Tokenizer.train(corpus, 4000), args.tokens)
    keras.utils.set_random_seed(0)
    model = Transformer(TransformerConfig.preset(args.preset), seed=0)
    model.compile()
    model.fit(batches, steps_per_epoch=1, verbose=0)  # compiles
    start = time.perf_counter()
    loss = model.fit(batches, steps_per_epoch=args.steps, verbose=0).history["loss"][0]
    seconds = (time.perf_counter() - start) / args.steps
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{gigabytes:.2f} | {seconds:.2f} | {loss:.4f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--against", type=Path, help="the other checkout")
    parser.add_argument("--preset", default="base")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        measure(args)
        return

    from training import processor

    print(f"{args.preset}, float32, {args.tokens} tokens a batch, {os.cpu_count()} cores of {processor()}\n")
    print("| Checkout | Peak GB | Seconds a step | Loss |\n|---|---|---|---|")
    for checkout in filter(None, (Path(__file__).parents[2], args.against)):
        print(f"| {checkout} | ", end="", flush=True)
        environment = {**os.environ, "PYTHONPATH": str(checkout)}
        subprocess.run([sys.executable, *sys.argv, "--child"], env=environment, check=True)


if __name__ == "__main__":
    main()
