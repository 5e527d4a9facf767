import json

import tensorflow as tf

from keras_transformer.data.glossaries import read_glossary
from keras_transformer.engines.tensorflow.glossary import TermFinder
from keras_transformer.engines.tensorflow.inflection import Inflector
from keras_transformer.text.glossary import Glossary
from tests.decoding.support import SHORT
from tests.support import command


def test_which_terms_a_sentence_calls_for():
    glossaries = [
        "dog\tHund\r\nhot  dog\tHotdog\nUS\tUSA\nbroken\nday\t\ncafe\u0301\tCafé\n"
        "犬\tHund\n개\tHund\nJo's\tJos",
        "dog\tchien",
    ]
    cases = [
        ("A Dog's hot dog.", 0, ["Hund", "Hotdog"]),
        ("Dogs, hotdog, us, broken day, hot", 0, []),
        ("dog US ca\xadfé", 0, ["Hund", "USA", "Café"]),
        ("\x02dog\x03 \x02dog.org\x03 \x02x.org/dog\x03 \x02hot\x03 dog", 0, ["Hund", "Hotdog"]),
        ("大きな犬が 개가", 0, ["Hund", "Hund"]),
        ("At Jo’s", 0, ["Jos"]),
        ("", 1, []),
        ("hot dog", 1, ["chien"]),
    ]
    sentences, rows, wanted = zip(*cases, strict=True)
    found = TermFinder(Inflector([])).find(
        *map(tf.constant, (sentences, rows, glossaries, [-1] * len(cases)))
    )
    terms, owners = found.targets.numpy(), found.owners.numpy()
    assert [[term.decode() for term in terms[owners == index]] for index in range(len(cases))] == list(wanted)
    for sentence, row, terms in cases:
        found = Glossary(line.split("\t") for line in glossaries[row].split("\n") if "\t" in line).find(
            sentence
        )
        assert [one.term.target for one in found] == terms


def test_a_dictionary_form_matches_its_inflected_forms_and_no_other_word():
    cases = [
        ("en", "item=Eintrag", "Items, ITEMS, item's, itemize", "Items ITEMS item"),
        (
            "en",
            "entry=Eintrag;box=Feld;mouse=Maus;ID=Kennung",
            "entries boxes mice IDs ids",
            "entries boxes mice IDs",
        ),
        ("en", "note=Notiz;not=nicht;new=neu;safe=sicher", "notes, news, saves", "notes"),
        (
            "en",
            "stop=anhalten;copy=kopieren;book=Buch",
            "stopped copied booking books",
            "stopped copied books",
        ),
        ("en", "user setting=Einstellung;settings dialog=Dialog", "user settings", "user settings"),
        (
            "de",
            "Traum=dream;speichern=save;sprechen=talk",
            "Träume gespeichert sprach Trauma",
            "Träume gespeichert sprach",
        ),
        ("de", "roter Hund=red dog", "des roten Hundes", "roten Hundes"),
        ("fr", "journal=log;fermer=close", "journaux fermée journée", "journaux fermée"),
        ("ru", "папка=folder", "в папке, папа", "папке"),
        ("fi", "item=kohde", "items item", "item"),
    ]
    languages, entries, texts, wanted = zip(*cases, strict=True)
    lines = [one.replace("=", "\t").replace(";", "\n") for one in entries]
    inflector = Inflector(languages)
    numbers = list(map(inflector.number, languages))
    found = TermFinder(inflector).find(*map(tf.constant, (texts, list(range(len(cases))), lines, numbers)))
    for row, text in enumerate(texts):
        spans = zip(*(side[found.owners == row].numpy() for side in found[:2]), strict=True)
        assert b" ".join(text.encode()[start:end] for start, end in spans).decode() == wanted[row]
        glossary = Glossary(line.split("\t") for line in lines[row].split("\n")).for_text(text)
        assert (
            " ".join(text[one.start : one.end] for one in glossary.find(text, languages[row])) == wanted[row]
        )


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
        assert dict(read_glossary(tmp_path / name, None, None, **options).terms) == {
            "dog": "Köter",
            "ball": "Kugel",
        }
        assert "The first is 'dog' -> 'Köter'" in capsys.readouterr().err
    flags = "--glossary", tmp_path / "c.csv", "-o", tmp_path / "c.csv"
    assert "is the glossary" in command("translate", "m", *flags, status=1).stderr
