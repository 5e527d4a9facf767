"""Training, `evaluate` and `translate` give the model the same text."""

import json

import pytest

from keras_transformer import ParallelCorpus, Tokenizer, Translator
from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.data.sentence_pairs import sentence_pairs
from keras_transformer.documents.corpora.model_text import in_usual_case, scored_pairs, training_pairs
from keras_transformer.documents.formats.gettext import PoDocument
from keras_transformer.documents.formats.plurals import gettext_rule
from keras_transformer.documents.markup.translating import translate_marked
from keras_transformer.engines.cpu.searcher import Searcher
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.preparation import read_and_clean
from tests.corpus.support import TEXT_FORMATS, save
from tests.support import command, lines, write_pairs

pytestmark = pytest.mark.quick

MESSAGES = {
    ("_Open the file", "Die Datei ö_ffnen"): [("Open the file", "Die Datei öffnen")],
    ("E&xit now", "Jetzt &beenden"): [("Exit now", "Jetzt beenden")],
    ("~Save", "保存(~S)"): [("Save", "保存")],
    ("Fetch all", "Alles n_eu laden"): [("Fetch all", "Alles neu laden")],
    ("Invalid file_name", "Ungültiger file_name"): [("Invalid X1", "Ungültiger X1")],
    ('Click <a href="x.html">here</a>', 'Hier <a href="y.html">klicken</a>'): [
        ("Click here", "Hier klicken")
    ],
    ("Tom&#39;s <b>dog</b>", "Toms <b>Hund</b> &amp; Co"): [("Tom's dog", "Toms Hund & Co")],
    ("Move %s to %s", "Nach %2$s kommt %1$s"): [("Move X1 to X2", "Nach X2 kommt X1")],
    ("{user} left {room}", "{room} verlor {user}"): [("X1 left X2", "X2 verlor X1")],
    ("Call <code>ls</code> with <file>", "Starte <code>ls</code> mit <Datei>"): [
        ("Call X1 with X2", "Starte X1 mit X2")
    ],
    ("Cannot read %s. See notes.txt for %d hints.", "Kann %s nicht lesen. %d Tipps hat notes.txt."): [
        ("Cannot read X1.", "Kann X1 nicht lesen."),
        ("See X1 for X2 hints.", "X2 Tipps hat X1."),
    ],
    ("<p>First part</p><p>Second part</p>", "<p>Erster Teil</p><p>Zweiter Teil</p>"): [
        ("First part", "Erster Teil"),
        ("Second part", "Zweiter Teil"),
    ],
    ("%s: %d", "%s : %d"): [],
    ("Saved %s", "Gespeichert"): [],
}
PROSE = [
    ("AT&T and R&D say a < b > c.", "AT&T und F&E sagen a < b > c."),
    ("Use snake_case, or _stress_ it.", "Nimm snake_case oder _betone_ es."),
    ("It is 50%off at www.shop.com for US$5.", "Es gibt 50% bei www.shop.com für US$5."),
    ("- Wait  here ~5 minutes [sic].", "- Warte  hier ~5 Minuten [sic]."),
    ("It rains. We stay in.", "Es regnet. Wir bleiben hier."),
    ("Write to help@example.com.", "Schreib an help@example.com."),
]


def trained_on(corpus, report=None):
    return [pair[:2] for pair in training_pairs(corpus, report or Report())]


def catalogue(folder, pairs, name="de.po"):
    return save(folder / name, TEXT_FORMATS["messages.po"](pairs, ("en", "de")))


def test_a_catalogue_and_plain_lines_lose_their_markup_alike(tmp_path):
    wanted, report = [pair for own in MESSAGES.values() for pair in own], Report()
    assert trained_on(ParallelCorpus.from_file(catalogue(tmp_path, MESSAGES))) == wanted
    assert trained_on(ParallelCorpus.from_pairs(list(MESSAGES)), report) == wanted
    assert sorted(report.skipped.values()) == [1, 1]


