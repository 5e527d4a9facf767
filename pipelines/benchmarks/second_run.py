"""How long a second run of `translate` takes beside the first, after one paragraph of many pages has changed.

python pipelines/benchmarks/second_run.py MODEL SOURCE TARGET [--pages 500] [--paragraphs 40]

The pages are Markdown, with a sentence of the corpus for each paragraph. Times include the command's start.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from keras_transformer import ParallelCorpus


def timed(model: str, folder: Path) -> tuple[float, str]:
    words = [
        sys.executable,
        "-m",
        "keras_transformer",
        "translate",
        model,
        folder / "en",
        "-o",
        folder / "de",
    ]
    start = time.perf_counter()
    done = subprocess.run([*map(str, words), "--threads", "1"], check=True, capture_output=True, text=True)
    return time.perf_counter() - start, done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--pages", type=int, default=500)
    parser.add_argument("--paragraphs", type=int, default=40)
    args = parser.parse_args()

    sentences = iter(
        dict.fromkeys(source for source, _ in ParallelCorpus.from_files(args.source, args.target))
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "en").mkdir()
        for number in range(args.pages):
            paragraphs = [next(sentences) for _ in range(args.paragraphs)]
            (folder / f"en/{number}.md").write_text("\n\n".join(paragraphs) + "\n")
        first, _ = timed(args.model, folder)
        paragraphs[len(paragraphs) // 2] = next(sentences)
        (folder / f"en/{args.pages - 1}.md").write_text("\n\n".join(paragraphs) + "\n")
        second, said = timed(args.model, folder)
        sizes = [sum(path.stat().st_size for path in folder.glob(glob)) for glob in (".de.*", "en/*")]
    print(said, end="")
    print(f"First run {first:.1f} s, second {second:.1f} s: 1/{first / second:.0f}")
    print(f"The record has {sizes[0] / sizes[1]:.1f} times the source's bytes.")


if __name__ == "__main__":
    main()
