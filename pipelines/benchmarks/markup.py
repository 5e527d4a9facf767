"""How well words are aligned, and how often tags land on the right words.

    python pipelines/benchmarks/markup.py MODEL --to fr --links en-fr.en en-fr.fr en-fr.gold
    python pipelines/benchmarks/markup.py MODEL --to de --tags dev-glossary.en dev-glossary.de

--links takes tokenised pairs that people have aligned, such as the Hansards of Och and Ney (2000). A link
counts from 1, and is i-j if it is sure and ipj if it is possible. The model is made to write each target.

--tags takes pairs with XLIFF's <g> tags, such as the EUR-Lex sets of Hanneman and Dinu (2020). A tag counts
if our translation has the words that it is around in the reference, once, and not as part of a longer word.
"""

import argparse
import gzip
import html
import re
from pathlib import Path

from keras_transformer import Translator

TAG = re.compile(r"<[^<>]*>")


def lines(path: Path) -> list[str]:
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix == ".gz" else data).decode().removesuffix("\n").split("\n")


def error_rate(translator: Translator, language: str | None, paths: list[Path]) -> None:
    ours, sure, possible = set(), set(), set()
    for row, (source, target, gold) in enumerate(zip(*map(lines, paths), strict=True)):
        source, target = source.strip(), target.strip()
        [found] = translator.search(
            [source],
            target_prefix=f"{target} ",
            max_length=len(translator.target_tokenizer.encode([target])[0]),
            beam_size=1,
            align=True,
            protect=False,
            target_language=language,
        )
        # Our words may be parts of the set's tokens, such as "aujourd'hui". The longest part speaks for one.
        by_length = sorted(found.words, key=lambda word: word.end - word.start)
        origins = {found.text.count(" ", 0, w.start): source.count(" ", 0, w.source_start) for w in by_length}
        ours |= {(row, origin + 1, place + 1) for place, origin in origins.items()}
        for origin, kind, place in re.findall(r"(\d+)([-p])(\d+)", gold):
            possible.add(link := (row, int(origin), int(place)))
            sure |= {link} if kind == "-" else set()
    rate = 1 - (len(ours & sure) + len(ours & possible)) / (len(ours) + len(sure))
    print(f"The alignment error rate is {100 * rate:.1f}, with {len(ours):,} links of ours.")


def plain(text: str) -> str:
    return " ".join(html.unescape(TAG.sub("", text)).split())


def enclosed(text: str, name: str) -> dict[str, str]:
    """The words in each innermost tag of that name, by its id."""
    found = re.findall(rf'<{name} id="(\d+)">((?:(?!</?{name}\b).)*)</{name}>', text)
    return {number: plain(words) for number, words in found}


def placement(translator: Translator, language: str | None, paths: list[Path], show: bool) -> None:
    pairs = [pair for pair in dict.fromkeys(zip(*map(lines, paths), strict=True)) if "<g " in pair[0]]
    sources = [re.sub(r"<x [^<>]*>", " ", re.sub(r"<(/?)g\b", r"<\1b", source)) for source, _ in pairs]
    results = translator.search(sources, format="html", target_language=language)
    total = counted = exact = whole = whole_exact = 0
    for source, (_, reference), result in zip(sources, pairs, results, strict=True):
        ours, given = enclosed(result.text, "b"), enclosed(source, "b")
        for number, words in enclosed(reference, "g").items():
            total += 1
            if not words or len(re.findall(rf"(?<!\w){re.escape(words)}(?!\w)", plain(result.text))) != 1:
                continue
            is_right, is_whole = ours.get(number) == words, given.get(number) == plain(source)
            counted, exact = counted + 1, exact + is_right
            whole, whole_exact = whole + is_whole, whole_exact + (is_whole and is_right)
            if show and not is_right:
                print(f"{source}\n    {result.text}\n    {number} should be around: {words}")
    print(f"Of {total:,} tags, {counted:,} count, and {exact:,} ({exact / counted:.1%}) are exactly right.")
    print(f"{whole:,} of those that count are around a whole text, and {whole_exact:,} of these are right.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--to")
    parser.add_argument("--links", nargs=3, type=Path, help="the sources, the targets and their links")
    parser.add_argument("--tags", nargs=2, type=Path, help="the sources and the references")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--show", action="store_true", help="print the tags that are not exactly right")
    args = parser.parse_args()
    translator = Translator.load(args.model, quantization=args.quantization, threads=args.threads)
    if args.links:
        error_rate(translator, args.to, args.links)
    if args.tags:
        placement(translator, args.to, args.tags, args.show)


if __name__ == "__main__":
    main()
