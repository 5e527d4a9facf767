"""What was stored in format version 3 still opens. If one of these fails, mend the code, not the fixture."""

import shutil

import pytest

from keras_transformer import Translator
from keras_transformer.artifacts import model_manifest_in
from tests.compatibility.make_run_3 import RUN_3, hash_of_batches
from tests.compatibility.support import VERSION_3, recorded, tagged_pairs


@pytest.mark.parametrize("kind", ["model", "export"])
def test_a_model_with_a_trusted_length_and_its_export_score_as_they_did(tmp_path, kind):
    shutil.unpack_archive(VERSION_3 / "onnx.tar.xz", tmp_path, filter="data")
    folder, wanted = VERSION_3 / "model" if kind == "model" else tmp_path / "1", recorded(VERSION_3)
    assert model_manifest_in(folder)["search"] == wanted["search"]
    assert wanted["search"]["trusted_length"] == 48
    translator = Translator.load(folder, engine="onnx")
    assert translator.directions == [("en", "de"), ("de", "en")]
    found = [pair.log_probability for pair in translator.score(*tagged_pairs())]
    assert found == pytest.approx(wanted["log_probabilities"], rel=1e-4)


def test_a_run_prepares_and_packs_its_pairs_as_it_did(tmp_path):
    shutil.unpack_archive(RUN_3, tmp_path, filter="data")
    assert hash_of_batches(tmp_path) == (tmp_path / "batches.txt").read_text()
