"""Documents and their translations, paired by structure."""

import json

import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.data.readers.report import Report
from keras_transformer.documents.corpora import blocks
from keras_transformer.errors import UserError
from tests.corpus.support import read

pytestmark = pytest.mark.quick

# Each block's Markdown in both languages, and the pair that it gives.
PAGE = [
    ("# Getting started", "# Erste Schritte"),
    (
        "This guide shows how to set up the program on your own computer.",
        "Diese Anleitung zeigt, wie Sie das Programm auf Ihrem Rechner einrichten.",
    ),
    ("Run `setup` and then `start --now`.", "Vor `start --now` kommt `setup`."),
    ("## Questions", "## Fragen"),
    ("- Read the [manual](manual.html) first.", "- Lesen Sie zuerst das [Handbuch](manual.html)."),
    ("- Wait for 15 minutes.", "- Warten Sie 15 Minuten."),
    (
        "If nothing helps, you can always write to us, and we will answer you as soon as we can.",
        "Wenn nichts hilft, können Sie uns immer schreiben, und wir antworten Ihnen so bald wie möglich.",
    ),
]
PAIRS = [
    ("Getting started", "Erste Schritte"),
    PAGE[1],
    ("Run X1 and then X2.", "Vor X2 kommt X1."),
    ("Questions", "Fragen"),
    ("Read the manual first.", "Lesen Sie zuerst das Handbuch."),
    ("Wait for 15 minutes.", "Warten Sie 15 Minuten."),
    PAGE[6],
]
ENGLISH, GERMAN = ([block[side] for block in PAGE] for side in (0, 1))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else "\n\n".join(content) + "\n", encoding="utf-8")
    return path


def paired(folder, source, target, suffix=".md"):
    corpus = ParallelCorpus.from_files(
        write(folder / f"en{suffix}", source), write(folder / f"de{suffix}", target)
    )
    report = Report()
    return [pair[:2] for pair in corpus.read(report)], report


def test_a_page_gives_its_blocks_as_the_model_gets_them(tmp_path):
    assert paired(tmp_path, ENGLISH, GERMAN)[0] == PAIRS
    page = '<html lang="en"><title>{}</title><p>{}<img alt="{}"></p><pre>ls</pre><ul><li>{}</ul>'
    source = page.format("Help", "Press <kbd>F1</kbd> <b>now</b>.", "A key", "Tom &amp; Ann")
    target = page.format("Hilfe", "<b>Jetzt</b> <kbd>F1</kbd> drücken.", "Eine Taste", "Tom und Ann")
    assert paired(tmp_path, source, target, ".html")[0] == [
        *(("Help", "Hilfe"), ("Press X1 now.", "Jetzt X1 drücken.")),
        *(("A key", "Eine Taste"), ("Tom & Ann", "Tom und Ann")),
    ]


@pytest.mark.parametrize("place", range(len(PAGE)))
@pytest.mark.parametrize("drift", ["missing", "extra", "untranslated"])
def test_a_page_that_has_drifted_gives_no_wrong_pair(tmp_path, place, drift):
    changed = {
        "missing": [],
        "extra": ["Diese Übersetzung ist vielleicht nicht mehr auf dem neuesten Stand.", GERMAN[place]],
        "untranslated": [ENGLISH[place]],
    }[drift]
    pairs, report = paired(tmp_path, ENGLISH, [*GERMAN[:place], *changed, *GERMAN[place + 1 :]])
    assert set(pairs) <= set(PAIRS)
    assert len(pairs) >= len(PAIRS) - 3
    from_source = sum(count for reason, count in report.skipped.items() if "of the target" not in reason)
    assert len(pairs) + from_source == len(PAIRS)


