"""An entry takes over a text's tags, numbers, placeholders and access key, or else is no exact match."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_transformer.memory.fitting import fitted
from keras_transformer.memory.forms import Form
from tests.memory.support import EN_DE, memory_of

pytestmark = pytest.mark.quick

SWAPPED = "Copy %s to %s", "Nach %2$s kopiere %1$s"
BOLD = "<b>Save</b> the <i>file</i>", "Die <i>Datei</i> <b>speichern</b>"


@pytest.mark.parametrize(
    ("entry", "text", "wanted"),
    [
        (("_Open %s", "%s ö_ffnen"), "Open X1", "X1 öffnen"),
        (("_Open %s", "%s ö_ffnen"), "&Open {name}", "{name} ö&ffnen"),
        (("_Open %s", "%s ö_ffnen"), "Open <2/>", "<2/> öffnen"),
        (("Close all", "Alle schließen"), "~Close all", "Alle s~chließen"),
        (("Spl&it Track", "Spur aufte&ilen"), "Split Track", "Spur aufteilen"),
        (("Page set_up", "Seite ein_richten"), "Page setup", "Seite einrichten"),
        (("Page s_etup", "Seite ein_richten"), "Page set_up", "Seite ein_richten"),
        (("_File", "文件(_F)"), "File", "文件"),
        (("File...", "文件..."), "_File...", "文件(_F)..."),
        (("Call AT&T", "AT&T anrufen"), "<b>Call AT&amp;T</b>", "<b>AT&amp;T anrufen</b>"),
        (("Fish &amp; <i>chips</i>", "Fisch &amp; <i>Pommes</i>"), "Fish & chips", "Fisch & Pommes"),
        (BOLD, "Save the file", "Die Datei speichern"),
        (BOLD, "<1>Save</1> the <2>file</2>", "Die <2>Datei</2> <1>speichern</1>"),
        (BOLD, '<p>Save the <a href="x">file</a></p>', '<p>Die <a href="x">Datei</a> speichern</p>'),
        (("Start Gimp now", "Gimp jetzt starten"), "Start <b>Gimp</b> now", "<b>Gimp</b> jetzt starten"),
        (("Run <code>ls</code> now", "Jetzt <code>ls</code> starten"), "Run X1 now", "Jetzt X1 starten"),
        (("Use --force here", "Hier »--force« nehmen"), "Use X1 here", "Hier »X1« nehmen"),
        (SWAPPED, "Copy X1 to X2", "Nach X2 kopiere X1"),
        (SWAPPED, "Copy %d to %s", "Nach %2$s kopiere %1$d"),
        (("{a} in {b}", "In {b}: {a}"), "%(x)s in %(y)s", "In %(y)s: %(x)s"),
        (("%s has %s", "%s hat %s"), "X1 has X2", "X1 hat X2"),
        (("Take 3 of 2.5 MB", "Von 2,5 MB 3 nehmen"), "Take 17 of 10.75 MB", "Von 10,75 MB 17 nehmen"),
        (("Step 1 of 3", "Schritt 1 von 3"), "Step 2 of 9", "Schritt 2 von 9"),
        (("It is\nlate", "Es ist\nspät"), " It is late\n", " Es ist spät\n"),
        (("It is very late", "Es ist sehr spät"), "It is\nvery late", "Es ist\nsehr spät"),
        (("Usage: cat <file>", "Aufruf: cat <Datei>"), "Usage: cat <file>", "Aufruf: cat <Datei>"),
    ],
)
def test_what_differs_is_carried_over(entry, text, wanted):
    assert memory_of(entry).exact(text, EN_DE) == wanted


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        (("Delete the file", "Datei löschen"), "Do not delete the file"),
        (("Delete the file", "Datei löschen"), "Delete the file?"),
        (("Turkey", "Türkei"), "turkey"),
        (("Wait 2 days", "Zwei Tage warten"), "Wait 3 days"),
        (("Come at 5 p.m.", "Komm um 17 Uhr"), "Come at 6 p.m."),
        (("Pay 5 euros", "5 Euro zahlen"), "Pay 1,000 euros"),
        (("From 5 to 5", "Bis 5 ab 5"), "From 3 to 8"),
        (("%d file", "Eine Datei"), "X1 file"),
        (("Usage: cat <file>", "Aufruf: cat <Datei>"), "Usage: cat <folder>"),
        (("{a} in {b}", "In {b}: {a}"), "%s in %d"),
        (SWAPPED, "Copy {} to {}"),
        (("Save the file", "Die Datei speichern"), "Save the <b>file</b>"),
        (BOLD, "Save <b>the file</b>"),
        (("Bad filename", "Falscher Dateiname"), "Bad file_name"),
        (("Name Size", "Name Größe"), "Name\tSize"),
        (("1.5", "1,5"), "2.5"),
    ],
)
def test_a_doubt_leaves_the_text_to_the_model(entry, text):
    assert memory_of(entry).exact(text, EN_DE) is None


def test_a_number_is_not_carried_into_another_plural():
    memory = memory_of(("Delete 2 files", "Удалить 2 файла"), languages=("en", "ru"))
    assert memory.exact("Delete 23 files", ("en", "ru")) == "Удалить 23 файла"
    assert memory.exact("Delete 5 files", ("en", "ru")) is None


@pytest.mark.parametrize(
    ("text", "example"),
    [
        ("Could not read X1 in line 7", ("Could not open X1 in line 7", "X1 in Zeile 7 nicht geöffnet")),
        (
            "Could _not read <i>{f}</i> in line 4",
            ("Could _not open <i>{f}</i> in line 4", "<i>{f}</i> in Zeile 4 _nicht geöffnet"),
        ),
    ],
)
def test_an_example_has_the_form_of_the_text(text, example):
    memory = memory_of(("Could not open <b>%s</b> in line 12", "<b>%s</b> in Zeile 12 nicht geöffnet"))
    [found] = memory.examples(text, EN_DE)
    assert (found.source, found.target) == example
    assert found.similarity == pytest.approx(6 / 7)


PIECES = [
    "<b>",
    "</b>",
    "<1>",
    "</1>",
    "<2/>",
    "%s",
    "%1$s",
    "{}",
    "X1",
    "5",
    "2.5",
    "_",
    "&",
    "&amp;",
    "~",
    "\n",
]
texts = st.lists(st.sampled_from([*PIECES, "Save", "as", " ", " ", "\ufffc", "\ue000", "(_F)"])).map("".join)


@settings(max_examples=300, deadline=None)
@given(texts, texts, texts)
def test_any_entry_can_be_fitted_to_any_text(text, source, target):
    for form in Form.readings(text):
        result = fitted(form, source, target, EN_DE)
        assert not result.is_exact or form.wording == Form.of_source(source, target).wording or text == source


@pytest.mark.parametrize(
    "piece", ["<b>a</b>", "<b>", "%0", "1,", "a_", "_", "{", "`", "<a ", "a&amp;%s ", "a"]
)
def test_a_long_run_of_markup_takes_little_time(piece):
    memory = memory_of((f"Go {piece * 4000}", f"Los {piece * 4000}"))
    began = time.process_time()
    assert memory.exact(f"Stay {piece * 4000}", EN_DE) is None
    memory.exact(f"<i>Go {piece * 4000}</i>", EN_DE)
    memory.examples(f"Go on {piece * 4000}", EN_DE)
    assert time.process_time() - began < 2
