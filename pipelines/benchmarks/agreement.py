"""On how many lines another engine's greedy translation is the same as our TensorFlow engine's.

python pipelines/benchmarks/agreement.py MODEL test.en --transformers google-t5/t5-small --every 10
python pipelines/benchmarks/agreement.py MODEL test.en --ctranslate2 models/ct2/1
python pipelines/benchmarks/agreement.py MODEL test.en --onnx

Our ONNX engine is compared with the model's own search settings, not greedily.
"""

import argparse
import gzip
from pathlib import Path

from keras_transformer import Translator
from keras_transformer.languages.directions import stored_directions

LONGEST = 200


def by_transformers(name: str, texts: list[str]) -> list[str]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    found = []
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, return_tensors="pt")
        ids = model.generate(**batch, num_beams=1, max_new_tokens=LONGEST)
        found += tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return found


def by_ctranslate2(folder: str, texts: list[str]) -> list[str]:
    import ctranslate2
    from sentencepiece import SentencePieceProcessor

    source, target = (SentencePieceProcessor(f"{folder}/{side}.spm") for side in ("source", "target"))
    found = ctranslate2.Translator(folder).translate_batch(
        source.encode(texts, out_type=str), beam_size=1, max_batch_size=32, max_decoding_length=LONGEST
    )
    return [target.decode(one.hypotheses[0]) for one in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every N-th line")
    engine = parser.add_mutually_exclusive_group(required=True)
    engine.add_argument("--transformers", metavar="NAME")
    engine.add_argument("--ctranslate2", metavar="FOLDER")
    engine.add_argument("--onnx", action="store_true")
    args = parser.parse_args()
    with (gzip.open if args.text.suffix == ".gz" else open)(args.text, "rt", encoding="utf-8") as file:
        texts = sorted([line.strip() for line in file][:: args.every], key=len)

    if args.onnx:
        ours, theirs = (
            Translator.load(args.model, engine=one).translate(texts) for one in ("tensorflow", "onnx")
        )
    else:
        ours = Translator.load(args.model).translate(
            texts, beam_size=1, max_length=LONGEST, split=False, protect=False
        )
        prefix = stored_directions(args.model).default.prompt.prefix
        other = by_transformers if args.transformers else by_ctranslate2
        theirs = other(args.transformers or args.ctranslate2, [prefix + text for text in texts])
    different = [(one, two) for one, two in zip(ours, theirs, strict=True) if one != two.strip()]
    for one, two in different:
        print(f"ours:   {one}\ntheirs: {two}\n")
    print(f"The same on {len(texts) - len(different):,} of {len(texts):,} lines.")


if __name__ == "__main__":
    main()