@pytest.mark.parametrize(
    ("place", "text"),
    [
        (5, "- Warten Sie 30 Minuten."),
        (2, "Starten Sie `setup`."),
        (6, "If nothing else helps, you can write to us, and we will answer you as soon as possible."),
        (6, "Schreiben Sie uns."),
    ],
)
def test_a_block_that_is_out_of_date_is_left_out(tmp_path, place, text):
    pairs, _ = paired(tmp_path, ENGLISH, [*GERMAN[:place], text, *GERMAN[place + 1 :]])
    assert PAIRS[0] in pairs
    assert set(pairs) <= set(PAIRS)


def test_a_list_that_each_language_sorts_is_left_out(tmp_path):
    source, target = (
        ("Apple", "Cherry", "Pear", "Plum", "Quince", "Raspberry"),
        ("Apfel", "Birne", "Himbeere", "Kirsche", "Pflaume", "Quitte"),
    )
    pairs, _ = paired(
        tmp_path, [*ENGLISH, *(f"- {one}" for one in source)], [*GERMAN, *(f"- {one}" for one in target)]
    )
    assert pairs == PAIRS


def test_a_long_page_is_aligned_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_CELLS", 400)
    pairs = [(f"This is step {number}.", f"Das ist Schritt {number}.") for number in range(100)]
    found, _ = paired(tmp_path, [pair[0] for pair in pairs], [pair[1] for pair in pairs[20:]])
    assert found in (pairs[20:], pairs[21:])  # The first has twenty rivals that differ only in a number.


@pytest.mark.parametrize(
    ("source", "target", "named"),
    [
        ("en/a.md", "de/a.md", ("en", "de")),
        ("docs/a.md", "docs/de/a.mdx", ("docs", "docs/de")),
        ("one/a.md", "two/a.de.md", ("one", "two")),
        ("one/a-en.md", "two/a-de.md", ("one", "two")),
        ("one/a.md", "two/a.md", ("one", "two")),
        ("x/en/a.md", "x/de/a.md", ("*/en", "*/de")),
        ("site/a.md", "site/a.de.md", ("site/*.md", "site/*.de.md")),
        ("site/a.en.md", "site/a.de.md", ("site", "site")),
        ("en/getting-started.md", "de/erste-schritte.md", ("en", "de")),
    ],
)
def test_files_are_paired_however_the_site_names_them(tmp_path, source, target, named):
    write(tmp_path / source, ENGLISH), write(tmp_path / target, GERMAN)
    corpus = ParallelCorpus.from_files(*(tmp_path / name for name in named))
    assert (list(corpus), corpus.languages) == (PAIRS, ("en", "de"))


def test_files_without_a_partner_are_counted_and_not_guessed(tmp_path):
    write(tmp_path / "en/a.md", ENGLISH), write(tmp_path / "de/a.md", GERMAN)
    write(tmp_path / "en/news.md", "We have moved."), write(tmp_path / "de/impressum.md", "Wir haften nicht.")
    report = Report()
    assert [
        pair[:2] for pair in ParallelCorpus.from_files(tmp_path / "en", tmp_path / "de").read(report)
    ] == PAIRS
    assert report.lines() == [
        "Paired 1 file.",
        "Passed over 1 file for having no translation: news.md",
        "Passed over 1 file for having no source: impressum.md",
    ]
    write(tmp_path / "en/pcm/a.md", ENGLISH), write(tmp_path / "de/copy.md", GERMAN)  # pcm is Pidgin
    assert list(ParallelCorpus.from_files(tmp_path / "en", tmp_path / "de")) == PAIRS
    with pytest.raises(UserError, match="has a translation in"):
        ParallelCorpus.from_files(tmp_path / "en/n*", tmp_path / "de/i*")


def test_one_folder_gives_the_translations_that_its_paths_name(tmp_path):
    write(tmp_path / "a.md", ENGLISH), write(tmp_path / "de/a.md", GERMAN)
    write(tmp_path / "it/how-to.md", "Ask the help desk.")
    assert read(tmp_path) == PAIRS
    write(tmp_path / "a.fr.md", "# Premiers pas")
    assert [one.languages for one in ParallelCorpus.all_from_file(tmp_path)] == [("en", "fr"), ("en", "de")]
    assert read(tmp_path, languages=("de", "en"))[0] == PAIRS[0][::-1]


