"""SavedModels side by side, each in a TF1 session with default settings, as TF Serving runs them.

    python pipelines/benchmarks/saved_model.py test.en models/old/1 models/new/1

Each export lives in a process of its own, and they take turns at the same batches of `serving_default`. The
first answer's time runs from the start of loading, with TensorFlow already imported. Ratios are to the first
export. With --ops, it counts instead: the nodes in the file, and the ops that one sentence starts.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from decoding import TURNS, Engine, launch, take_turns
from training import processor

from keras_transformer import ParallelCorpus

STARTED = re.compile(r"Process node: .*?\{\{node (\S+)\}\} = (\w+)\[(?!.* is dead)")
NO_WORK = {"_Arg", "_Retval", "Const", "NoOp"}
STEP = "LogSoftmax"  # Each step of the search has one.


def in_session(version: Path) -> Engine:
    import tensorflow as tf
    import tensorflow_text  # noqa: F401

    loaded = []

    def translate(texts: list[str], _beam: int) -> list[str]:
        if not loaded:
            session = tf.compat.v1.Session(graph=tf.Graph())
            meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(version))
            loaded.extend([session, meta_graph.signature_def["serving_default"]])
        session, signature = loaded
        found = session.run(signature.outputs["translation"].name, {signature.inputs["text"].name: texts})
        return [text.decode() for text in found]

    return translate


def race(versions: list[Path], texts: list[str], lines: list[int]) -> None:
    pipes, first = {}, {}
    for version in versions:
        pipes[version] = pipe = launch((in_session, version))
        pipe.send(([texts[:1]], None, time.perf_counter))
        [first[version]], _ = pipe.recv()
    speeds, same = {version: [] for version in versions}, Counter()
    for batch, count in zip((1, 32), lines, strict=True):
        sample = texts[:: max(1, len(texts) // count)][:count]
        times, found = take_turns(pipes, dict.fromkeys(pipes), sample, batch, -(-count // (batch * TURNS)))
        for version in versions:
            speeds[version].append(len(sample) / sum(times[version]))
            same[version] += sum(map(str.__eq__, found[version], found[versions[0]]))
    print(f"\n{os.cpu_count()} cores of {processor()}.\n")
    print("| Export | Sentences a second, batch 1 | Batch 32 | Seconds to the first answer | Same text |")
    print("|---|---|---|---|---|")
    for version in versions:
        cells = [
            f"{own:,.2f} ({own / base:.2f})"
            for own, base in zip(speeds[version], speeds[versions[0]], strict=True)
        ]
        cells.append(f"{first[version]:.1f} ({first[versions[0]] / first[version]:.2f})")
        print(f"| {version} | {' | '.join(cells)} | {same[version] / sum(lines):.0%} |")


def started_ops(version: Path, texts: list[str]) -> tuple[int, list[list[tuple[str, str]]]]:
    """The export's nodes, and the name and kind of each op that each text starts, from the executor's log."""
    os.environ.update(TF_CPP_VMODULE="executor=1", TF_CPP_MIN_LOG_LEVEL="0")
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved = SavedModel.FromString((version / "saved_model.pb").read_bytes())
    graph = saved.meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    for node in nodes:  # The single-threaded executor starts the same ops, but logs none.
        node.attr.pop("executor_type", None)
    found = []
    with tempfile.TemporaryDirectory() as work, Path(work, "log").open("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        Path(work, "saved_model.pb").write_bytes(saved.SerializeToString())
        Path(work, "variables").symlink_to(version.resolve() / "variables")
        translate = in_session(Path(work))
        for text in texts:
            for _ in range(2):  # The first run also folds the constants of the branches that it takes.
                start = log.tell()
                translate([text], 0)
                log.seek(start)
                started = STARTED.findall(log.read())
            found.append([(name, kind) for name, kind in started if kind not in NO_WORK])
    return len(nodes), found


def count_ops(versions: list[Path], texts: list[str]) -> None:
    """A line through the sentences' counts, by their steps, gives the fixed part and a step's."""
    print("| Export | Nodes | Ops of a call's fixed part | Ops of a step |\n|---|---|---|---|")
    for version in versions:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            nodes, started = process.submit(started_ops, version, texts).result()
        points = [(sum(kind == STEP for _, kind in ops), len(ops)) for ops in started]
        # Medians leave out the sentences that took a second search.
        step = np.median([(y - y0) / (x - x0) for x0, y0 in points for x, y in points if x > x0])
        print(
            f"| {version} | {nodes:,} | {np.median([y - step * x for x, y in points]):,.0f} | {step:,.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("versions", type=Path, nargs="+")
    parser.add_argument(
        "--lines", type=int, nargs=2, default=[32, 160], help="evenly spaced, at batch 1 and 32"
    )
    parser.add_argument("--ops", action="store_true")
    args = parser.parse_args()
    texts = [source for source, _ in ParallelCorpus.from_files(args.source, args.source)]
    if args.ops:
        count_ops(args.versions, texts[:5])
    else:
        race(args.versions, texts, args.lines)


if __name__ == "__main__":
    main()
