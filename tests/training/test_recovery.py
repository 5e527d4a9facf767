"""A folder that has lost files keeps its model, or gets one back."""

import json
import shutil

import pytest

from keras_transformer import Translator
from keras_transformer.cli.main import app
from keras_transformer.errors import UserError
from keras_transformer.models import store
from keras_transformer.training import best_model, checkpoints
from keras_transformer.training.checkpoints import Checkpoint
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.preparation import PreparedData
from tests.compatibility.support import TRAIN
from tests.model.support import small_model
from tests.support import ROOT

SETTINGS = {"validate_every": 2, "valid_size": 2, "beam_size": 1, "average": 3, "peak_rate": 0.01}


class Killed(BaseException):
    pass


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def again(train, corpus):
    return lambda steps=6, **more: train(*corpus, "--steps", steps, "--save-every", 2, **SETTINGS | more)


@pytest.fixture
def finished(again, folder, once):
    """The manifest of the run in `folder`, which has ended with its best model at step 6."""

    def make(keep):
        again()
        shutil.move(folder, keep / "model")

    shutil.copytree(once("recovery", make) / "model", folder)
    assert manifest(folder)["history"]["scores"]["step"] == 6
    return manifest(folder)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def saved(folder):
    return checkpoints.saved(folder / "training/checkpoints")


def unfinish(folder):
    record = folder / "training/run.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"finished": None}))


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize("harm", [cut, lambda path: path.unlink()], ids=["cut", "deleted"])
def test_a_run_that_has_lost_its_checkpoints_is_refused_and_keeps_its_model(again, folder, finished, harm):
    unfinish(folder)
    for path in saved(folder).values():
        harm(path)
    for _ in range(2):
        with pytest.raises(UserError, match=r"deleted or damaged.*Train into another folder"):
            again()
    assert manifest(folder) == finished


def test_an_older_checkpoint_does_not_bring_back_a_worse_model(again, folder, finished):
    for step in (4, 6):
        saved(folder)[step].unlink()
    log = again(steps=3)
    assert "the model of step 6 is better, and stays" in log
    assert manifest(folder) == finished
    (scores,) = finished["history"]["scores"]["validation"].values()
    assert f"validation loss {scores['loss']:.3f}" in log.splitlines()[-1]


def test_a_kill_between_the_model_and_the_first_checkpoint_loses_nothing(
    again, folder, finished, monkeypatch
):
    def kill(*_):
        raise Killed

    shutil.rmtree(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write", kill)
        with pytest.raises(Killed):
            again()
    assert manifest(folder)["history"]["scores"]["step"] == 2
    again()
    assert manifest(folder) == finished


@pytest.mark.parametrize("harm", [cut, lambda path: path.unlink()], ids=["cut", "deleted"])
@pytest.mark.parametrize("pattern", ["weights-*", "tokenizer-*", "manifest.json", "training/*.model"])
def test_a_damaged_model_is_rebuilt_as_it_was(again, folder, finished, pattern, harm):
    for path in list(folder.glob(pattern)):
        harm(path)
    log = again()
    assert ("is rebuilt" in log) == ("training" not in pattern)
    assert "not the best" not in log
    assert manifest(folder) == finished
    Translator.load(folder)


def test_the_reported_model_is_rebuilt_even_if_another_checkpoint_scores_higher(
    again, folder, finished, monkeypatch
):
    monkeypatch.setattr(best_model, "is_better", lambda result, best: best is None)  # the oldest wins
    next(folder.glob("weights-*")).unlink()
    assert "is lost" not in again()
    assert manifest(folder) == finished


def test_a_finished_run_stores_new_search_defaults_and_names_the_settings_that_stay(again, folder, finished):
    log = again(length_penalty=0.3, clip_norm=2)
    assert "Changed for the rest of the run: length_penalty=0.3, clip_norm=2." in log
    assert "Kept" not in log
    assert manifest(folder) == finished | {"search": finished["search"] | {"length_penalty": 0.3}}
    assert "Kept from an earlier start: clip_norm=2, length_penalty=0.3." in again()


def test_a_refused_command_changes_no_setting(again, folder, finished, capsys):
    shutil.rmtree(folder / "training/checkpoints")
    with pytest.raises(UserError, match="deleted or damaged"):
        again(clip_norm=2)
    assert "Changed" not in capsys.readouterr().err
    assert Plan.read(RunFolder(folder)).recipe.clip_norm is None


def test_a_damaged_record_advises_going_on_from_the_model_only_if_it_loads(again, folder, finished):
    cut(folder / "training/run.json")
    with pytest.raises(UserError, match=r"run.json is damaged \([^(]*line.*to go on from this model"):
        again()
    (folder / "manifest.json").unlink()
    with pytest.raises(UserError, match=r"Train into another folder\.$"):
        again()


def test_a_lesser_model_is_announced_as_one_and_none_is_an_error(again, folder, finished):
    next(folder.glob("weights-*")).unlink()
    saved(folder)[6].unlink()
    assert "not the best model that was reported. That of step 6" in again(steps=5)
    cut(next(folder.glob("weights-*")))
    shutil.rmtree(folder / "training/checkpoints")
    with pytest.raises(UserError, match="no checkpoint is left"):
        again(steps=5)


def test_another_model_in_the_runs_folder_is_not_replaced(again, folder, finished):
    other = Translator(small_model(vocab_size=400), Translator.load(folder).tokenizer)
    store.save(folder, other.bundle)  # `Translator.save` refuses this, but 0.2.0's did not
    theirs = manifest(folder)
    with pytest.raises(UserError, match=r"its run did not write: its \w+ is \w+, not \w+\."):
        again(steps=8)
    assert manifest(folder) == theirs
    (folder / "manifest.json").unlink()
    with pytest.raises(UserError, match="its run did not write"):
        again(steps=8)


@pytest.mark.parametrize("name", ["corpus-0/target.ids", "corpus-0/source.lengths", "validation-0.jsonl"])
def test_prepared_data_that_changed_at_the_same_size_is_prepared_again(again, folder, finished, name):
    path = folder / "training/data" / name
    content = path.read_bytes()
    reversed_words = b"".join(content[at : at + 4] for at in range(len(content) - 4, -1, -4))
    path.write_bytes(content.replace(b"i", b"o") if "jsonl" in name else reversed_words)
    assert "is prepared again" in again()
    assert path.read_bytes() == content


def test_zeroed_data_is_noticed_in_a_run_that_has_no_checksums(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/compatibility/version_1", tmp_path / "old"))
    run = RunFolder(tmp_path / "old/run")
    assert PreparedData.find(run.data).holds_only_text(Plan.read(run).config)
    content = (path := run.data / "corpus-0/target.ids").read_bytes()
    path.write_bytes(bytes(len(content)))
    with pytest.raises(UserError, match="at step 501 already"):  # which saves the training
        app([*TRAIN, "--steps", "1"], standalone_mode=False)
    assert path.read_bytes() == content
