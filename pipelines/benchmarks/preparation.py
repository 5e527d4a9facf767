"""How long `train` takes to prepare a large corpus, and how much memory.

    python pipelines/benchmarks/preparation.py train.en train.de [--pairs 450000 4500000]

Each pair of the large corpus joins two random pairs of the small one, which makes them distinct and about as
long as WMT14's. The time runs from the start of the command until it announces training.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from keras_transformer import ParallelCorpus


def write_corpus(pairs: list[tuple[str, str]], count: int, paths: list[Path]) -> None:
    for side, path in enumerate(paths):
        rng = random.Random(0)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{rng.choice(pairs)[side]} {rng.choice(pairs)[side]}\n" for _ in range(count))


def until_training(paths: list[Path], out: Path) -> str:
    command = [sys.executable, "-m", "keras_transformer", "train", "--source", paths[0], "--target", paths[1]]
    command += ["--preset", "tiny", "--set", "vocab_size=37000", "--out", out]
    start, log = time.perf_counter(), []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            log.append(line)
            if line.startswith("Training "):
                seconds = time.perf_counter() - start
                process.kill()
                peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                return f"{seconds:.0f} s, {peak / 1e9:.2f} GB"
    sys.exit("".join(log))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    args = parser.parse_args()
    pairs = list(ParallelCorpus.from_files(args.source, args.target))
    print("| Pairs | First start | Second start |\n|---|---|---|")
    for count in args.pairs:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, "large.source"), Path(folder, "large.target")]
            write_corpus(pairs, count, paths)
            first, second = (until_training(paths, Path(folder, "model")) for _ in range(2))
            print(f"| {count:,} | {first} | {second} |", flush=True)


if __name__ == "__main__":
    main()
