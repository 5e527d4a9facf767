"""Documents with a translation memory, on the small trained model."""

import json
from pathlib import Path
from xml.etree import ElementTree

import polib
import pytest
from typer.testing import CliRunner

from keras_transformer import ParallelCorpus, TranslationMemory, Translator
from tests.documents.updating import app, edit, write

pytestmark = pytest.mark.quick

BIRDS = "She has counted two birds."
MEMORY = "en\tde\n_Open %s\t%s ö_ffnen\nPress <b>Save</b> now.\tJetzt <b>Speichern</b> drücken.\n"


@pytest.fixture
def report(trained, tmp_path, monkeypatch):
    """Runs the command, and gives each source's origin and translation."""
    monkeypatch.chdir(tmp_path)
    write({"memory.tsv": MEMORY})

    def run(source, output, memory=True):
        words = [str(trained / "model"), source, "-o", output, "--report", "report.jsonl"]
        result = CliRunner().invoke(app, words + ["--memory", "memory.tsv"] * memory, catch_exceptions=False)
        assert result.exit_code == 0
        rows = map(json.loads, Path("report.jsonl").read_text().splitlines())
        return {row["source"]: (row["origin"], row["translation"]) for row in rows}

    return run


def test_a_correction_in_the_memory_counts_in_the_next_run_but_not_over_an_edit(report):
    write({"a.md": f"Press *Save* now.\n\n{BIRDS} Press Save now.\n\nShe has counted ten birds.\n"})
    assert report("a.md", "de.md")["Press <1>Save</1> now."][0] == "memory"
    first, second, third = Path("de.md").read_text().split("\n\n")
    assert (first, second) == (
        "Jetzt *Speichern* drücken.",
        "Sie hat zwei Vögel gezählt. Jetzt Speichern drücken.",
    )
    edit("de.md", third, "Meins.\n")
    write({"memory.tsv": f"{MEMORY}{BIRDS}\tZwei Vögel!\nShe has counted ten birds.\tZehn Vögel!\n"})
    for has_memory in True, False:
        report("a.md", "de.md", has_memory)
        assert Path("de.md").read_text() == f"{first}\n\nZwei Vögel! Jetzt Speichern drücken.\n\nMeins.\n"


def test_a_catalogue_says_where_each_translation_is_from(report):
    write({"de.po": f'msgid "_Open %s"\nmsgstr ""\n\nmsgid "{BIRDS}"\nmsgstr ""\n'})
    for has_memory in True, True, False:
        assert [origin for origin, _ in report("de.po", "de.po", has_memory).values()] == ["model", "memory"]
        approved, guessed = polib.pofile("de.po")
        assert (approved.msgstr, approved.fuzzy, guessed.fuzzy) == ("%s ö_ffnen", False, True)
        assert approved.comment == "From the translation memory"


def test_xliff_says_so_too(report):
    sources = ['Press <g id="7">Save</g> now.', BIRDS]
    units = "".join(
        f'<trans-unit id="{n}"><source>{text}</source></trans-unit>' for n, text in enumerate(sources)
    )
    write({"a.xlf": f'<xliff version="1.2"><file source-language="en"><body>{units}</body></file></xliff>'})
    report("a.xlf", "de.xlf")
    approved, guessed = ElementTree.parse("de.xlf").iter("target")
    assert (approved.text, approved[0].get("id"), approved[0].text) == ("Jetzt ", "7", "Speichern")
    assert (approved.get("state-qualifier"), guessed.get("state-qualifier")) == (
        "exact-match",
        "leveraged-mt",
    )


def test_strings_of_html_use_the_memory(trained):
    memory = TranslationMemory(
        ParallelCorpus.from_pairs([("Press <b>Save</b> now.", "Jetzt <b>Sichern</b>.")])
    )
    page = '<p>Press <a href="x">Save</a> now.</p>'
    [found] = Translator.load(trained / "model").search([page], format="html", memory=memory)
    assert (found.text, found.match) == ('<p>Jetzt <a href="x">Sichern</a>.</p>', 1.0)
