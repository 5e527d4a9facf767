"""What protection does to BLEU and to speed, and what is lost with it and without.

    python pipelines/benchmarks/protection.py MODEL test.en test.de [--threads N] [--keep FILE]

A source character counts as lost if the tokenizer does not give it back and the translation lacks it. Quotes,
dashes, dots and invisible characters are not counted, since they may take a plainer form.
"""

import argparse
import time
import unicodedata
from collections import Counter
from pathlib import Path

import sacrebleu

from keras_transformer import ParallelCorpus, Translator


def unreadable(translator: Translator, text: str) -> set[str]:
    text = unicodedata.normalize("NFC", text)
    [read] = translator.tokenizer.decode(translator.tokenizer.encode([text]))
    typography = ("Pi", "Pf", "Pd", "Zs", "Cf")
    return {one for one in set(text) - set(read) - set("…‚„") if unicodedata.category(one) not in typography}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--keep", type=Path, help="write the lines that differ here, to read them")
    args = parser.parse_args()
    translator = Translator.load(args.model, engine="onnx", threads=args.threads)
    sources, references = zip(*ParallelCorpus.from_files(args.source, args.target), strict=True)
    unknown = [unreadable(translator, source) for source in sources]
    print(f"{len(sources):,} lines, {sum(map(bool, unknown))} with characters that the model cannot read")

    texts = {}
    for protect in (False, True):
        start = time.perf_counter()
        found = translator.search(sources, split=False, protect=protect)
        seconds, texts[protect] = time.perf_counter() - start, [one.text for one in found]
        bleu = sacrebleu.corpus_bleu(texts[protect], [references]).score
        lost = sum(len(own - set(text)) for own, text in zip(unknown, texts[protect], strict=True))
        warnings = dict(Counter(code for one in found for code in one.warnings))
        print(f"protect={protect}: BLEU {bleu:.2f}, {lost} characters lost, {seconds:.1f} s, {warnings}")

    changed = [row for row in zip(sources, *texts.values(), strict=True) if row[1] != row[2]]
    print(f"{len(changed)} translations differ")
    if args.keep:
        args.keep.write_text("".join("\n".join(row) + "\n\n" for row in changed), encoding="utf-8")


if __name__ == "__main__":
    main()
