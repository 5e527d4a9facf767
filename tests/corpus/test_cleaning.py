import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.data.cleaning import clean, read_exclusions
from keras_transformer.data.readers.report import Report
from tests.corpus.support import save
from tests.support import DATA, needs_data

pytestmark = pytest.mark.quick


def cleaned(corpus, **exclude):
    report = Report()
    corpus = ParallelCorpus.from_pairs(corpus) if isinstance(corpus, list) else corpus
    return [pair[:2] for pair in clean(corpus.read(report), report, exclude)], report


def test_each_reason_is_counted_with_an_example():
    pairs = [
        ("Yes", "Ja"),
        ("", "Leer"),
        ("word " * 2000, "Wort " * 2000),
        ("No", "Dieser Satz hat mit dem anderen gar nichts zu tun."),
        ("Yes ", "Ja"),
        ("Café", "Kaffee"),
        ("Yes", "Jawohl"),
        ("Blank", " "),
        ("one\r\ntwo", "eins\u2028zwei"),
    ]
    kept, report = cleaned(pairs, held_out=[("Kaffee", "Cafe\u0301")])
    assert kept == [("Yes", "Ja"), ("Yes", "Jawohl"), ("one two", "eins zwei")]
    assert list(report.skipped.values()) == [2, 1, 1, 1, 1]
    assert report.lines()[0] == "Skipped 2: blank on one or both sides. For example, line 2: '' -> 'Leer'"
    assert report.lines()[4] == "Skipped 1: held_out. For example, line 6: 'Café' -> 'Kaffee'"


def test_dense_scripts_are_not_mismatched():
    good = [
        ("The People's Republic of China was founded in that year.", "中华人民共和国于该年成立。"),
        ("A fall into the pit, a gain in your wit.", "吃一堑，长一智。"),
        ("Thank you very much for everything you have done.", "色々ありがとう。"),
        ("I don't know what you are talking about.", "뭔 소리야."),
    ]
    bad = [("Yes.", "中华人民共和国于该年成立，首都设在北京。"), (good[0][0], "是。")]
    assert cleaned(good + bad)[0] == good


@pytest.mark.parametrize(
    ("name", "text", "kept"),
    [
        ("test.en", "Yes, sir\n\nNein\n", [("Go", "Geh")]),
        ("test.txt", "Yes, sir\tJa\nGo\tLos\n", [("No", "Nein"), ("Go", "Geh")]),
        ("test.csv", "de,en\nNein,No\n", [("Yes, sir", "Ja"), ("Go", "Geh")]),
    ],
)
def test_exclusion_files(tmp_path, name, text, kept):
    excluded = read_exclusions(save(tmp_path / name, text), ("en", "de"), None)
    assert cleaned([("Yes, sir", "Ja"), ("No", "Nein"), ("Go", "Geh")], test=excluded)[0] == kept


@needs_data
@pytest.mark.parametrize(
    ("name", "count", "dropped", "first"),
    [
        ("tatoeba-anki-kor/kor.txt", 5749, 0, "Go."),
        # One duplicate, and 31 from a stretch in which the file pairs the wrong sentences.
        ("tico19-tmx/all.en-fr.tmx", 3071, 32, "about how long have these symptoms been going on?"),
    ],
)
def test_real_corpora_need_no_flags_and_keep_their_pairs(name, count, dropped, first):
    corpus = ParallelCorpus.from_file(DATA / name)
    kept, report = cleaned(corpus)
    assert (len(corpus), kept[0][0]) == (count, first)
    assert report.skipped.total() == dropped
