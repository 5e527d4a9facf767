"""BLEU against speed, for a teacher and its student on each engine and on CTranslate2.

    python pipelines/benchmarks/students.py runs/teacher runs/student test.en test.de --picture students.png

The teacher searches with beam 4, and the student without a beam. The contestants are those of decoding.py,
and take turns on batches of 32 in the file's order.
"""

import argparse
import os
import tempfile
from pathlib import Path

import sacrebleu
from decoding import IN_PARTS, launch, prepare, take_turns
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from training import processor

from keras_transformer import ParallelCorpus

BEAMS = {"teacher": 4, "student": 1}
ENGINES = ["SavedModel float32", "ONNX float32", "ONNX int8", "CTranslate2 float32", "CTranslate2 int8"]
Standings = dict[tuple[str, str], tuple[float, float]]  # (role, engine) to sentences a second and BLEU


def measure(models: dict[str, Path], engine: str, pairs: list, work: Path) -> Standings:
    """One engine at a time, since all of them together need more memory than a small machine has."""
    sources, references = zip(*pairs, strict=True)
    pipes = {}
    for role, model in models.items():
        asked = argparse.Namespace(model=model, only=[engine], beams=[BEAMS[role]], transformers=None)
        pipes |= {(role, name): launch(setup) for name, setup in prepare(asked, work / role)[0].items()}
    times, texts = take_turns(pipes, {key: BEAMS[key[0]] for key in pipes}, sources, batch=32, turn=4)
    for pipe in pipes.values():
        pipe.send(None)
        pipe.recv()
    found = {
        key: (len(sources) / sum(times[key]), sacrebleu.corpus_bleu(texts[key], [references]).score)
        for key in pipes
    }
    return {
        (role, engine): max(found[role, engine], found.get((role, engine + IN_PARTS), (0, 0)))
        for role in models
    }


def draw(standings: Standings, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for engine, marker in zip(ENGINES, "so^Dv", strict=True):
        speeds, scores = zip(*(standings[role, engine] for role in BEAMS), strict=True)
        axes.plot(speeds, scores, marker=marker, linestyle=":", linewidth=0.8, label=engine)
    for role, name, offset in (
        ("teacher", "Teacher, beam 4", (-4, 10)),
        ("student", "Student, no beam", (-90, -16)),
    ):
        speed, bleu = min(standings[role, engine] for engine in ENGINES)
        axes.annotate(name, (speed, bleu), xytext=offset, textcoords="offset points")
    axes.margins(0.08, 0.2)
    axes.set(xscale="log", xlabel=f"Sentences a second, on {os.cpu_count()} cores", ylabel="BLEU")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for role in BEAMS:
        parser.add_argument(role, type=Path)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--picture", type=Path, default=Path("students.png"))
    args = parser.parse_args()
    pairs = list(ParallelCorpus.from_files(args.source, args.target))
    print(f"{os.cpu_count()} cores of {processor()}.\n")
    print(
        "| Engine | Teacher: BLEU | Sentences a second | Student: BLEU | Sentences a second | Times as fast |"
    )
    print("|---|---|---|---|---|---|")
    standings: Standings = {}
    for engine in ENGINES:
        with tempfile.TemporaryDirectory() as work:
            standings |= measure({role: getattr(args, role) for role in BEAMS}, engine, pairs, Path(work))
        (slow, good), (fast, bleu) = (standings[role, engine] for role in BEAMS)
        figures = f"{good:.2f} | {slow:,.1f} | {bleu:.2f} | {fast:,.0f} | {fast / slow:.1f}"
        print(f"| {engine} | {figures} |", flush=True)
    draw(standings, args.picture)


if __name__ == "__main__":
    main()
