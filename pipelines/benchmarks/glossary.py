"""How often glossary terms appear, and what they do to BLEU.

    python pipelines/benchmarks/glossary.py MODEL test.en test.de --train train.en train.de

Words that mostly occur together in the training pairs make a dictionary. A test sentence's glossary is up
to three of its entries, drawn at random, whose two sides occur in that sentence and in its reference.
"""

import argparse
import itertools
import random
import re
from collections import Counter

import sacrebleu

from keras_transformer import ParallelCorpus, Translator


def words(text: str) -> list[str]:
    return sorted(set(re.findall(r"\w{4,}", text)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--train", nargs=2, required=True)
    args = parser.parse_args()
    sources, targets, together = Counter(), Counter(), Counter()
    for source, target in ParallelCorpus.from_files(*args.train):
        sources.update(words(source))
        targets.update(words(target))
        together.update(itertools.product(words(source), words(target)))

    def dice(pair: tuple[str, str]) -> float:
        return 2 * together[pair] / (sources[pair[0]] + targets[pair[1]] + 1)

    translator, rng = Translator.load(args.model), random.Random(0)
    pairs = list(ParallelCorpus.from_files(args.source, args.target))
    plain, steered, terms = translator.translate([source for source, _ in pairs]), [], []
    for source, reference in pairs:
        best = [
            max(((word, other) for other in words(reference) or [""]), key=dice) for word in words(source)
        ]
        entries = [pair for pair in best if dice(pair) > 0.3]
        glossary = dict(rng.sample(entries, min(3, len(entries))))
        steered += translator.translate([source], glossary=glossary)
        terms.append(glossary.values())
    for name, texts in {"Without": plain, "With": steered}.items():
        found = [term in text for text, own in zip(texts, terms, strict=True) for term in own]
        bleu = sacrebleu.corpus_bleu(texts, [[reference for _, reference in pairs]]).score
        print(f"{name} the glossary: {sum(found):,} of {len(found):,} terms appear, BLEU {bleu:.2f}")


if __name__ == "__main__":
    main()
