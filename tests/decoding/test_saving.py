"""What `save`, `import` and `export` do to a folder that is in use."""

import dataclasses
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from keras_transformer import Translator, artifacts, atomic
from keras_transformer.artifacts import Kind, read_manifest
from keras_transformer.cli.export import _test_pairs
from keras_transformer.data.selection import CorpusSelection
from keras_transformer.errors import UserError
from keras_transformer.export.onnx_model import export_onnx
from keras_transformer.export.versions import NewVersion
from keras_transformer.languages.choosing import offering
from keras_transformer.languages.directions import Directions
from keras_transformer.models.stored import read_folder
from keras_transformer.training.preparation import PreparedData
from tests.compatibility.support import VERSION_3
from tests.model.support import small_model
from tests.support import command, environment, lines

MODEL = VERSION_3 / "model"
EN_DE, DE_EN, EN_FR = ("en", "de"), ("de", "en"), ("en", "fr")

# Each writer says when it is ready, and waits for a line, so that they all start together.
WRITER = """
import os, signal, sys, time
from pathlib import Path
from keras_transformer import artifacts
from keras_transformer.export.versions import NewVersion

kind, folder, mark = sys.argv[1], Path(sys.argv[2]), sys.argv[3]

def linger():
    if mark == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)

class Weights:
    def __iter__(self):
        yield mark.encode()
        if any(folder.glob(".*.partial")):
            linger()

print(flush=True)
input()
if kind == "model":
    settings = artifacts.read_manifest(Path(sys.argv[4]))
    artifacts.write_model(folder, settings, {"weights": Weights(), "tokenizer": mark.encode()})
else:
    with NewVersion(folder, artifacts.Kind.ONNX, None).writing() as (scratch, _):
        scratch.mkdir()
        (scratch / mark).touch()
        linger()
"""


