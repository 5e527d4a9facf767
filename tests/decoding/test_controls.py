import json
import math
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from keras_transformer import Translator
from keras_transformer.data.selection import read_glossary
from keras_transformer.engines.tensorflow.text import match_glossary
from keras_transformer.inference.base import RunOptions
from tests.decoding.test_translator import SHORT, log_probs
from tests.model.support import small_model
from tests.support import command, lines


def test_which_terms_a_sentence_calls_for():
    glossaries = [
        "dog\tHund\r\nhot  dog\tHotdog\nUS\tUSA\nbroken\nday\t\ncafé\tCafé\n犬\tHund\n개\tHund\nJo's\tJos",
        "dog\tchien",
    ]
    cases = [
        ("A Dog's hot dog.", 0, ["Hund", "Hotdog"]),
        ("Dogs, hotdog, us, broken day, hot", 0, []),
        ("dog US cafe\u0301", 0, ["Hund", "USA", "Café"]),
        ("大きな犬が 개가", 0, ["Hund", "Hund"]),
        ("At Jo’s", 0, ["Jos"]),
        ("", 1, []),
        ("hot dog", 1, ["chien"]),
    ]
    sentences, rows, wanted = zip(*cases, strict=True)
    terms, owners = (
        part.numpy() for part in match_glossary(*map(tf.constant, (sentences, rows, glossaries)))
    )
    assert [[term.decode() for term in terms[owners == index]] for index in range(len(cases))] == list(wanted)


def test_terms_appear_where_their_source_does_and_nowhere_else(translator):
    texts = [SHORT, "The village has ten inhabitants.", f"The village has ten inhabitants. {SHORT}"]
    plain = translator.translate(texts)
    found = translator.search(texts, glossary={"birds": "Katzen", "counted": "counted"}, beam_size=1)
    assert "Katzen" in found[0].text
    assert "counted" in found[0].text
    assert [one.text for one in found[1:]] == [plain[1], f"{plain[1]} {found[0].text}"]
    assert translator.translate([SHORT], glossary={"birds": "Vögel"}) == plain[:1]
    assert translator.search([SHORT], glossary={"birds": "q z " * 30})[0].truncated


def test_a_prefix_is_kept_and_completed_from_any_letter(translator):
    whole = translator.translate([SHORT])[0]
    prefixes = [whole[:count] for count in range(len(whole) + 1)] + ["Wir haben", "🦘 "]
    found = translator.translate([SHORT] * len(prefixes), target_prefix=prefixes)
    assert all(text.startswith(prefix) for text, prefix in zip(found, prefixes, strict=True))
    assert {text for text, prefix in zip(found, prefixes[:-2], strict=False) if prefix.endswith(" ")} == {
        whole
    }
    assert translator.search([SHORT], target_prefix=whole, max_length=2)[0].truncated


def test_blocking_ngrams_equals_greedy_decoding_that_skips_them(translator):
    looping = Translator(small_model(vocab_size=400), translator.tokenizer, beam_size=1)
    never = translator.tokenizer.never_written(400)
    for size in (1, 3):
        ids = []
        while len(ids) < 12:
            seen = {tuple(ids[start : start + size]) for start in range(len(ids))}
            ranked = np.argsort(-log_probs(looping, SHORT, ids)[-1])
            ids.append(next(int(t) for t in ranked if not never[t] and (*ids, t)[-size:] not in seen))
        wanted = translator.tokenizer.decode([ids])[0].strip()
        assert looping.translate([SHORT], no_repeat_ngram=size, max_length=12) == [wanted]
    assert looping.translate([SHORT], max_length=12) != [wanted]