def test_training_has_the_very_sentences_that_the_engine_searches(trained, tmp_path, monkeypatch):
    # Only its translation shows that file_name has no access key.
    usable = [pair for pair, own in MESSAGES.items() if own and "file_name" not in pair[0]]
    usable += [("A <b>long</b> line that is\nwrapped.\nDone", "Eine lange Zeile, die\numbricht.\nFertig")]
    searched, prepare = [], Searcher.prepare
    monkeypatch.setattr(
        Searcher, "prepare", lambda self, given, *more: searched.append(given) or prepare(self, given, *more)
    )
    template = catalogue(tmp_path, [(source, "") for source, _ in usable], "template.po").read_text()
    translator = Translator.load(trained / "model")
    translate_marked(
        PoDocument(template, "template.po", ("en", "de")).segments,
        lambda texts, align: translator.search(texts, protect=True, align=align),
    )
    sources = {source for source, _ in trained_on(ParallelCorpus.from_file(catalogue(tmp_path, usable)))}
    assert len(sources) == 15
    assert sources <= {text.strip() for text in searched}


def test_title_case_is_learnt_as_the_engine_gives_it():
    tokenizer = Tokenizer.train(["open the new file", "Open the file", "NULL"] * 20, 300)
    pairs = [Pair("Open The New File", "Die Neue Datei", 1), Pair("do NOT open", "NICHT öffnen", 2)]
    assert list(in_usual_case(pairs, tokenizer)) == [Pair("Open the new file", "Die Neue Datei", 1), pairs[1]]


def test_batches_for_fit_have_the_same_text_if_the_languages_are_known():
    tokenizer = Tokenizer.train(["Open the file", "Die Datei öffnen"] * 20, 300)
    for languages, wanted in (("en", "de"), "Open the file"), (None, "_Open the file"):
        corpus = ParallelCorpus.from_pairs([("_Open the file", "Die Datei ö_ffnen")], languages=languages)
        assert corpus.batches(tokenizer).unprompted_source == wanted


def test_a_plural_in_icu_syntax_gives_its_branches(tmp_path):
    pair = "{n, plural, one {# file} other {# files}}", "{n, plural, one {# Datei} other {# Dateien}}"
    corpus = ParallelCorpus.from_file(catalogue(tmp_path, [pair]))
    assert trained_on(corpus) == [("1 file", "1 Datei"), ("2 files", "2 Dateien")]


def test_icu_branches_are_paired_by_their_category(tmp_path):
    source = "{n, plural, one {# file} other {# files}}"
    target = "{n, plural, many {# plików} few {# pliki} one {# plik} other {# pliku}}"
    assert trained_on(ParallelCorpus.from_pairs([(source, target), ("%s", "%s")], languages=("en", "pl")))[
        :3
    ] == [*(("1 file", "1 plik"), ("2 files", "2 pliki"), ("5 files", "5 plików"))]


def plurals(path, language, sources, targets):
    header = f'msgid ""\nmsgstr "Language: {language}\\nPlural-Forms: {gettext_rule(language)}\\n"\n\n'
    forms = "".join(f'msgstr[{form}] "{text}"\n' for form, text in enumerate(targets))
    return save(path, header + 'msgid "{}"\nmsgid_plural "{}"\n'.format(*sources) + forms)


@pytest.mark.parametrize(
    ("language", "sources", "targets", "wanted"),
    [
        (
            "pl",
            ("%s has %d file", "%s has %d files"),
            [f"%2$d {word} ma %1$s" for word in ("plik", "pliki", "plików")],
            ["1 plik ma X1", "2 pliki ma X1", "5 plików ma X1"],
        ),
        (
            "ru",
            ("One file", "%d files"),
            ["%d файл", "%d файла", "%d файлов"],
            ["21 файл", "2 файла", "5 файлов"],
        ),
        ("de", ("One file", "%d files"), ["Eine Datei", "%d Dateien"], ["Eine Datei", "2 Dateien"]),
    ],
)
def test_a_plural_form_is_learnt_with_the_number_that_translate_gives(
    tmp_path, language, sources, targets, wanted
):
    template = plurals(tmp_path / "new.po", language, sources, [""] * len(targets)).read_text()
    asked = []

    def translate(texts, align):
        asked.extend(texts)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        translate_marked(PoDocument(template, "new.po", ("en", language)).segments, translate)
    corpus = ParallelCorpus.from_file(plurals(tmp_path / "old.po", language, sources, targets))
    assert trained_on(corpus) == list(zip(asked, wanted, strict=True))


