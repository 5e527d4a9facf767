"""The paper's section 4 and Table 1: what four kinds of layer cost, and what path length does to learning.

    python -m pipelines.experiments.why_self_attention

Writes why_self_attention.json, and why_self_attention.md and why_self_attention.png from it.
"""

import itertools
import logging
import os
import sys
from dataclasses import dataclass
from typing import Any

from pipelines.experiments import files
from pipelines.experiments.why_self_attention import report
from pipelines.experiments.why_self_attention.kinds import CONTROL, KINDS


@dataclass(frozen=True)
class Sizes:
    lengths: tuple[int, ...] = (128, 256, 512, 1024, 2048)
    at_width: int = 64
    widths: tuple[int, ...] = (64, 128, 256, 512, 1024)
    at_length: int = 128
    repeats: int = 5
    distances: tuple[int, ...] = (4, 8, 16, 32)
    seeds: int = 3
    rates: tuple[float, ...] = (0.003, 0.01)
    most_steps: int = 1000


QUICK = Sizes((32, 64), 8, (8, 16), 16, repeats=1, distances=(2,), seeds=1, rates=(0.01,), most_steps=100)


def measure_costs(kind: str, sizes: Sizes) -> dict[str, Any]:
    from pipelines.experiments.why_self_attention import costs

    sweeps = {
        "length": itertools.product(sizes.lengths, [sizes.at_width]),
        "width": itertools.product([sizes.at_length], sizes.widths),
    }
    print(f"{kind}: counting and timing.", file=sys.stderr, flush=True)
    return {
        axis: [{"length": n, "width": d, **costs.measure(kind, n, d, sizes.repeats)} for n, d in points]
        for axis, points in sweeps.items()
    }


def measure_recall(kind: str, distance: int, sizes: Sizes) -> dict[str, Any]:
    from pipelines.experiments.why_self_attention import recall

    learn = recall.learner(kind, distance, sizes.most_steps)
    steps = {str(rate): [learn(seed, rate) for seed in range(sizes.seeds)] for rate in sizes.rates}
    print(f"{kind}: steps to recall over {distance}, by rate: {steps}", file=sys.stderr, flush=True)
    return {"distance": distance, "most_steps": sizes.most_steps, "steps": steps}


def main() -> None:
    arguments = files.parser(__doc__).parse_args()
    path, sizes = files.folder(arguments) / "why_self_attention.json", QUICK if arguments.quick else Sizes()
    if not arguments.redraw:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ["KERAS_BACKEND"] = "tensorflow"  # whose ops are counted
        logging.getLogger("tensorflow").addFilter(lambda record: "retracing" not in record.getMessage())
        results = {kind: measure_costs(kind, sizes) for kind in KINDS} | {CONTROL: {}}
        for kind, result in results.items():
            result["recall"] = [measure_recall(kind, distance, sizes) for distance in sizes.distances]
        files.write(path, results)
    print(report.write(path))
    files.announce(path)


if __name__ == "__main__":
    main()
