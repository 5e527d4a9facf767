"""What a translation memory costs: indexing, a second start, a lookup, an added line, and memory.

    python pipelines/benchmarks/memory_index.py SOURCE TARGET QUERIES [--times 10]

SOURCE and TARGET are parallel text, and QUERIES has source lines that are not in it. With `--times`, each
entry gets further copies, in each of which a third of the words are replaced by the corpus's own, drawn by
their frequency. Each step runs in a new process. Times are CPU time, and memory is the peak resident size.
"""

import argparse
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path

from keras_transformer.files.reading import InputFile, read_lines

LANGUAGES = ("en", "de")
COMPARED = 300  # queries that are also answered by comparing them with every entry


def write_memory(path, source, target, times):
    sides = [[line.replace("\t", " ") for line in read_lines(InputFile.at(one))] for one in (source, target)]
    vocabularies, chance = [" ".join(side).split() for side in sides], random.Random(0)

    def varied(text, vocabulary):
        words = text.split() or [""]
        for place in chance.sample(range(len(words)), max(1, len(words) // 3)):
            words[place] = chance.choice(vocabulary)
        return " ".join(words)

    with path.open("w", encoding="utf-8") as file:
        print(*LANGUAGES, sep="\t", file=file)
        for copy in range(times):
            for pair in zip(*sides, strict=True):
                print(*(map(varied, pair, vocabularies) if copy else pair), sep="\t", file=file)


def start(title, path):
    """From before the memory's modules are imported to its first answer."""
    import keras_transformer.translator  # noqa: F401, since a program has imported this anyway

    began, wall = time.process_time(), time.perf_counter()
    from keras_transformer.memory.files import MemoryFiles

    memory = MemoryFiles([path])
    memory.lookup("Save the file")
    seconds = time.process_time() - began, time.perf_counter() - wall
    print("{}: {:.2f} s ({:.2f} s by the clock), {}".format(title, *seconds, peak()), flush=True)
    return memory


def look_up(path, queries, compare):
    memory, texts = start("Second start", path), list(read_lines(InputFile.at(queries)))
    steps = {
        "lookup": memory.lookup,
        "exact match, or else fitted examples": lambda text: (
            memory.exact(text, LANGUAGES) or memory.examples(text, LANGUAGES)
        ),
    }
    for title, step in steps.items():
        times = []
        for text in texts:
            began = time.process_time()
            step(text)
            times.append(1000 * (time.process_time() - began))
        slow = statistics.quantiles(times, n=100)[98]
        print(f"{title}: mean {statistics.fmean(times):.2f} ms, 99th percentile {slow:.2f} ms, {peak()}")
    if compare:
        compare_with_all(memory, path, texts[:: max(1, len(texts) // COMPARED)])


def compare_with_all(memory, path, texts):
    from rapidfuzz.distance import Levenshtein
    from rapidfuzz.process import extractOne

    from keras_transformer.memory.forms import Form

    codes = {}

    def spelt(form):
        return "".join(codes.setdefault(word, chr(0x10000 + len(codes))) for word in form.words)

    sources = [spelt(Form.of_source(*line.split("\t"))) for line in read_lines(InputFile.at(path))]
    found = []
    for text in texts:
        best = extractOne(spelt(Form.readings(text)[0]), sources, scorer=Levenshtein.normalized_similarity)[1]
        if best >= 0.5:
            found.append(max((one.similarity for one in memory.lookup(text)), default=0) > best - 0.011)
    print(f"Of {len(found)} texts with a match of 50% or more, the index finds the best for {sum(found)}")


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB"


def run(step, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=step, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("source", "target", "queries"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--times", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, cache = Path(folder, "memory.tsv"), Path(folder, "cache")
        os.environ["XDG_CACHE_HOME"] = str(cache)
        run(write_memory, path, given.source, given.target, given.times)
        run(start, "First start", path)
        stored = sum(one.stat().st_size for one in cache.rglob("*"))
        print(f"File: {path.stat().st_size / 1e6:.0f} MB. Index: {stored / 1e6:.0f} MB", flush=True)
        run(look_up, path, given.queries, given.times == 1)
        with path.open("a", encoding="utf-8") as file:
            print("Save the file\tDatei sichern", file=file)
        run(start, "Start after a line is added", path)


if __name__ == "__main__":
    main()
