"""BLEU and warnings with no options, on a test set as it is, wrapped at 70 columns, and in Title Case.

python pipelines/benchmarks/defaults.py MODEL SOURCE TARGET [--quantization int8] [--lines N]
"""

import argparse
import textwrap
from collections.abc import Callable

import sacrebleu

from keras_transformer import ParallelCorpus, Translator

FORMS: dict[str, Callable[[str], str]] = {
    "As it is": str,
    "Wrapped": lambda text: textwrap.fill(text, 70),
    "Each word's first letter a capital": lambda text: " ".join(w[0].upper() + w[1:] for w in text.split()),
    "By str.title, which also spoils acronyms": str.title,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--quantization")
    parser.add_argument("--lines", type=int)
    args = parser.parse_args()

    translator = Translator.load(args.model, quantization=args.quantization)
    pairs = list(ParallelCorpus.from_files(args.source, args.target))[: args.lines]
    print("| Source | BLEU | Lines with a warning |\n|---|---|---|")
    for name, form in FORMS.items():
        found = translator.search([form(source) for source, _ in pairs])
        texts = [" ".join(one.text.split()) for one in found]
        bleu = sacrebleu.corpus_bleu(texts, [[target for _, target in pairs]]).score
        print(f"| {name} | {bleu:.2f} | {sum(bool(one.warnings) for one in found)} |", flush=True)


if __name__ == "__main__":
    main()