def write_at_once(kind, folder, *marks):
    """The exit statuses of a process for each mark."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment(), "bufsize": 0}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, kind, folder, mark, MODEL], **pipes) for mark in marks
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
    for writer in writers:
        writer.communicate(timeout=60)
    return [writer.returncode for writer in writers]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def untrained(translator, seed):
    return Translator(small_model(seed, vocab_size=400), translator.tokenizer)


def change(translator):
    """Stands for more training."""
    table = translator.model.embedding.table
    table.assign(table + 1)


def test_writers_of_a_model_take_turns_and_clear_up_after_a_killed_one(tmp_path):
    assert write_at_once("model", tmp_path, "killed") == [-signal.SIGKILL]
    assert list(tmp_path.glob(".*.partial"))
    with atomic.writing(tmp_path / "output.txt") as unrelated:
        unrelated.write_text("mine")
        assert write_at_once("model", tmp_path, "a", "b", "c") == [0, 0, 0]
    _, files = artifacts.read_model(tmp_path)
    assert files["weights"] == files["tokenizer"]
    assert len(names(tmp_path)) == 4
    assert (tmp_path / "output.txt").read_text() == "mine"


def test_exports_at_once_each_get_a_version_and_clear_up_after_a_killed_one(tmp_path):
    assert write_at_once("export", tmp_path, "killed") == [-signal.SIGKILL]
    assert list(tmp_path.glob(".*.partial"))
    assert write_at_once("export", tmp_path, "a", "b", "c") == [0, 0, 0]
    assert names(tmp_path) == ["1", "2", "3"]
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["a", "b", "c"]


def test_of_two_models_that_are_saved_at_once_one_is_refused(translator, tmp_path):
    rivals = [untrained(translator, seed) for seed in (0, 1)]
    with ThreadPoolExecutor() as pool:
        saves = [pool.submit(one.save, tmp_path / "model") for one in rivals]
    assert sorted(type(save.exception()).__name__ for save in saves) == ["NoneType", "UserError"]
    assert names(tmp_path) == ["model", "model-2"]
    read_folder(tmp_path / "model")


def test_another_model_stays_unless_overwritten_and_the_refused_one_is_not_lost(translator, tmp_path):
    folder, second = tmp_path / "ende", untrained(translator, 1)
    untrained(translator, 0).save(folder)
    before = contents(folder)
    for _ in range(2):
        with pytest.raises(UserError, match=r"another model.*overwrite=True.*saved in .*ende-2 instead"):
            second.save(folder)
    assert contents(folder) == before
    assert names(tmp_path) == ["ende", "ende-2"]
    second.save(folder, overwrite=True)
    assert read_manifest(folder) == read_manifest(tmp_path / "ende-2")


def test_a_model_replaces_its_earlier_states(translator, tmp_path):
    folder, first, seen = tmp_path / "ende", untrained(translator, 0), set()

    def train_and_save(one):
        change(one)
        one.save(folder)
        seen.add(artifacts.weights_hash(read_manifest(folder)))

    train_and_save(first)
    train_and_save(first)
    loaded = Translator.load(folder, engine="tensorflow")
    train_and_save(Translator(loaded.model, loaded.tokenizer))
    train_and_save(loaded)
    assert len(seen) == 4
    with pytest.raises(UserError, match="another model"):  # it would undo the other copy's training
        first.save(folder)


def test_a_run_is_never_replaced(trained, tmp_path):
    run = shutil.copytree(trained / "model", tmp_path / "run")
    loaded = Translator.load(run, engine="tensorflow")
    loaded.save(run)
    before = contents(run)
    change(loaded)
    for other in (loaded, untrained(loaded, 0)):
        with pytest.raises(UserError, match="holds a run of `train`, which is never replaced"):
            other.save(run, overwrite=True)
    assert contents(run) == before
    (run / "manifest.json").unlink()  # as before its first validation
    with pytest.raises(UserError, match="holds a run"):
        loaded.save(run)


def test_a_model_is_not_saved_into_an_export(translator, tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(UserError, match="one version of an export"):
        translator.save(tmp_path)


def test_a_runs_model_is_shared_without_its_text(trained, tmp_path):
    Translator.load(trained / "model").save(tmp_path)
    assert [name.partition("-")[0] for name in names(tmp_path)] == ["manifest.json", "tokenizer", "weights"]
    stored = b"".join(contents(tmp_path).values())
    assert not [line for line in lines(trained / "valid.en") if len(line) > 20 and line.encode() in stored]


def export(base_path, directions, **options):
    info, weights = read_folder(MODEL)
    info = dataclasses.replace(info, directions=directions)
    return export_onnx(info, weights, base_path, "float32", None, **options).name


@pytest.mark.parametrize(
    ("served", "new", "refusal"),
    [
        (Directions(EN_DE), Directions(DE_EN), "en to de by default, and this model de to en"),
        (Directions(EN_DE), Directions(), "languages are not recorded"),
        (Directions(EN_DE), offering([EN_FR, EN_DE]), "by default, and this model en to fr"),
        (offering([EN_DE, EN_FR]), Directions(EN_DE), "en to fr, and this model does not"),
        (Directions(("en", "zh")), offering([("en", "zh-hant"), ("en", "zh")]), "en to zh-hant"),
        (Directions(EN_DE), Directions(("en-US", "deu")), None),
        (Directions(EN_DE), offering([EN_DE, DE_EN]), None),
        (Directions(), Directions(EN_DE), None),
    ],
)
def test_a_version_keeps_the_served_directions_unless_asked_not_to(tmp_path, served, new, refusal):
    export(tmp_path, served)
    if refusal:
        with pytest.raises(UserError, match=f"{refusal}.*change_directions=True"):
            export(tmp_path, new)
    assert export(tmp_path, new, change_directions=bool(refusal)) == "2"
    assert export(tmp_path, new) == "3"


def test_the_command_and_an_export_that_was_overtaken_check_the_directions_too(tmp_path):
    slow = NewVersion(tmp_path, Kind.ONNX, Directions(EN_DE))
    export(tmp_path, Directions(EN_FR))
    with pytest.raises(UserError, match="en to fr by default"), slow.writing():
        pass
    words = "export", MODEL, tmp_path, "--format=onnx"
    assert "--change-directions" in command(*words, status=1).stderr
    assert command(*words, "--change-directions").stdout == f"{tmp_path / '2'}\n"


def test_an_inexact_export_is_checked_on_a_few_hundred_pairs_from_every_set(trained, monkeypatch):
    class Prepared:
        def __init__(self):
            self.validation = {name: [(f"{name} {row}", "") for row in range(3000)] for name in "ab"}
            self.languages = {}

    monkeypatch.setattr(PreparedData, "find", lambda _: Prepared())
    pairs, _ = _test_pairs(trained / "model", read_folder(trained / "model")[0], CorpusSelection())
    assert len(pairs) == 300
    assert {("a 0", ""), ("b 2980", "")} <= set(pairs)
