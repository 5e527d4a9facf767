"""How often the terms of a real term list are used, and what they do to BLEU.

    python pipelines/benchmarks/glossary.py MODEL iate.581.en iate.581.de iate.581.terms.jsonl

The sets are those of Dinu et al. (2019): sentences of newstest2017, each with a JSON list of its terms, as
[source, target] in their dictionary forms. A term is used "in some form" if the translation has each of its
words less the last two letters, and at least four. That test shares nothing with the engine's own.
"""

import argparse
import json
import time
from pathlib import Path

import sacrebleu

from keras_transformer import Translator
from keras_transformer.inference.requests import Request
from keras_transformer.inference.translating import translate
from keras_transformer.text.glossary import Glossary

UMLAUTS = str.maketrans("äöü", "aou")


def in_some_form(term: str, text: str) -> bool:
    words, text = term.lower().translate(UMLAUTS).split(), text.lower().translate(UMLAUTS)
    return all(word[: max(len(word) - 2, 4)] in text for word in words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs=3, type=Path, help="the sources, the references and the terms")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--show", action="store_true", help="print the translations that lack a term")
    args = parser.parse_args()
    translator = Translator.load(args.model, quantization=args.quantization, threads=args.threads)
    sources, references, lines = (path.read_text(encoding="utf-8").splitlines() for path in args.files)
    glossaries = [dict(json.loads(line)) for line in lines]

    outputs, direction = {"The references": references}, translator.engine.directions.default
    for name, given in {"Without terms": [{}] * len(sources), "With terms": glossaries}.items():
        start, rows = time.process_time(), zip(sources, given, strict=True)
        # `search` takes one glossary for all texts, and a call for each text would be far slower.
        requests = [Request(source, direction, glossary=Glossary(own.items())) for source, own in rows]
        outputs[name] = [found.text for found in translate(translator.engine, requests)]
        print(f"{name}: {time.process_time() - start:.0f} s of processor time")
    for name, texts in outputs.items():
        pairs = [(term, text) for text, own in zip(texts, glossaries, strict=True) for term in own.values()]
        used, exact = sum(in_some_form(*pair) for pair in pairs), sum(term in text for term, text in pairs)
        print(
            f"{name}: of {len(pairs):,} terms, {used / len(pairs):.1%} are used in some form and "
            f"{exact / len(pairs):.1%} as given. BLEU {sacrebleu.corpus_bleu(texts, [references]).score:.2f}"
        )
    for term, text in pairs if args.show else ():
        if not in_some_form(term, text):
            print(f"{term}: {text}")


if __name__ == "__main__":
    main()
