"""`translate`, with a stand-in for the model."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from keras_transformer.errors import UserError
from keras_transformer.inference.results import Hypothesis, Translation

command = importlib.import_module("keras_transformer.cli.translate")
app = typer.Typer()
app.command()(command.translate)


class Shouter:
    def search(self, texts, *, n_best, **settings):
        assert len(texts) <= 512
        if "fail" in texts:
            raise UserError("The server went away.")
        return [
            Translation(
                text.upper(),
                -1.0,
                "endless" in text,
                tuple(Hypothesis(text.upper() + "!" * rank, -1.0 - rank) for rank in range(n_best)),
            )
            for text in texts
        ]


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "_translator", lambda *arguments: Shouter())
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
    assert result.stdout == "É\n\nA\u2028B\nENDLESS\n" + "X" * 100_000 + "\nLAST\n"
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == [
        "standard input, line 4",
        "standard input, line 5",
    ]


def test_json_and_n_best(run):
    assert run("--n-best", "2", stdin="a\nb\n").stdout == "A\tA!\nB\tB!\n"
    assert json.loads(run("--json", stdin="a").stdout) == {
        "translation": "A",
        "score": -1,
        "truncated": False,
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
    Path("a.PO").write_text('msgid "endless"\nmsgstr ""\n\nmsgid "a %s%d b"\nmsgstr ""\n')
    result = run("a.PO")
    assert result.stdout == '#, fuzzy\nmsgid "endless"\nmsgstr "ENDLESS"\n\nmsgid "a %s%d b"\nmsgstr ""\n'
    assert "line 1: the text, its translation or a glossary term is cut short" in result.stderr
    assert "line 4: left untranslated" in result.stderr
    with pytest.raises(UserError, match="need plain text"):
        run("a.PO", "--json")


def test_a_failure_leaves_the_old_output(run):
    Path("in.txt").write_text("a\n" * 600 + "fail\n")
    Path("out.txt").write_text("old")
    with pytest.raises(UserError, match="went away"):
        run("in.txt", "-o", "out.txt")
    assert Path("out.txt").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["in.txt", "out.txt"]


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
        "from tests.documents.test_command import Shouter, app, command\n"
        "command._translator = lambda *arguments: Shouter()\n"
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
