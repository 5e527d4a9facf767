"""Release 0.2.0 applied `--encoding` only to files that were not Unicode. Its runs on a mix still resume."""

import shutil

import pytest

from keras_transformer import ParallelCorpus
from keras_transformer.data.generated import generated_pairs
from keras_transformer.data.readers import tables
from keras_transformer.errors import UserError
from keras_transformer.training import checkpoints, planning
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.inputs import Inputs, differing_kind
from keras_transformer.training.plan import RunFolder
from keras_transformer.training.preparation import find_or_prepare

PAIRS = [(f"{source} coffee", f"{target} Café für Jürgen") for source, target in generated_pairs(90)]
SETTINGS = {"preset": "tiny", "vocab_size": 400, "holdout": 0}


def table(path, pairs, encoding):
    path.write_text("".join(f"{one}\t{other}\n" for one, other in [("en", "de"), *pairs]), encoding=encoding)
    return path


def tokenised(folder):
    return {path: path.read_bytes() for path in folder.data.glob("corpus-*/*")}


@pytest.mark.parametrize(
    ("encoding", "ending", "refusal"),
    [
        ("utf-8-sig", "", "other training data.*`encoding` applies.*leave that out"),
        ("utf-16", "", "other training data.*`encoding` applies.*leave that out"),
        (
            "utf-8",
            " “so”",
            "is Unicode.*encoding='cp1252'. Leave that out",
        ),  # the closing quote has byte 0x9D
    ],
)
def test_a_run_on_a_mix_is_recognised_without_the_flag(tmp_path, monkeypatch, encoding, ending, refusal):
    legacy = table(tmp_path / "legacy.tsv", PAIRS[:45], "cp1252")
    unicode = table(tmp_path / "unicode.tsv", [(one + ending, other) for one, other in PAIRS[45:]], encoding)
    folder, read_lines = RunFolder(tmp_path / "model"), tables.read_lines

    def inputs(named):
        return Inputs([ParallelCorpus.from_file(path, encoding=named) for path in (legacy, unicode)])

    def read_as_before(file, named):
        return read_lines(file, named if file.path == legacy else None)

    with monkeypatch.context() as patch, folder.claimed():
        patch.setattr(tables, "read_lines", read_as_before)
        plan, _ = planning.plan_new_run(inputs("cp1252"), None, SETTINGS, folder, Cluster())
    data = tokenised(folder)
    # A run with nothing to lose starts afresh, since the flag may have been a mistake.
    assert planning.recorded_plan(inputs(None), None, SETTINGS, folder) is None

    monkeypatch.setattr(RunFolder, "has_model", True)
    with pytest.raises(UserError, match=refusal):
        planning.recorded_plan(inputs("cp1252"), None, SETTINGS, folder)
    assert planning.recorded_plan(inputs(None), None, SETTINGS, folder).data_key == plan.data_key
    shutil.rmtree(folder.data)
    find_or_prepare(inputs(None), plan, folder.data, folder.data)
    assert tokenised(folder) == data


def test_the_command_goes_on_without_the_flag(train, tmp_path):
    args = ["--corpus", table(tmp_path / "a.tsv", PAIRS, "cp1252"), "--set", "holdout=0"]
    train(*args, "--encoding", "cp1252", "--steps", 1)
    log = train(*args, "--steps", 2)
    assert "keeps the text that it read then" in log
    assert "Resuming from step 1" in log
    assert max(checkpoints.saved(tmp_path / "model/training/checkpoints")) == 2


@pytest.mark.parametrize(
    ("kind", "read_as"),
    [
        ("training", lambda name: f"parallel text; Options(languages=None, encoding={name!r}, columns=None)"),
        ("back-translated", lambda name: name),
    ],
)
def test_an_encoding_may_be_left_out_but_not_added_or_changed(kind, read_as):
    def data(encoding, content="a"):
        return {kind: [{"name": "file", "read_as": read_as(encoding), "sha256": [content]}]}

    assert differing_kind(data("cp1252"), data("cp1252")) is None
    assert differing_kind(data("cp1252"), data(None)) is None
    assert differing_kind(data("cp1252"), data("cp1251")) == kind
    assert differing_kind(data(None), data("cp1252")) == kind
    assert differing_kind(data("cp1252"), data(None, content="b")) == kind
    assert differing_kind(data("cp1252"), {}) == kind
