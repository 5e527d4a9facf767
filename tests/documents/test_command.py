"""`translate`, with a stand-in for the model."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import docx
import pytest
from typer.testing import CliRunner

from keras_transformer.errors import UserError
from keras_transformer.inference.results import WARNINGS, Hypothesis, Translation
from keras_transformer.languages.directions import Directions
from tests.documents.updating import app, command, read, write


class Shouter:
    """An engine whose results are final: they are neither joined from parts nor checked for losses."""

    directions = Directions(("en", "de"))

    def __init__(self):
        self.options = []

    def translate(self, requests):
        assert len(requests) <= 512
        self.options.append(options := requests[0].options)
        if "fail" in (texts := [request.text for request in requests]):
            raise UserError("The server went away.")
        return [
            Translation(
                text.upper().replace("DROP X1", ""),
                -1.0,
                "endless" in text,
                tuple(Hypothesis(text.upper() + "!" * rank, -1.0 - rank) for rank in range(options.n_best)),
                warnings=("number", "term") if "doubt" in text else (),
            )
            for text in texts
        ]


def use_shouter(setattr, loaded):
    setattr(command, "stored_directions", lambda folder: Shouter.directions)
    setattr(command, "_local_engine", lambda *arguments: loaded.append(Shouter()) or loaded[-1])
    setattr(command.translating, "translate", Shouter.translate)


@pytest.fixture
def loaded():
    """Each model that the command has loaded."""
    return []


@pytest.fixture
def run(monkeypatch, tmp_path, loaded):
    use_shouter(monkeypatch.setattr, loaded)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, stdin=None: CliRunner().invoke(
        app, ["m", *arguments], stdin, catch_exceptions=False
    )


def test_an_output_named_as_another_format_is_refused(run):
    Path("film.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nHello\n")
    with pytest.raises(UserError, match="named as WebVTT, but the output is SRT"):
        run("film.srt", "-o", "film.VTT")
    assert not Path("film.VTT").exists()


@pytest.mark.parametrize("text", ["A dog runs.", "A dog runs. " * 100], ids=["short", "long"])
def test_a_text_in_place_of_the_file_is_told_to_be_piped(run, text):
    with pytest.raises(UserError, match="pipe it in"):
        run(text)


def test_one_line_for_one_line(run):
    result = run(stdin="\ufeffé\r\n\r\na\u2028b\r\nendless\r\n" + "x" * 200_000 + "\r\nlast")
    assert result.stdout == "É\n\nA\u2028B\nENDLESS\n" + "X" * 200_000 + "\nLAST\n"
    assert result.stderr == f"warning: standard input, line 4: {WARNINGS['cut']}\n"


def test_a_line_past_the_limit_is_reported(run):
    assert "line 2: only its first 10,000,000" in run(stdin="a\n" + "x" * 10_000_001 + "\n").stderr


def test_each_warning_is_said_with_its_line_and_is_in_the_json(run):
    result = run("--json", stdin="a\nin doubt\nendless\n")
    codes = [json.loads(line)["warnings"] for line in result.stdout.splitlines()]
    assert codes == [[], ["term", "number"], ["cut"]]
    assert f"line 2: {WARNINGS['number']}" in result.stderr


@pytest.mark.parametrize(
    ("flags", "in_text", "in_documents"),
    [([], None, True), (["--protect"], True, True), (["--no-protect"], False, False)],
)
def test_protection_is_on_in_documents_unless_turned_off(run, loaded, flags, in_text, in_documents):
    run(*flags, stdin="a")
    run(*flags, stdin='{"a": "Go"}')
    assert [model.options[0].protect for model in loaded] == [in_text, in_documents]


def test_sampling_translates_documents_and_takes_no_protection_flag(run):
    assert run("--sample", stdin="<p>A <b>big</b> dog</p>").stdout == "<p>A <b>BIG</b> DOG</p>"
    with pytest.raises(UserError, match="--sample takes only"):
        run("--sample", "--no-protect", stdin="a")


def test_json_and_n_best(run):
    assert run("--n-best", "2", stdin="a\nb\n").stdout == "A\tA!\nB\tB!\n"
    assert json.loads(run("--json", stdin="a").stdout) == {
        "translation": "A",
        "score": -1,
        "truncated": False,
        "warnings": [],
    }
    assert json.loads(run("--json", "--n-best", "2", stdin="a").stdout)["alternatives"] == [
        {"translation": "A", "score": -1},
        {"translation": "A!", "score": -2},
    ]


def test_file_to_file(run):
    Path("in.txt").write_bytes("é\n".encode("cp1252") * 1500)
    result = run("in.txt", "-o", "out.txt", "--encoding", "cp1252")
    assert Path("out.txt").read_bytes() == "É\n".encode() * 1500
    assert (result.stdout, "1,500/1,500" in result.stderr) == ("", True)


def test_a_document_reports_its_lines(run):
    Path("a.PO").write_text('msgid "endless"\nmsgstr ""\n\nmsgid "drop %s"\nmsgstr ""\n')
    result = run("a.PO")
    assert result.stdout.partition("\n\n")[2] == (
        '#, fuzzy\nmsgid "endless"\nmsgstr "ENDLESS"\n\nmsgid "drop %s"\nmsgstr ""\n'
    )
    assert f"line 1: {WARNINGS['cut']}" in result.stderr
    assert "line 4: left untranslated" in result.stderr
    assert "1 translated, 1 left untranslated" in result.stderr
    with pytest.raises(UserError, match="need plain text"):
        run("a.PO", "--json")


def test_a_damaged_document_is_refused_before_the_model_loads(run, loaded):
    Path("en.json").write_text('{\n"a": "b",\n"c" "d"}')
    with pytest.raises(UserError, match="line 3"):
        run("en.json")
    assert not loaded


def test_a_document_for_another_language_is_refused(run):
    Path("fr.po").write_text('msgid ""\nmsgstr "Language: fr\\n"\n\nmsgid "Go"\nmsgstr ""\n')
    with pytest.raises(UserError, match="fr"):
        run("fr.po", "-o", "out.po")
    assert not Path("out.po").exists()


def test_languages_that_the_model_does_not_tell_are_asked_for(run, monkeypatch):
    page = "<html lang=en><p>Go</p>"
    with pytest.raises(UserError, match="translates en to de only"):
        run("--languages", "en", "fr", stdin=page)
    monkeypatch.setattr(Shouter, "directions", Directions())
    assert "--languages en de" in run(stdin=page).stderr
    told = run("--languages", "en", "de", stdin=page)
    assert (told.stdout, "warning" in told.stderr) == ("<html lang=de><p>GO</p>", False)


def test_docx_goes_through_a_pipe_unharmed(run):
    document, data = docx.Document(), io.BytesIO()
    document.add_paragraph("A ").add_run("dog").bold = True
    document.save(data)
    [paragraph] = docx.Document(io.BytesIO(run(stdin=data.getvalue()).stdout_bytes)).paragraphs
    assert [(one.text, one.bold) for one in paragraph.runs] == [("A ", None), ("DOG", True)]


def test_a_folder_gives_a_folder_with_one_model(run, loaded):
    write({"en/a.txt": "One.\n", "en/sub/b.MD": "Two\n", "en/sub/c.rst": "Hi", "en/.git/d.txt": "no"})
    write({"private.txt": "secret"})
    Path("en/link.txt").symlink_to("../private.txt")
    result = run("en", "-o", "de")
    assert read("de") == {"a.txt": "ONE.\n", "sub/b.MD": "TWO\n", "sub/c.rst": "Hi"}
    assert len(loaded) == 1
    assert "not supported: sub/c.rst" in result.stderr
    assert ".git, link.txt" in result.stderr


def test_a_damaged_file_fails_the_folder_but_loses_no_other(run):
    write(
        {
            "en/a.json": "{",
            "en/b.json": '{"k": "Go"}',
            "en/c.txt": "x.",
            "de/c.txt/keep": "",
            "en/d.txt": "y.",
        }
    )
    with pytest.raises(UserError, match=r"2 files failed.*a\.json, c\.txt"):
        run("en", "-o", "de")
    assert read("de") == {"b.json": '{"k": "GO"}', "c.txt/keep": "", "d.txt": "Y.\n"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a folder"),
        (["-o", "en"], "inside it"),
        (["-o", "en/de"], "inside it"),
        (["-o", "alias/de"], "inside it"),
        (["-o", "file"], "is a file"),
        (["-o", "de", "--json"], "need plain text"),
        (["-o", "."], "1 file failed"),  # en/en/a.txt would replace en/a.txt
    ],
)
def test_nothing_is_written_into_the_input_folder(run, arguments, message):
    write({"en/a.txt": "one", "en/en/a.txt": "two", "file": ""})
    Path("alias").symlink_to("en")
    with pytest.raises(UserError, match=message):
        run("en", *arguments)
    assert read("en") == {"a.txt": "one", "en/a.txt": "two"}


def test_a_failure_leaves_the_old_output(run):
    Path("in.txt").write_text("a\n" * 600 + "fail\n")
    Path("out.txt").write_text("old")
    with pytest.raises(UserError, match="went away"):
        run("in.txt", "-o", "out.txt")
    assert Path("out.txt").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == [
        ".out.txt.keras-transformer-unfinished",
        "in.txt",
        "out.txt",
    ]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("./in.txt", "is the input"),
        ("link", "is the input"),
        (".", "is a folder"),
        ("no/out", "does not exist"),
    ],
)
def test_bad_outputs(run, output, message):
    Path("in.txt").write_text("a\n")
    os.link("in.txt", "link")
    with pytest.raises(UserError, match=message):
        run("in.txt", "-o", output)
    assert Path("in.txt").read_text() == "a\n"


def test_each_piped_line_is_answered_before_the_next_is_sent():
    script = (
        "import faulthandler; faulthandler.dump_traceback_later(120, exit=True)\n"  # fail rather than hang
        "from tests.documents.test_command import app, use_shouter\n"
        "use_shouter(setattr, [])\n"
        "app(['m'])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    ) as process:
        for line in ("a\n", "\n", "é\n"):
            process.stdin.write(line.encode())
            process.stdin.flush()
            assert process.stdout.readline().decode() == line.upper()
    assert process.returncode == 0
