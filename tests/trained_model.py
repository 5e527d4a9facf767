"""The small English-to-German model behind the `trained` fixture, and its corpus.

Most tests only need a model that translates, so they share trained_model.tar.xz, which release 0.1.0 wrote.
To write it again with the code in this checkout:

    python -m tests.trained_model
"""

import tarfile
import tempfile
from pathlib import Path

from keras_transformer.data.generated import generated_pairs
from tests.support import SMALL_MODEL, command, write_pairs

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
LEFT_OUT = {"checkpoints", "tensorboard", "curves.png"}  # large, and only tests of training read them


def write_corpus(folder):
    pairs = generated_pairs(6200)
    for name, part in {"test": pairs[:100], "valid": pairs[100:200], "train": pairs[200:]}.items():
        write_pairs(folder / name, part)


def train(folder):
    """Writes the corpus, the run `model` that the real command trains on it, and that command's train.log."""
    write_corpus(folder)
    corpus = ["--source", "train.en", "--target", "train.de"]
    valid = ["--valid-source", "valid.en", "--valid-target", "valid.de"]
    sizes = ["--set=d_model=64", "--set=d_ff=128", "--set=tokens=1024", "--set=peak_rate=0.01"]
    arguments = [*corpus, *valid, *SMALL_MODEL, *sizes, "--steps", 700, "--out", "model"]
    done = command("train", *arguments, cwd=folder, fresh=True)  # a test checks that its start-up is quiet
    (folder / "train.log").write_text(done.stderr)


def unpack(folder):
    """Writes the corpus, and the stored `model`."""
    write_corpus(folder)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")


def pack(model):
    def entry(info):
        info.uname = info.gname = ""
        return None if Path(info.name).name in LEFT_OUT else info

    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(model, "model", filter=entry)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch))
        pack(Path(scratch) / "model")
