"""A second run is an update: pages, folders, plain text and the record."""

import json
import stat
from pathlib import Path

import docx
import pytest

from keras_transformer.documents.updates.record import recording
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions
from tests.documents.updating import edit, read, write

pytestmark = pytest.mark.quick

PAGE = "# The title\n\nThe first paragraph,\nwhich is wrapped.\n\nA second one follows.\n\nAnd that is all.\n"
RUN = ("a.md", "-o", "de.md")


def names():
    return sorted(path.name for path in Path().iterdir())


def body():
    """The output, without the anchors of its headings."""
    return Path("de.md").read_text().split("\n", 1)[1]


@pytest.fixture
def edited(runs):
    write({"a.md": PAGE})
    runs(*RUN)
    edit("de.md", "A SECOND ONE FOLLOWS.", "Ein *zweiter* folgt.")
    return runs


def test_only_the_changed_paragraph_is_translated_and_an_edit_is_kept(edited):
    edit("a.md", "And that is all.", "And that is nearly all.")
    assert "review" not in edited(*RUN, "--strict").stderr
    assert edited.asked == ["And that is nearly all."]
    assert (
        body()
        == "\nTHE FIRST PARAGRAPH, WHICH IS WRAPPED.\n\nEin *zweiter* folgt.\n\nAND THAT IS NEARLY ALL.\n"
    )
    assert names() == [".de.md.keras-transformer", "a.md", "de.md"]


def test_a_run_with_nothing_to_do_writes_nothing(edited):
    edited(*RUN)
    stamps = [path.stat().st_mtime_ns for path in sorted(Path().iterdir())]
    assert "is up to date" in edited(*RUN).stderr
    assert [path.stat().st_mtime_ns for path in sorted(Path().iterdir())] == stamps


def test_an_edit_follows_its_paragraph(edited):
    write({"a.md": "# The title\n\nAnd that is all.\n\nNew words come here.\n\n- A second one\n  follows.\n"})
    edited(*RUN, "--strict")
    assert body() == "\nAND THAT IS ALL.\n\nNEW WORDS COME HERE.\n\n- Ein *zweiter* folgt.\n"


@pytest.mark.parametrize(
    ("answer", "result"),
    [("Kein *zweiter* folgt.\n\n", "Kein *zweiter* folgt."), ("", "NO SECOND ONE FOLLOWS.")],
    ids=["edited", "deleted"],
)
def test_an_edit_whose_source_changed_is_kept_and_reported_until_someone_acts(edited, answer, result):
    edit("a.md", "A second", "No second")
    for _ in range(2):
        assert "a.md, line 6: review: the source has changed" in edited(*RUN, "--strict", status=3).stderr
        assert "Ein *zweiter* folgt." in body() and "SECOND" not in body()
    first = edited.report(*RUN)[0]
    assert [first[name] for name in ("place", "source", "translation", "origin", "warnings")] == [
        "a.md:6",
        "No second one follows.",
        "Ein *zweiter* folgt.",
        "person",
        ["review"],
    ]
    edit("de.md", "Ein *zweiter* folgt.\n\n", answer)
    edited(*RUN, "--strict")
    assert body().split("\n\n")[1] == result


def test_an_edit_whose_source_is_gone_is_kept_and_comes_home_with_it(edited):
    edit("a.md", "A second one follows.\n\n", "")
    assert "the source is gone" in edited(*RUN, "--strict", status=3).stderr
    assert "Ein *zweiter* folgt." in body()
    write({"a.md": PAGE.replace("A second one follows.\n\n", "") + "\nA second one follows.\n"})
    edited(*RUN, "--strict")
    assert body().endswith("WRAPPED.\n\nAND THAT IS ALL.\n\nEin *zweiter* folgt.\n")


