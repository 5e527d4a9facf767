"""What tags do to a translation, and how often they land on the right words.

    python pipelines/benchmarks/markup.py MODEL [--corpus test.en test.de] [--sentences 300]

With a corpus, one to three words of each sentence, drawn at random, are put in bold. The translations, with
their tags removed, are compared with those of the plain sentences.

Placement is measured on markup_labels.tsv. A language model wrote its sentences, chose their bold words, and
labelled the right words in t5-small's translation of the plain sentence, without seeing any alignment. They
are the shortest stretch that holds all the words that translate the bold ones; "|" separates stretches that
are equally right. A case counts only if MODEL gives that same translation. Never tune on these cases.
"""

import argparse
import html
import random
import re
from pathlib import Path

import sacrebleu

from keras_transformer import ParallelCorpus, Translator

BOLD = re.compile("([^<>]*)<b>([^<>]*)</b>([^<>]*)")


def with_bold(text: str, generator: random.Random) -> str:
    words = list(re.finditer(r"\w+(?:['’.,-]\w+)*", text))
    first = generator.randrange(len(words))
    start, end = words[first].start(), words[first : first + generator.randint(1, 3)][-1].end()
    before, bold, after = (html.escape(part, False) for part in (text[:start], text[start:end], text[end:]))
    return f"{before}<b>{bold}</b>{after}"


def without_tags(text: str) -> str:
    return html.unescape(re.sub("</?b>", "", text))


def compare(translator: Translator, pairs: list[tuple[str, str]]) -> None:
    generator, sources = random.Random(0), [source for source, _ in pairs]
    plain = translator.translate(sources)
    tagged = translator.translate([with_bold(source, generator) for source in sources], format="html")
    stripped = list(map(without_tags, tagged))
    for name, texts in {"Plain": plain, "With tags, then removed": stripped}.items():
        print(f"{name}: BLEU {sacrebleu.corpus_bleu(texts, [[target for _, target in pairs]]).score:.2f}")
    same = sum(one == other for one, other in zip(plain, stripped, strict=True))
    bold = [match[2] for match in map(BOLD.fullmatch, tagged) if match]
    print(f"Of {len(pairs):,}: {same:,} have the same text, {len(bold):,} keep their tag, ", end="")
    print(f"{sum(any(map(str.isalnum, text)) for text in bold):,} with a word in it")


def placement(translator: Translator, show: bool) -> None:
    lines = Path(__file__).with_name("markup_labels.tsv").read_text(encoding="utf-8").splitlines()
    cases = [line.split("\t") for line in lines[1:]]
    results = translator.translate([source for source, _, _ in cases], format="html")
    counted = exact = overlapping = 0
    for (source, translation, labels), result in zip(cases, results, strict=True):
        if without_tags(result) != translation:
            continue
        counted += 1
        before, bold, _ = map(html.unescape, BOLD.fullmatch(result).groups())
        start, end = len(before), len(before) + len(bold)
        right = [re.search(rf"\b{re.escape(label)}\b", translation).span() for label in labels.split("|")]
        exact += (start, end) in right
        overlapping += any(max(start, first) < min(end, last) for first, last in right)
        if show and (start, end) not in right:
            print(f"{source}\n    {result}")
    print(f"Of {counted} labelled cases that count, of {len(cases)}: ", end="")
    print(f"{exact} have the tag on exactly the right words, {overlapping} on at least one of them")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--corpus", nargs=2)
    parser.add_argument("--sentences", type=int, default=300, help="drawn at random from the corpus")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--show", action="store_true", help="print the cases that are not exactly right")
    args = parser.parse_args()
    translator = Translator.load(args.model, engine="onnx", threads=args.threads)
    placement(translator, args.show)
    if args.corpus:
        pairs = [pair for pair in ParallelCorpus.from_files(*args.corpus) if re.search(r"\w", pair[0])]
        compare(translator, random.Random(0).sample(pairs, min(args.sentences, len(pairs))))


if __name__ == "__main__":
    main()