def test_messages_are_paired_by_key_and_cues_by_time(tmp_path):
    source = {"file": {"open": "Open {name}", "new": "New file"}, "tips": ["Save often.", "Take a rest."]}
    target = {"tips": ["Machen Sie Pause."], "file": {"old": "Alte Datei", "open": "{name} öffnen"}}
    pairs, report = paired(tmp_path, json.dumps(source), json.dumps(target), ".json")
    assert (pairs, report.skipped.total()) == ([("Open {name}", "{name} öffnen")], 4)

    def cues(*texts):
        return [f"1\n00:00:0{second},000 --> 00:00:0{second},900\n{text}" for second, text in texts]

    source = cues((1, "Good morning."), (3, "Who is there?"), (5, "Come in."))
    target = cues((1, "Guten Morgen."), (4, "Ein Hund bellt."), (5, "Herein."))
    assert paired(tmp_path, source, target, ".srt")[0] == [
        ("Good morning.", "Guten Morgen."),
        ("Come in.", "Herein."),
    ]


def test_globs_of_lines_are_one_corpus(tmp_path):
    for name, text in {"a.en": "Yes\n", "a.de": "Ja\n", "b.en": "No\n", "b.de": "Nein\n"}.items():
        write(tmp_path / name, text)
    corpus = ParallelCorpus.from_files(tmp_path / "*.en", tmp_path / "*.de")
    assert (list(corpus), corpus.languages) == ([("Yes", "Ja"), ("No", "Nein")], ("en", "de"))


def test_a_language_takes_in_each_of_its_regions_but_no_other_script(tmp_path):
    texts = {"en": "Close", "de-CH": "Schliessen", "de-DE": "Schließen", "zh-CN": "关闭", "zh-TW": "關閉"}
    for name, text in texts.items():
        write(tmp_path / f"{name}.json", json.dumps({"close": text}))
    for wanted, names in {"de": ["de-CH", "de-DE"], "de-DE": ["de-DE"], "zh": ["zh-CN"]}.items():
        assert read(tmp_path, languages=("en", wanted)) == [("Close", texts[name]) for name in names]


def test_a_code_after_a_hyphen_is_a_language_if_the_texts_show_that(tmp_path):
    write(tmp_path / "README.md", ENGLISH), write(tmp_path / "README-de.md", GERMAN)
    write(tmp_path / "user.md", ENGLISH), write(tmp_path / "user-id.md", ENGLISH[1:])
    assert (read(tmp_path), ParallelCorpus.from_file(tmp_path).languages) == (PAIRS, ("en", "de"))


def test_the_wrong_folders_are_refused(tmp_path):
    for language, text in {"cs": "# Začínáme", "en": ENGLISH, "de": GERMAN}.items():
        write(tmp_path / language / "a.md", text)
    with pytest.raises(UserError, match="holds several languages: cs, en"):
        ParallelCorpus.from_files(tmp_path, tmp_path / "de")
    assert list(ParallelCorpus.from_files(tmp_path, tmp_path / "de", languages=("en", "de"))) == PAIRS
    with pytest.raises(UserError, match="Swap the two"):
        ParallelCorpus.from_files(tmp_path / "de", tmp_path / "en", languages=("en", "de"))


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("app.po", 'msgid "Yes"\nmsgstr "{}"\n', "has both languages"),
        ("strings.xml", '<resources>\n<string name="yes">{}</string>\n</resources>\n', "Export the messages"),
        ("app.properties", "yes={}\n", "Export the messages"),
    ],
)
def test_catalogues_of_equally_many_lines_are_no_parallel_text(tmp_path, name, text, advice):
    write(tmp_path / "en" / name, text.format("Yes")), write(tmp_path / "de" / name, text.format("Ja"))
    with pytest.raises(UserError, match=advice):
        ParallelCorpus.from_files(tmp_path / "en" / name, tmp_path / "de" / name)