def test_what_a_person_adds_or_deletes_stays_so(edited):
    edit("de.md", "\nAND THAT IS ALL.\n", "")
    edit("de.md", "WRAPPED.\n", "WRAPPED.\n\n> Anmerkung der Übersetzerin.\n")
    write({"a.md": PAGE + "\nOne more thing.\n"})
    edited(*RUN, "--strict")
    assert body().endswith(
        "WRAPPED.\n\n> Anmerkung der Übersetzerin.\n\nEin *zweiter* folgt.\n\nONE MORE THING.\n"
    )
    edit("a.md", "is all", "is not all")
    assert "its translation is back" in edited(*RUN).stderr
    assert "AND THAT IS NOT ALL." in body()


def test_rewrapping_the_output_or_saving_it_on_windows_is_no_edit(edited):
    edit("de.md", "PARAGRAPH, WHICH", "PARAGRAPH,\nWHICH")
    Path("de.md").write_bytes(Path("de.md").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    edit("a.md", "first", "very first")
    edited(*RUN, "--strict")
    assert (
        body()
        == "\nTHE VERY FIRST PARAGRAPH, WHICH IS WRAPPED.\n\nEin *zweiter* folgt.\n\nAND THAT IS ALL.\n"
    )


@pytest.mark.parametrize(
    ("suffix", "source", "edits", "changes", "result"),
    [
        (
            "md",
            "| Big name | Use |\n|---|---|\n| A cat | It sleeps |\n",
            ("A CAT", "Eine Katze"),
            ("sleeps |\n", "purrs |\n| A dog | It runs |\n"),
            "| BIG NAME | USE |\n|---|---|\n| Eine Katze | IT PURRS |\n| A DOG | IT RUNS |\n",
        ),
        (
            "md",
            "Run it.\n\n```sh\n# one\n\nls\n```\n\nThen stop.\n",
            ("# one", "# eins"),
            ("Then stop", "Then rest"),
            "RUN IT.\n\n```sh\n# eins\n\nls\n```\n\nTHEN REST.\n",
        ),
        (
            "html",
            "<ul><li>A cat sleeps</li><li>A dog runs</li></ul>",
            ("A CAT SLEEPS", "Eine <b>Katze</b>"),
            ("<li>A cat", '<li>A bird sings</li><li class="x">A cat'),
            '<ul><li>A BIRD SINGS</li><li class="x">Eine <b>Katze</b></li><li>A DOG RUNS</li></ul>',
        ),
        (
            "srt",
            "1\n00:00:01,000 --> 00:00:02,000\nGo home.\n",
            ("GO HOME.", "Geh heim."),
            (
                "00:00:01,000 --> 00:00:02",
                "00:00:01,000 --> 00:00:02,000\nWait.\n\n2\n00:00:05,000 --> 00:00:06",
            ),
            "1\n00:00:01,000 --> 00:00:02,000\nWAIT.\n\n2\n00:00:05,000 --> 00:00:06,000\nGeh heim.\n",
        ),
        (
            "md",
            "Big name | Use\n---|---\nA dog | It runs\nA cat | It sleeps\n",
            ("IT RUNS", "Er läuft"),
            ("sleeps\n", "purrs\nA bird | It sings\n"),
            "BIG NAME | USE\n---|---\nA DOG | Er läuft\nA CAT | IT PURRS\nA BIRD | IT SINGS\n",
        ),
        (
            "md",
            "Of dogs.\n\nThe dog runs.\n\nOf cats.\n\nThe cat sleeps.\n",
            (
                "OF DOGS.\n\nTHE DOG RUNS.\n\nOF CATS.\n\nTHE CAT SLEEPS.",
                "OF CATS.\n\nTHE CAT SLEEPS.\n\nOF DOGS.\n\nTHE DOG RUNS.",
            ),
            ("sleeps.", "sleeps on.\n\nIt purrs."),
            "OF CATS.\n\nTHE CAT SLEEPS ON.\n\nIT PURRS.\n\nOF DOGS.\n\nTHE DOG RUNS.\n",
        ),
        (
            "md",
            "* It is *very* big.\n",
            ("* IT IS *VERY*", "- IT IS _VERY_"),
            ("big", "small"),
            "- IT IS *VERY* SMALL.\n",
        ),
        (
            "html",
            '<p><img alt="A red house"></p>\n',
            ('<img alt="A RED HOUSE">', '\n  <img alt="A RED HOUSE" />\n'),
            ("red", "blue"),
            '<p><img alt="A BLUE HOUSE"></p>\n',
        ),
    ],
    ids=[
        "cells",
        "code",
        "one line of HTML",
        "retimed cue",
        "bare rows",
        "reordered",
        "formatted",
        "formatted HTML",
    ],
)
def test_edits_and_changes_beside_each_other_both_count(runs, suffix, source, edits, changes, result):
    write({f"a.{suffix}": source})
    runs(f"a.{suffix}", "-o", f"de.{suffix}")
    edit(f"de.{suffix}", *edits)
    edit(f"a.{suffix}", *changes)
    for _ in range(2):
        runs.report(f"a.{suffix}", "-o", f"de.{suffix}", "--strict")
        assert Path(f"de.{suffix}").read_text() == result


def test_a_space_at_the_end_of_its_line_ends_a_review(edited):
    edit("a.md", "A second", "No second")
    edited(*RUN, "--strict", status=3)
    edit("de.md", "folgt.", "folgt. ")
    edited(*RUN, "--strict")


def test_a_text_whose_source_is_gone_leaves_no_tag_open(runs):
    block = '<div>\n<p>\n</p>\n<sup>With thanks to:</sup>\n<a href="b">\n<div>\n</div>\n</a>\n</div>\n\n'
    write({"a.md": f"It is big.\n\n{block}It is red.\n"})
    runs(*RUN)
    edit("de.md", "WITH THANKS TO:", "Dank an:")
    edit("a.md", block, "")
    for _ in range(2):
        runs(*RUN, "--strict", "--report", "report.jsonl", status=3)
        assert Path("de.md").read_text().split() == [
            "IT",
            "IS",
            "BIG.",
            "<sup>Dank",
            "an:</sup>",
            "IT",
            "IS",
            "RED.",
        ]
        assert "BIG.\n\n" in Path("de.md").read_text()


def test_a_split_cue_moves_with_the_source_and_the_cues_count_on(runs):
    def cues(*timed):
        cue = "{}\n00:00:{:02},000 --> 00:00:{:02},000\n{}\n"
        return "\n".join(cue.format(number, *one) for number, one in enumerate(timed, 1))

    write({"a.srt": cues((1, 5, "Go home now, and sleep."), (7, 8, "Why?"))})
    runs("a.srt", "-o", "de.srt")
    write({"de.srt": cues((1, 3, "GO HOME NOW, AND"), (3, 5, "Schlaf."), (7, 8, "WHY?"))})
    write({"a.srt": cues((1, 2, "Hello."), (11, 15, "Go home now, and sleep."), (17, 18, "Why?"))})
    for _ in range(2):
        runs.report("a.srt", "-o", "de.srt")
        wanted = cues((1, 2, "HELLO."), (11, 13, "GO HOME NOW, AND"), (13, 15, "Schlaf."), (17, 18, "WHY?"))
        assert Path("de.srt").read_text() == wanted


def test_edits_follow_a_page_that_moves_and_changes(runs):
    write({"en/a.md": PAGE})
    runs("en", "-o", "de")
    edit("de/a.md", "A SECOND ONE FOLLOWS.", "Meins.")
    Path("en/a.md").unlink()
    write({"en/guide/b.md": PAGE.replace("is all", "is it"), "en/c.md": "Another page.\n"})
    runs("en", "-o", "de", "--strict")
    assert (
        read("de").keys() == {"guide/b.md", "c.md"}
        and "Meins.\n\nAND THAT IS IT." in read("de")["guide/b.md"]
    )


def test_a_warning_counts_in_every_run_until_its_text_is_edited(runs):
    write({"a.md": "All is well.\n\nThis is in doubt.\n"})
    for _ in range(2):
        assert "line 3: a number" in runs(*RUN, "--strict", status=3).stderr
    edit("de.md", "THIS IS IN DOUBT.", "Das ist fraglich.")
    runs(*RUN, "--strict")
    runs("--strict", stdin="in doubt", status=3)


def test_the_report_has_the_doubtful_first(runs):
    write({"a.md": "Short one.\n\nA much longer one.\n\nIn doubt.\n\nMy `own` *text*.\n\nTo edit.\n"})
    runs(*RUN)
    edit("de.md", "TO EDIT.", "Meins.")
    rows = runs.report(*RUN)
    assert [(row["place"], row["origin"]) for row in rows] == [
        *((f"a.md:{line}", "model") for line in (5, 3, 7, 1)),
        ("a.md:9", "person"),
    ]
    assert (rows[2]["source"], rows[2]["translation"]) == ("My <1/> <2>text</2>.", "MY <1/> <2>TEXT</2>.")
    assert runs.asked == []
    with pytest.raises(UserError, match="another name"):
        runs(*RUN, "--report", "de.md")


def test_a_new_term_counts_at_once_and_stays(edited):
    write({"terms.tsv": "first\terste\nsecond\tzweite\n"})
    edited(*RUN, "--glossary", "terms.tsv")
    edit("a.md", "is all", "is it")
    edited(*RUN)
    assert edited.asked == ["And that is it."]
    assert "THE ERSTE PARAGRAPH" in body() and "Ein *zweiter*" in body()


def test_an_output_with_no_record_is_refused_unless_overwritten(runs):
    write({"a.md": PAGE, "de.md": "Meine Arbeit.\n"})
    with pytest.raises(UserError, match=r"no record.*--overwrite"):
        runs(*RUN)
    assert read(".") == {"a.md": PAGE, "de.md": "Meine Arbeit.\n"}
    for _ in range(2):
        runs(*RUN, "--overwrite")
        assert len(runs.asked) == 4 and "Meine" not in Path("de.md").read_text()
        edit("de.md", "AND THAT", "Meine")


def test_another_direction_is_refused(edited):
    edited.directions = Directions(("en", "fr"))
    with pytest.raises(UserError, match=r"was translated en-de, and this run is en-fr.*--overwrite"):
        edited(*RUN)


def test_an_edit_that_is_saved_during_the_run_is_kept(edited):
    edit("a.md", "is all", "is it")
    edited.meanwhile = lambda: edit("de.md", "THE FIRST", "Der erste")
    edited(*RUN)
    assert body() == "\nDer erste PARAGRAPH, WHICH IS WRAPPED.\n\nEin *zweiter* folgt.\n\nAND THAT IS IT.\n"


def test_a_damaged_or_newer_record_is_refused_but_a_torn_line_is_not(edited):
    record = Path(".de.md.keras-transformer")
    good = record.read_text()
    for text, message in (
        (good + "<<<<<<< HEAD\n", "line 3.*damaged"),
        (good.replace(":1,", ":99,", 1), "Upgrade"),
    ):
        record.write_text(text)
        with pytest.raises(UserError, match=message):
            edited(*RUN)
    record.write_text(good + '{"translations":{"ab')
    edited(*RUN)
    assert len(list(map(json.loads, record.read_text().splitlines()))) == 2


def test_two_runs_cannot_write_one_output(edited):
    with recording(Path("de.md").resolve(), False, None), pytest.raises(UserError, match="Another run"):
        edited(*RUN)


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_long_document_goes_on_where_it_stopped(runs, flags):
    write({"a.md": "".join(f"This is paragraph {number}.\n\n" for number in range(600))})
    if flags:
        runs(*RUN)
    runs.calls_left = 2
    with pytest.raises(UserError, match="went away"):
        runs(*RUN, *flags)
    runs(*RUN, *flags)
    assert len(runs.asked) == 600 - 512
    assert Path("de.md").read_text() == Path("a.md").read_text().upper()


@pytest.mark.parametrize("is_piped", [False, True])
def test_plain_text_goes_on_where_it_stopped_and_is_otherwise_translated_afresh(runs, is_piped):
    text = "".join(f"Line {number} is here.\n" for number in range(3000))
    write({"a.txt": text, "de.txt": "old"})
    arguments = ["-o", "de.txt"] if is_piped else ["a.txt", "-o", "de.txt"]
    runs.calls_left = 4
    with pytest.raises(UserError, match="went away"):
        runs(*arguments, stdin=text)
    done = len(runs.asked)
    assert Path("de.txt").read_text() == "old" and done == 2048
    write({"a.txt": (text := text.replace("Line 2000 ", "Row 2000 "))})
    runs(*arguments, stdin=text)
    assert len(runs.asked) == 1000
    assert read(".") == {"a.txt": text, "de.txt": text.upper()}
    runs(*arguments, stdin=text)
    assert len(runs.asked) == 3000


def test_word_keeps_edited_paragraphs_and_a_backup(runs):
    def save(*texts):
        document = docx.Document()
        for text in texts:
            document.add_paragraph(text)
        document.add_table(1, 2).cell(0, 0).text = "In a cell"
        document.save("a.docx")

    save("The first one.", "The second one.", "The third one.")
    runs("a.docx", "-o", "de.docx")
    document = docx.Document("de.docx")
    document.paragraphs[1].text = "Der "
    document.paragraphs[1].add_run("zweite").bold = True
    document.paragraphs[2].insert_paragraph_before("Eine Anmerkung.")
    document.tables[0].cell(0, 0).text = "In einer Zelle"
    document.tables[0].cell(0, 1).text = "War leer"
    for cell, text in zip(document.tables[0].add_row().cells, ["Neue", "Zeile"], strict=True):
        cell.text = text
    document.add_paragraph("Am Ende.")
    document.save("de.docx")
    saved = Path("de.docx").read_bytes()
    runs("a.docx", "-o", "de.docx")
    assert Path("de.docx").read_bytes() == saved
    save("A new start.", "The first one.", "The second one.", "The last one.")
    runs("a.docx", "-o", "de.docx", "--strict")
    document = docx.Document("de.docx")
    texts = [paragraph.text for paragraph in document.paragraphs]
    assert texts == [
        "A NEW START.",
        "THE FIRST ONE.",
        "Der zweite",
        "Eine Anmerkung.",
        "THE LAST ONE.",
        "Am Ende.",
    ]
    assert document.paragraphs[2].runs[1].bold
    rows = [[cell.text for cell in row.cells] for row in document.tables[0].rows]
    assert rows == [["In einer Zelle", "War leer"], ["Neue", "Zeile"]]
    assert Path("de.edited-1.docx").read_bytes() == saved


REPOSITORY = {
    "requirements.txt": "black\nrequests>=2\n",
    "docs/packages.txt": "black\nflake eight==3\nmypy\n",
    "robots.txt": "User-agent: *\nDisallow: /private\n",
    "CMakeLists.txt": "project(Some thing)\nadd_executable(main main.c)\n",
    "LICENSE.txt": "Permission is hereby granted, free of charge.\n",
    "LICENSE.md": "Permission is hereby granted, free of charge.\n",
    "package.json": '{"name": "site", "version": "1.0.0", "description": "A site of ours"}',
    "data/people.json": '[{"name": "Black Cat", "age": 3}]',
    "docs/_category_.json": '{"label": "Getting started", "position": 2}',
    "locales/fr.json": '{"hello": "Bonjour tout le monde"}',
    "node_modules/left/README.md": "It pads on the left.\n",
    "env/pyvenv.cfg": "home = /usr\n",
    "env/notes.md": "It is an environment.\n",
    "docs/prices.txt": "Brand name       Price\nHonda Civic      cheap\n",
    "po/fr.po": 'msgid ""\nmsgstr "Language: fr\\n"\n\nmsgid "Go on"\nmsgstr ""\n',
    "po/ar.po": 'msgid "Go on"\nmsgstr ""\n',
    "build.sh": "echo hello there\n",
}
PROSE = {
    "README.md": "Read this first.\n",
    "docs/notes.txt": "These are some notes.\n",
    "locales/en.json": '{"1": "Go", "2": 3}',
    "texts.json": '{"1": "Open a file", "2": "Close"}',
}


def test_in_a_repository_only_prose_is_translated(runs):
    write({f"repo/{name}": text for name, text in (REPOSITORY | PROSE).items()})
    assert "not recognisably prose" in runs("repo", "-o", "de", "--strict").stderr
    assert read("de") == REPOSITORY | {name: text.upper() for name, text in PROSE.items()}
    assert names() == [".de.keras-transformer", "de", "repo"]


def test_modes_are_kept_and_the_record_is_as_private_as_its_sources(runs):
    write({"en/run.sh": "x", "en/key.pem": "y", "en/own/a.md": "A secret plan.\n", "en/b.md": "No secret.\n"})
    modes = {"run.sh": 0o755, "key.pem": 0o600, "own": 0o700, "own/a.md": 0o600, "b.md": 0o664}
    for name, mode in modes.items():
        Path("en", name).chmod(mode)
    runs("en", "-o", "de")
    assert {name: stat.S_IMODE(Path("de", name).stat().st_mode) for name in modes} == modes
    assert stat.S_IMODE(Path(".de.keras-transformer").stat().st_mode) == 0o600


@pytest.mark.parametrize("glob", ["api", "api/", "api/*", "./api/*.md", "en/api/**", "**/x*.md", "x.md"])
def test_excluded_files_are_copied(runs, glob):
    write({"en/a.md": "Some words.\n", "en/api/x.md": "More words.\n"})
    assert "matches nothing" not in runs("en", "-o", "de", "--exclude", glob).stderr
    assert read("de") == {"a.md": "SOME WORDS.\n", "api/x.md": "More words.\n"}
    assert "--exclude z* matches nothing" in runs("en", "-o", "de", "--exclude", "z*").stderr
    assert read("de")["api/x.md"] == "MORE WORDS.\n"


def test_a_folder_follows_its_source_but_keeps_what_people_changed(runs):
    names = ["gone.md", "gone-edited.md", "moved.md", "notes.txt", "site.yml", "stale.yml", "logo.svg"]
    write({f"en/{name}": f"The text of {name[:-3]} is here.\n" for name in names})
    runs("en", "-o", "de")
    mine = dict.fromkeys(["gone-edited.md", "moved.md", "notes.txt", "site.yml", "stale.yml"], "Von Hand.\n")
    write({f"de/{name}": text for name, text in (mine | {"own.md": "Eigenes.\n"}).items()})
    Path("en/gone.md").unlink()
    Path("en/gone-edited.md").unlink()
    Path("en/sub").mkdir()
    Path("en/moved.md").rename("en/sub/moved.md")
    write({"en/stale.yml": "new", "en/logo.svg": "new"})
    edit("en/notes.txt", "here.\n", "here.\nAnother line is too.\n")
    mine["sub/moved.md"], mine["notes.txt"] = mine.pop("moved.md"), "Von Hand.\nANOTHER LINE IS TOO.\n"
    for _ in range(2):
        said = runs("en", "-o", "de", "--strict", status=3).stderr
        assert read("de") == mine | {"own.md": "Eigenes.\n", "logo.svg": "new"}
        assert "gone-edited.md: review: the source is gone" in said
        assert "stale.yml: review: the source has changed" in said and "2 texts to review" in said


def test_a_second_source_folder_removes_nothing_of_the_first(runs):
    write({"one/a.md": "Some words.\n", "two/b.md": "More words.\n"})
    runs("one", "-o", "de")
    runs("two", "-o", "de")
    assert read("de") == {"a.md": "SOME WORDS.\n", "b.md": "MORE WORDS.\n"}


def test_a_folder_goes_on_where_it_stopped_and_refuses_only_unknown_files(runs):
    write({f"en/{number}.md": f"This is page {number}.\n" for number in range(5)} | {"de/4.md": "Meins.\n"})
    runs.calls_left = 2
    with pytest.raises(UserError, match="went away"):
        runs("en", "-o", "de")
    with pytest.raises(UserError, match=r"1 file failed.*4\.md"):
        runs("en", "-o", "de")
    assert runs.asked == ["This is page 2.", "This is page 3."]
    assert read("de") == {f"{number}.md": f"THIS IS PAGE {number}.\n" for number in range(4)} | {
        "4.md": "Meins.\n"
    }
