"""Wrote version_3, with the code of release 0.3.0: python -m tests.compatibility.make_version_3

The model is that of version_2/trained, with the field that version 3 adds.
"""

import dataclasses
import json
import tarfile
import tempfile
from pathlib import Path

from keras_transformer import Translator
from keras_transformer.artifacts import write_model
from keras_transformer.models.stored import read_folder
from tests.compatibility.support import VERSION_2, VERSION_3, tagged_pairs
from tests.support import command


def portable(entry):
    entry.uname = entry.gname = ""
    entry.uid = entry.gid = entry.mtime = 0
    return entry


if __name__ == "__main__":
    VERSION_3.mkdir()  # This fails if the fixture exists, which must never be written again.
    info, weights = read_folder(VERSION_2 / "trained/run")
    info = dataclasses.replace(info, search={**info.search, "trusted_length": 48})
    write_model(VERSION_3 / "model", *info.serialize(weights))
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(VERSION_3 / "onnx.tar.xz", "w:xz") as archive:
        command("export", VERSION_3 / "model", scratch, "--format", "onnx")
        archive.add(Path(scratch, "1"), "1", filter=portable)
    scores = Translator.load(VERSION_3 / "model", engine="onnx").score(*tagged_pairs())
    record = {"search": info.search, "log_probabilities": [pair.log_probability for pair in scores]}
    (VERSION_3 / "recorded.json").write_text(json.dumps(record) + "\n")
