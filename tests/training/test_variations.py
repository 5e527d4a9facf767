"""A share of the pairs is seen in capitals, without a full stop, or with something to copy."""

import json
import re
from collections import Counter
from random import Random

import pytest

from keras_transformer import ParallelCorpus, Tokenizer
from keras_transformer.data.batching import Batches
from keras_transformer.data.encoded import Encoding, encode_temporarily
from keras_transformer.data.generated import generated_pairs
from keras_transformer.data.variations import Variations
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import TaskPrompt
from keras_transformer.training.vocabulary_extension import with_marks
from tests.training.test_batches import texts, unpacked

PAIRS = generated_pairs(600)
COPIED = re.compile(r"\b[XYZ]\d\b|\S*[a-z]\.(?:com|org|net|de|io)\b(?:/[a-z]+)?|\d+")


def made_up(count):
    """Word for word, in reverse order, so that the right alignment is known."""
    rng = Random(0)
    rows = [rng.sample(range(100), 5) for _ in range(count)]
    names = ["".join(letters) for letters in zip("abcdefghij" * 10, sorted("klmnopqrst" * 10), strict=True)]
    return [
        (" ".join(names[n] for n in row) + ".", " ".join(f"ü{names[n]}" for n in row[::-1]) + ".")
        for row in rows
    ]


def test_both_sides_change_alike_and_a_copy_stands_where_the_translation_stood():
    pairs, rng, kinds = made_up(1000), Random(0), Counter()
    variations = Variations(pairs)
    for pair in pairs:
        source, target = variations.vary(pair, rng)
        if (source, target) == (pair[0].upper(), pair[1].upper()):
            kinds["capitals"] += 1
        elif (source + ".", target + ".") == pair:
            kinds["unpunctuated"] += 1
        else:
            words = zip(source[:-1].split(), target[:-1].split()[::-1], strict=True)
            copies = [word for word, translation in words if translation != f"ü{word}"]
            assert copies == COPIED.findall(source) == COPIED.findall(target)[::-1]
            kind = "number" if copies[0].isdecimal() else "address" if "." in copies[0] else "stand-ins"
            assert kind != "stand-ins" or copies == sorted(set(copies))
            kinds[kind] += 1
    assert len(kinds) == 5
    assert min(kinds.values()) > 70


@pytest.mark.parametrize(
    ("pair", "wanted"),
    [
        (("Is it?", "C'est ça ?"), ("Is it", "C'est ça")),
        (("Yes.", "はい。"), ("Yes", "はい")),
        (("Yes.", "Ja"), None),
        (("Well...", "Nun..."), None),
        (("!", "!"), None),
    ],
)
def test_final_punctuation_goes_from_both_sides_or_from_neither(pair, wanted):
    variations, rng = Variations([pair]), Random(0)
    shorter = {one for _ in range(60) if len("".join(one := variations.vary(pair, rng))) < len("".join(pair))}
    assert shorter == ({wanted} if wanted else set())


def varied_batches(encoding, seed=0, share=0.25):
    corpus = encode_temporarily(ParallelCorpus.from_pairs(PAIRS), encoding)
    batches = Batches([corpus], 512, seed, marked=encoding.prompt.target_mark is not None)
    batches.vary(share, [encoding])
    return batches


@pytest.fixture(scope="module")
def tokenizer():
    return with_marks(Tokenizer.train(PAIRS, 397), ["<a>", "<b>", "<c>"])


def test_varied_rows_follow_from_seed_and_number_and_no_real_pair_is_lost(tokenizer):
    encoding = Encoding(tokenizer, tokenizer, 256)
    batches, again, other = (varied_batches(encoding, seed) for seed in (0, 0, 1))
    count = len(batches) * 4 // 3 + 1
    seen = [texts(tokenizer, batches.batch(number)) for number in range(count)]
    assert [texts(tokenizer, again.batch(number)) for number in range(count)[::-1]] == seen[::-1]
    shares = [pair for part in range(3) for pair in texts(tokenizer, again.batch(5, part, 3))]
    assert Counter(shares) == Counter(seen[5])
    every = [pair for batch in seen for pair in batch]
    assert set(every) >= set(PAIRS)
    varied = set(every) - set(PAIRS)
    assert 0.12 < len(varied) / len(every) < 0.25
    assert (
        len(varied & {one for n in range(count) for one in texts(tokenizer, other.batch(n))})
        < len(varied) / 4
    )


def test_a_varied_pair_keeps_its_prefix_and_marks_and_the_length_limit(tokenizer):
    encoding = Encoding(tokenizer, tokenizer, 60, TaskPrompt("to German: ", 397, 398), tag=399)
    batches, lead = varied_batches(encoding, share=0.9), [399, 397, *tokenizer.encode(["to German:"])[0]]
    pairs = [pair for number in range(20) for pair in unpacked(batches.batch(number))]
    for source, shifted, target, _ in pairs:
        assert source[: len(lead)].tolist() == lead
        assert shifted[:2].tolist() == [2, 398]
        assert max(len(source), len(target)) <= 60
    assert any(tokenizer.decode([target])[0].isupper() for _, _, target, _ in pairs)


def test_only_a_model_with_languages_sees_variations(train, tmp_path, monkeypatch):
    shares, vary = [], Batches.vary
    monkeypatch.setattr(
        Batches, "vary", lambda self, share, rest: shares.append(share) or vary(self, share, rest)
    )
    (path := tmp_path / "pairs.jsonl").write_text(
        "".join(json.dumps({"source": source, "target": target}) + "\n" for source, target in PAIRS)
    )
    train("--corpus", path, "--steps", 1, holdout=0, out="without")
    assert shares == []
    train("--corpus", path, "--steps", 1, "--languages", "en", "de", holdout=0)
    assert shares == [0.05]
    with pytest.raises(UserError, match="augment varies text in a human language"):
        train("--corpus", path, "--steps", 1, augment=0.1, out="refused")
