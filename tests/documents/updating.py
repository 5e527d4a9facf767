"""Running `translate` in this process, on a stand-in model that notes what it is asked and can be cut off."""

import importlib
import json
import re
from pathlib import Path

import typer
from typer.testing import CliRunner

from keras_transformer.errors import UserError
from keras_transformer.inference.results import Hypothesis, Translation
from keras_transformer.languages.directions import Directions

command = importlib.import_module("keras_transformer.cli.translate")
app = typer.Typer()
app.command()(command.translate)


class Runs:
    """Calling it runs the command. The model writes capitals, and warns of a text that has "doubt" in it."""

    directions = Directions(("en", "de"))
    rules = None

    def __init__(self, monkeypatch, folder):
        self.asked = []  # the texts of the latest run
        self.calls_left = None  # how many batches the model answers before its server is lost
        self.meanwhile = None  # a function that is called once, while the model is at work
        monkeypatch.setattr(command, "stored_directions", lambda folder: self.directions)
        monkeypatch.setattr(command, "_local_engine", lambda *_: self)
        monkeypatch.setattr(command.translating, "translate", Runs.translate)
        monkeypatch.chdir(folder)

    def __call__(self, *arguments, status=0, stdin=None):
        self.asked = []
        result = CliRunner().invoke(app, ["m", *map(str, arguments)], stdin, catch_exceptions=False)
        assert status in (None, result.exit_code), result.stderr
        return result

    def report(self, *arguments):
        self(*arguments, "--report", "report.jsonl")
        return list(map(json.loads, Path("report.jsonl").read_text().splitlines()))

    def translate(self, requests):
        if self.calls_left is not None:
            if not self.calls_left:
                self.calls_left = None
                raise UserError("The server went away.")
            self.calls_left -= 1
        if self.meanwhile:
            self.meanwhile, happen = None, self.meanwhile
            happen()
        self.asked += [request.text for request in requests if request.text.strip()]
        return list(map(_shouted, requests))


def _shouted(request):
    text = request.text
    for term in request.glossary.terms:
        text = re.sub(term.source, term.target, text)
    text, score = text.upper(), -len(text) / 100
    return Translation(text, score, False, (Hypothesis(text, score),), (), ("number",) * ("DOUBT" in text))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def read(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text, text
    Path(name).write_text(text.replace(old, new, 1))