def test_words_have_confidences_and_point_into_the_users_own_string(translator):
    text = "  The village has twenty-one inhabitants.\n\nCafe\u0301 🦘.\nShe has counted two birds."
    found = translator.search([text], align=True)[0]
    pairs = [(found.text[w.start : w.end], text[w.source_start : w.source_end]) for w in found.words]
    assert "".join(word for word, _ in pairs) == "".join(found.text.split())
    assert all(source and source == source.strip() for _, source in pairs)
    assert ("zwei", "two") in pairs[-6:]

    best = translator.search([SHORT], align=True)[0]
    ids = translator.tokenizer.encode([best.text])[0]
    wanted = log_probs(translator, SHORT, ids)[np.arange(len(ids)), ids].sum()
    assert sum(math.log(word.confidence) for word in best.words) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, -1, -1.0), (0.5, 4, 1.0), (0.3, 0, 0.3)])
def test_samples_follow_the_models_distribution(translator, temperature, top_k, top_p):
    tokenizer, count = translator.tokenizer, 3000
    one_piece = Translator(small_model(vocab_size=400, positions="learned", max_positions=2), tokenizer)
    word = next(piece for piece in tokenizer.pieces[260:] if piece.startswith(b" ")).decode().strip()
    odds = np.exp(log_probs(one_piece, word, [])[0] / temperature)
    odds[
        tokenizer.never_written(400)
        | [not piece.decode(errors="replace").strip() for piece in tokenizer.pieces]
    ] = 0
    order = np.argsort(-odds)[: top_k if top_k > 0 else None]
    if top_p > 0:
        order = order[np.cumsum(odds[order]) - odds[order] < top_p * odds[order].sum()]
    wanted = Counter()
    for piece in order:
        wanted[tokenizer.decode([[piece]])[0].strip()] += odds[piece] / odds[order].sum()

    options = {
        "text": word.encode(),
        "temperature": np.float32(temperature),
        "top_k": np.int32(top_k),
        "top_p": np.float32(top_p),
    }
    inputs = {
        **{name: np.full(count, value) for name, value in options.items()},
        "seed": np.arange(count, dtype="int32"),
    }
    found = Counter(
        text.decode() for text in one_piece.runner.run("sample", inputs, RunOptions())["translation"]
    )
    assert all(wanted[text] > 0 for text in found)
    for text, share in wanted.most_common(5):
        assert found[text] / count == pytest.approx(share, abs=4 * math.sqrt(share / count))


def test_a_sample_depends_on_its_text_and_seed_alone(translator, trained):
    texts = lines(trained / "test.en")[:30]

    def drawn(texts, **options):
        return [one.text for one in translator.sample(texts, **options)]

    assert drawn(texts, seed=1) == drawn(texts[::-1], seed=1)[::-1] != drawn(texts, seed=2)
    assert drawn(texts, top_k=1) == drawn(texts, temperature=0) == translator.translate(texts, beam_size=1)


def test_the_command_takes_a_termbase_as_it_was_saved(trained, tmp_path):
    (tmp_path / "terms.csv").write_text("German;English\r\nKatzen;birds\r\n", encoding="utf-16")
    flags = "--glossary", tmp_path / "terms.csv", "--align", "--target-prefix", "Sie"
    found = json.loads(command("translate", trained / "model", *flags, stdin=SHORT).stdout)
    assert found["translation"].startswith("Sie")
    assert "Katzen" in found["translation"]
    assert found["words"][0]["end"] == 3
    assert "top_p is 2.0" in command("translate", "m", "--sample", "--top-p", 2, status=1).stderr


def test_a_glossary_file_says_how_it_was_read_and_is_never_overwritten(tmp_path, capsys):
    for name, text, options in [
        ("a.json", '{"dog": "Köter", "ball": "Kugel"}', {}),
        ("b.csv", "id,term,translation\n1,dog,Köter\n2,ball,Kugel\n", {"columns": ("term", "translation")}),
        ("c.csv", "de,en\nKöter,dog\nKugel,ball\n", {"languages": ("en", "de")}),
    ]:
        (tmp_path / name).write_text(text, encoding="utf-8")
        assert read_glossary(tmp_path / name, None, None, **options) == {"dog": "Köter", "ball": "Kugel"}
        assert "The first is 'dog' -> 'Köter'" in capsys.readouterr().err
    flags = "--glossary", tmp_path / "c.csv", "-o", tmp_path / "c.csv"
    assert "is the glossary" in command("translate", "m", *flags, status=1).stderr
