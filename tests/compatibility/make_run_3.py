"""Wrote run_3.tar.xz, with the code of release 0.3.0: python -m tests.compatibility.make_run_3

It holds a run's record of version 3 with its corpus, which has markup, paragraphs and a few long sentences.
`batches.txt` is a hash of the batches that the run trained on.
"""

import hashlib
import tarfile
import tempfile
from pathlib import Path

from keras_transformer import ParallelCorpus, train
from keras_transformer.data.generated import generated_pairs
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.preparation import find_or_prepare
from tests.compatibility.make_version_3 import portable

RUN_3 = Path(__file__).with_name("run_3.tar.xz")
_FORMS = ["{}"] * 20 + ["<b>{}</b>", "%s: {}", "{0} {0}"] * 3


def hash_of_batches(root):
    corpus, folder = ParallelCorpus.from_file(root / "pairs.tsv"), RunFolder(root / "run")
    inputs, plan = Inputs([corpus], hold_out_of=[corpus]), Plan.read(folder)
    batches = plan.batches(inputs, find_or_prepare(inputs, plan, folder.data, folder.data).corpora)
    found = [batches.batch(number) for number in range(2 * len(batches))]
    assert len({targets.shape for _, targets in found}) > 1
    return hashlib.sha256(repr([[x.tolist() for x in (*xs, y)] for xs, y in found]).encode()).hexdigest()


if __name__ == "__main__":
    pairs = generated_pairs(600)
    pairs = [[_FORMS[at % len(_FORMS)].format(text) for text in pair] for at, pair in enumerate(pairs)]
    pairs += [[", ".join([text.rstrip(".")] * 9) for text in pair] for pair in generated_pairs(3)]
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(RUN_3, "x:xz") as archive:
        root = Path(scratch)
        (root / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in [("en", "de"), *pairs]), "utf-8")
        sizes = {"num_layers": 1, "d_model": 16, "d_ff": 16, "vocab_size": 400, "tokens": 512}
        train(ParallelCorpus.from_file(root / "pairs.tsv"), root / "run", steps=1, xla=False, **sizes)
        (root / "batches.txt").write_text(hash_of_batches(root))
        kept = (f"run/training/{name}" for name in ("run.json", "source.model", "target.model"))
        for name in ("pairs.tsv", "batches.txt", *kept):
            archive.add(root / name, name, filter=portable)
