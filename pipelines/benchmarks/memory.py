"""What a translation memory does to BLEU and to speed, and whether the word that differs follows the source.

    python pipelines/benchmarks/memory.py MODEL --memory train.en train.de --test dev.en dev.de
    python pipelines/benchmarks/memory.py MODEL --memory train.en train.de --differences

With --test, the model alone, copying the best match, and both together are scored, by band of that match.

With --differences, entries of an English to German memory are changed in one word: a negation is added or
removed, or a number or a name is replaced. The cases are model-labelled: a language model wrote the rules
below, which make the changes and say what a translation must then hold. No person has checked them.
"""

import argparse
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import sacrebleu

from keras_transformer import ParallelCorpus, TranslationMemory, Translator

BANDS = {
    "All": (0, 2),
    "Under 50%": (0, 0.5),
    "50 to 70%": (0.5, 0.7),
    "70 to 90%": (0.7, 0.9),
    "From 90%": (0.9, 2),
}
NAMES = ["Linux", "Windows", "Git", "GIMP", "Inkscape", "WordPress", "Python", "Java", "Google", "Microsoft"]
NAMES += ["PostgreSQL", "Excel"]
NEGATION = re.compile(r"(?i)\b(?:not|no|never|cannot|without)\b|n['’]t")
GERMAN_NEGATION = re.compile(r"(?i)\b(?:nichts?|kein\w*|nie|niemals|ohne|un(?!ter|d\b|s\b|ser|ix)\w+)\b")
AUXILIARY = r"\b(is|are|was|will|should|must|does|do|could)"


class Case(NamedTuple):
    """A changed source, and the test that its translation must pass."""

    kind: str
    text: str
    follows: Callable[[str], bool]


def has(word: str, text: str) -> bool:
    return bool(re.search(rf"(?i)(?<!\d){word}(?!\d)", text))


def changes(source: str, target: str, draw: random.Random) -> Iterator[Case]:
    negations = len(NEGATION.findall(source)), len(GERMAN_NEGATION.findall(target))
    if negations == (0, 0) and (text := re.sub(rf"{AUXILIARY} ", r"\1 not ", source, count=1)) != source:
        yield Case("negation added", text, lambda found: bool(GERMAN_NEGATION.search(found)))
    if negations == (1, 1) and (text := re.sub(rf"{AUXILIARY} not ", r"\1 ", source)) != source:
        yield Case("negation removed", text, lambda found: not GERMAN_NEGATION.search(found))
    numbers = re.findall(r"(?<= )\d{1,4}(?= )", source)
    for kind, olds, new in (
        ("number", numbers, str(draw.randint(13, 99))),
        ("name", NAMES, draw.choice(NAMES)),
    ):
        for old in olds:
            if (
                source.count(old) == target.count(old) == 1
                and new not in source + target
                and f" {old} " in source
            ):
                yield Case(
                    kind,
                    source.replace(old, new),
                    lambda found, old=old, new=new: has(new, found) and not has(old, found),
                )
                break


def differences(translator: Translator, corpus: ParallelCorpus, memory: TranslationMemory, seed: int) -> None:
    draw = random.Random(seed)
    pairs = [pair for pair in corpus if 5 <= len(pair[0].split()) <= 25 and "<" not in pair[0]]
    by_kind: dict[str, list[Case]] = {}
    for pair in draw.sample(pairs, len(pairs)):
        for case in changes(*pair, draw):
            by_kind.setdefault(case.kind, []).append(case)
    for kind, cases in sorted(by_kind.items()):
        cases, texts = cases[:25], [case.text for case in cases[:25]]
        alone, found = translator.search(texts), translator.search(texts, memory=memory)
        wrong = [(case, one) for case, one in zip(cases, found, strict=True) if not case.follows(one.text)]
        right_alone = sum(case.follows(one.text) for case, one in zip(cases, alone, strict=True))
        right = len(cases) - len(wrong)
        print(f"{kind}: {right} of {len(cases)} follow the source, and {right_alone} with no memory")
        for case, one in wrong:
            print(f"    {case.text}\n    {one.text}\n    Warnings: {one.warnings}")


def quality(translator: Translator, test: ParallelCorpus, memory: TranslationMemory) -> None:
    sources, references = zip(*test, strict=True)
    best = [next(iter(memory.lookup(source)), None) for source in sources]
    outputs = {"Copying": [match.target if match else "" for match in best]}
    translator.search(sources[:8])  # The first call starts the engine.
    for name, given in {"The model alone": None, "Both": memory}.items():
        start = time.process_time()
        outputs[name] = [found.text for found in translator.search(sources, memory=given)]
        print(f"{name}: {time.process_time() - start:.1f} s of processor time")
    similarities = [match.similarity if match else 0 for match in best]
    groups = {name: [low <= one < high for one in similarities] for name, (low, high) in BANDS.items()}
    groups["Without tags"] = [not re.search(r"</\w", source) for source in sources]
    for group, wanted in groups.items():
        if rows := [row for row, is_wanted in enumerate(wanted) if is_wanted]:
            own = [[references[row] for row in rows]]
            scores = (
                f"{name} {sacrebleu.corpus_bleu([texts[row] for row in rows], own).score:.2f}"
                for name, texts in outputs.items()
            )
            print(f"{group} ({len(rows):,} lines): BLEU", ", ".join(scores))
    changed = sum(map(str.__ne__, outputs["Both"], outputs["The model alone"]))
    print(f"The memory changes {changed:,} lines.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--memory", nargs=2, required=True)
    parser.add_argument("--test", nargs=2)
    parser.add_argument("--differences", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="draws the entries that are changed")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    translator = Translator.load(args.model, quantization=args.quantization, threads=args.threads)
    corpus = ParallelCorpus.from_files(*args.memory)
    memory = TranslationMemory(corpus)
    if args.test:
        quality(translator, ParallelCorpus.from_files(*args.test), memory)
    if args.differences:
        differences(translator, corpus, memory, args.seed)


if __name__ == "__main__":
    main()
