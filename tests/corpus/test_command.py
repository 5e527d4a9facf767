import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError
from tests.corpus.support import save

pytestmark = pytest.mark.quick


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "keras_transformer", "corpus", *arguments],
        capture_output=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        encoding="utf-8",
    )


def test_prints_pairs_in_utf8_and_skips_on_stderr_without_the_frameworks(tmp_path):
    first = save(tmp_path / "a.csv", "en,ko\nHi\u2028there,안녕\nAlone,\n")
    second = save(tmp_path / "b.csv", "ko,en\n가,Go\n")
    result = run("--corpus", first, "--corpus", second)
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"source": "Hi\u2028there", "target": "안녕"},
        {"source": "Go", "target": "가"},
    ]
    assert "a.csv: 1 pair, en to ko" in result.stderr
    assert "Skipped 1: source or target missing. For example, line 3" in result.stderr
    imported = {line.split()[-1] for line in result.stderr.splitlines() if line.startswith("import time")}
    assert not imported & {"keras", "tensorflow"}


def test_a_glob_that_the_shell_expanded_is_explained(tmp_path):
    result = run("--corpus", *(save(tmp_path / name, "en,de\nGo,Los\n") for name in ("a.csv", "b.csv")))
    assert (result.returncode, result.stdout) == (2, "")
    assert "quotes" in result.stderr
    assert "quotes" not in run("--corpus", tmp_path / "a.csv", "stray").stderr.rpartition("import time")[2]


def test_a_mistake_is_one_message(tmp_path):
    result = run("--source", save(tmp_path / "a", "1\n2\n3\n"), "--target", save(tmp_path / "b", "1\n2\n"))
    assert (result.returncode, result.stdout) == (1, "")
    assert "has 3 lines" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        ("fr,en,de\nOui,Yes,Ja\n", "--languages fr en"),
        ("source,target,translation\nYes,Jo,Ja\n", "--columns SRC TGT"),
        ("en,de\nSweet,Süß\n".encode("cp1252"), "--encoding"),
    ],
)
def test_a_remedy_names_the_flag(tmp_path, content, remedy):
    assert remedy in run("--corpus", save(tmp_path / "a.csv", content)).stderr


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (None, None, "No corpus"),
        ("a", None, "--source needs --target"),
        (None, "a", "--target needs --source"),
    ],
)
def test_incomplete_options(source, target, message):
    with pytest.raises(UserError, match=message):
        CorpusSelection(source, target).open()
