"""The paper's Table 3 on Multi30k, at the size of `tiny`.

    python -m pipelines.experiments.ablations --jobs 2

Writes ablations.json after each run, and ablations.md and ablations.png from it.
The same command again does the runs that are missing.
"""

import argparse
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from keras_transformer.errors import UserError
from pipelines.experiments import files
from pipelines.experiments.ablations import report, training
from pipelines.experiments.ablations.variants import STEPS, VARIANTS, Settings, plan


def parse() -> argparse.Namespace:
    parser = files.parser(__doc__)
    parser.add_argument("--jobs", type=files.positive, default=1, help="runs at a time; default 1")
    parser.add_argument("--steps", type=files.positive, help=f"default: the finished runs', or else {STEPS}")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, metavar="NAME", help="\n".join(VARIANTS))
    return parser.parse_args()


def missing_runs(path: Path, arguments: argparse.Namespace) -> dict[str, Settings]:
    finished = report.read(path)
    stored = next((result["settings"]["steps"] for result in finished.values()), None)
    planned = plan(arguments.steps or stored or (40 if arguments.quick else STEPS), arguments.quick)
    for name, result in finished.items():
        if result["settings"] != planned.get(name):
            wanted = planned.get(name, {})
            odd = ", ".join(f"{k}={v}" for k, v in result["settings"].items() if v != wanted.get(k))
            raise SystemExit(f"{path} holds the run {name} with other settings: {odd}. Give another --out.")
    chosen = arguments.only or VARIANTS
    return {
        name: run for name, run in planned.items() if name not in finished and name.split("/")[0] in chosen
    }


def train_all(runs: dict[str, Settings], path: Path, pool: ProcessPoolExecutor) -> list[str]:
    """Returns the names of the runs that failed, which is not the same as diverging."""
    say(f"{len(runs)} runs to do. Reading the corpus and learning the vocabulary.")
    first = next(iter(runs.values()))
    data = pool.submit(training.prepare, first["dataset"], first["vocab_size"]).result()
    if {result["data"] for result in report.read(path).values()} - {data.digest}:
        raise SystemExit(f"The runs in {path} had other data or another vocabulary. Give another --out.")
    names = {pool.submit(training.run, name, settings, data): name for name, settings in runs.items()}
    failed = []
    for count, future in enumerate(as_completed(names), 1):
        name = names[future]
        if error := future.exception():
            say(f"{name} failed: {error!r}")
            failed.append(name)
            continue
        result = future.result()
        files.write(path, {**report.read(path), name: result})
        report.write(path)
        scores = f"perplexity {result['perplexity']}, BLEU {result['bleu']}" if result["perplexity"] else None
        say(f"Finished {count} of {len(runs)}, {name}, in {result['seconds']} s: {scores or 'diverged'}.")
    return failed


def in_processes(runs: dict[str, Settings], path: Path, jobs: int) -> list[str]:
    """A process for each run, so that none inherits another's memory or random state."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if jobs > 1:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(max(1, (os.cpu_count() or 1) // jobs)))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    ignore_ctrl_c = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    pool = ProcessPoolExecutor(jobs, max_tasks_per_child=1, **ignore_ctrl_c)
    try:
        return train_all(runs, path, pool)
    except UserError as error:
        raise SystemExit(str(error)) from None
    except KeyboardInterrupt:
        for process in multiprocessing.active_children():
            process.terminate()
        say(f"Stopped. The finished runs are in {path}, and the same command does the rest.")
        raise SystemExit(130) from None
    finally:
        pool.shutdown(cancel_futures=True)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> None:
    arguments = parse()
    path = files.folder(arguments) / "ablations.json"
    runs = {} if arguments.redraw else missing_runs(path, arguments)
    failed = in_processes(runs, path, arguments.jobs) if runs else []
    if report.read(path):
        print(report.write(path))
        files.announce(path)
    elif not failed:
        raise SystemExit(f"{path} holds no runs yet. Run this without --redraw and --only.")
    if failed:
        raise SystemExit(f"These runs failed, and the same command tries them again: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
