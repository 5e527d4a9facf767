"""A model of several directions beside models of one each, and whether it writes the language asked for.

    python pipelines/benchmarks/directions.py MODEL train test --single runs/en-de runs/en-fr

`train` and `test` are the stems of files such as test.en.gz. The model is exported and served, and every gRPC
request alternates between the directions. An output's language is the one in whose training text its words
are likeliest. The same judge's score on the references shows how far to trust it.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sacrebleu

from keras_transformer import Client, ParallelCorpus, Translator


def corpus(stem: str, languages: tuple[str, str]) -> list[tuple[str, str]]:
    return list(ParallelCorpus.from_files(*(f"{stem}.{language}.gz" for language in languages)))


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def likeliest(text: str, counts: dict[str, Counter[str]]) -> str:
    def log_probability(language: str) -> float:
        total = counts[language].total()
        return sum(math.log((counts[language][word] + 0.1) / total) for word in words(text))

    return max(counts, key=log_probability)


@contextmanager
def served(model: str) -> Iterator[Client]:
    command = [sys.executable, "-m", "keras_transformer"]
    with tempfile.TemporaryDirectory() as base:
        subprocess.run([*command, "export", model, base], check=True)
        flags = "--model_name=m", f"--model_base_path={base}", "--port=0"
        with subprocess.Popen([*command, "serve", *flags], stderr=subprocess.PIPE, text=True) as server:
            try:
                announced = (re.search(r"over gRPC at (\S+:\d+)", line) for line in server.stderr)
                with Client(next(filter(None, announced))[1], "m") as client:
                    yield client
            finally:
                server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("--single", type=Path, nargs="+", required=True, help="a model of each direction")
    args = parser.parse_args()
    singles = {one.languages: one for one in (Translator.load(path, engine="onnx") for path in args.single)}
    tests = {pair: corpus(args.test, pair) for pair in singles}
    counts = {
        language: Counter(word for text in side for word in words(text))
        for pair in singles
        for language, side in zip(pair, zip(*corpus(args.train, pair), strict=True), strict=True)
    }

    in_turn = zip(*tests.values(), strict=True)
    texts = [f">>{s}:{t}<< {text}" for row in in_turn for (s, t), (text, _) in zip(tests, row, strict=True)]
    with served(args.model) as client:
        mixed = [one.text for one in client.search(texts, split=False)]
    for index, (pair, test) in enumerate(tests.items()):
        sources, references = zip(*test, strict=True)
        outputs = mixed[index :: len(tests)]
        alone = [one.text for one in singles[pair].search(sources, split=False)]
        several, one = (sacrebleu.corpus_bleu(own, [references]).score for own in (outputs, alone))
        right = [sum(likeliest(text, counts) == pair[1] for text in own) for own in (outputs, references)]
        print(
            f"{pair[0]} to {pair[1]}: BLEU {several:.2f}, and {one:.2f} from a model of its own. "
            f"In {pair[1]}: {right[0]:,} of {len(test):,} outputs, and {right[1]:,} references."
        )


if __name__ == "__main__":
    main()