def test_a_plural_form_that_is_excluded_or_loses_its_number_is_not_learnt(tmp_path):
    path = plurals(tmp_path / "pl.po", "pl", ("%d file", "%d files"), ["plik", "%d pliki", "%d plików"])
    inputs = Inputs([ParallelCorpus.from_file(path)], exclude=[save(tmp_path / "secret.txt", "%d pliki\n")])
    [spool] = read_and_clean(inputs, 0, tmp_path).corpora.values()
    assert [pair[:2] for pair in spool.drain()] == [("5 files", "5 plików")]


def test_prose_stays_as_it_is_even_before_messages():
    corpus = ParallelCorpus.from_pairs(PROSE)
    assert trained_on(corpus) == PROSE
    assert [(*one[:2], one.is_whole) for one in scored_pairs(corpus, Report())] == [(*p, True) for p in PROSE]
    joined = trained_on(ParallelCorpus.from_pairs((PROSE * 400)[:2000] + list(MESSAGES)))
    assert joined[:6] == PROSE
    assert joined[2000] == ("Open the file", "Die Datei öffnen")


def test_paragraphs_are_cut_for_training_and_left_to_the_engine_in_a_test():
    pairs = [
        ("It rains. We stay in.", "Es regnet. Wir bleiben hier."),
        ("Ask Dr. Smith today. She knows.", "Frag heute Dr. Smith. Sie weiß es."),
    ]
    corpus = ParallelCorpus.from_pairs(pairs, languages=("en", "de"))
    assert [source for source, _ in trained_on(corpus)] == [
        *("It rains.", "We stay in.", "Ask Dr. Smith today.", "She knows.")
    ]
    assert [(*one[:2], one.is_whole) for one in scored_pairs(corpus, Report())] == [
        (*p, False) for p in pairs
    ]


@pytest.mark.parametrize(
    "pair",
    [
        ("It rains. We stay in. Good.", "Es regnet, wir bleiben hier. Gut."),
        ("We have 5 cats here. They all eat well.", "Sie fressen alle sehr gut. Wir haben 5 Katzen."),
        (
            "It rains. We stay in, and read all the books that we have bought during the last year.",
            "Es regnet, und wir bleiben hier und lesen alle Bücher aus dem letzten Jahr. Die sind gekauft.",
        ),
    ],
)
def test_a_paragraph_stays_whole_unless_its_sentences_correspond(pair):
    assert sentence_pairs(*pair, ("en", "de")) == [pair]


def test_what_is_excluded_stays_out_without_its_markup_too(tmp_path):
    corpus = ParallelCorpus.from_pairs(list(MESSAGES))
    valid = ParallelCorpus.from_pairs([("Move %s to %s", "Nach %2$s kommt %1$s")])
    inputs = Inputs([corpus], None, [valid], exclude=[save(tmp_path / "secret.txt", "_Open the file\n")])
    cleaned = read_and_clean(inputs, 0, tmp_path)
    [kept] = ([pair.source for pair in spool.drain()] for spool in cleaned.corpora.values())
    assert "Exit now" in kept
    assert not {"Open the file", "Move X1 to X2"} & set(kept)
    assert cleaned.validation.all_pairs() == [("Move X1 to X2", "Nach X2 kommt X1")]


def test_a_run_of_an_earlier_release_keeps_its_markup(tmp_path):
    cleaned = read_and_clean(Inputs([ParallelCorpus.from_pairs(list(MESSAGES))]), 0, tmp_path, version=1)
    assert [[pair[:2] for pair in spool.drain()] for spool in cleaned.corpora.values()] == [list(MESSAGES)]


def test_markup_does_not_change_a_score_or_let_a_memory_give_the_answer(trained, tmp_path):
    pairs = list(zip(lines(trained / "test.en"), lines(trained / "test.de"), strict=True))[:20]
    marked = [(f"<b>{source}</b>", f"<b>{target}</b>") for source, target in pairs]

    def scores(name, own, *more):
        corpus = write_pairs(tmp_path / name, own)
        return json.loads(command("evaluate", trained / "model", *corpus, "--json", *more).stdout)

    assert scores("marked", marked) == scores("plain", pairs)
    memory = catalogue(tmp_path, marked[:1])
    assert scores("own", marked[:1], "--memory", memory)["matches"] == {"exact": 0, "near": 0}
