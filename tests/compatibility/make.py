"""Writes the fixture of a format version: `python -m tests.compatibility.make FOLDER`.

FOLDER must hold a recipe.toml and nothing else. A released version's fixture is never written again.
"""

import gzip
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

from keras_transformer import Transformer, TransformerConfig, Translator, WarmupSchedule
from keras_transformer.data.generated import generated_pairs
from tests.bert.support import small_bert
from tests.compatibility.support import TRAIN, classify, resume, step_keras_file
from tests.support import environment, write_pairs


def interrupted_run(folder):
    """Trains until the first validation has saved a model, and presses Ctrl-C. Returns the step."""
    run = folder / "run"
    words = [sys.executable, "-m", "keras_transformer", *TRAIN]
    with subprocess.Popen(words, cwd=folder, env=environment()) as process:
        while process.poll() is None and not (run / "manifest.json").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    shutil.rmtree(run / "tensorboard")  # nothing reads these back, and they are large
    (run / "curves.png").unlink()
    shutil.rmtree(run / "training/.keras-transformer")  # the lock
    (checkpoint,) = (run / "training/checkpoints").iterdir()
    return int(checkpoint.stem.removeprefix("step-"))


def record_run(folder):
    pairs = generated_pairs(166)
    write_pairs(folder / "train", pairs[6:])
    step = interrupted_run(folder)
    sources, targets = map(list, zip(*pairs[:6], strict=True))
    translator = Translator.load(folder / "run")
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch) / "copy")
        _, resumed = resume(copy, step + 10)
    return {
        "sources": sources,
        "targets": targets,
        "ids": translator.tokenizer.encode(sources),
        "translations": translator.translate(sources),
        "log_probabilities": [pair.log_probability for pair in translator.score(sources, targets)],
        "step": step,
        "resumed": resumed,
    }


def record_keras_file(folder):
    keras.utils.set_random_seed(0)
    config = TransformerConfig(vocab_size=8, num_layers=1, d_model=4, d_ff=8, num_heads=2)
    model = Transformer(config)
    model.compile(keras.optimizers.Adam(WarmupSchedule(4, warmup_steps=10)), jit_compile=False)
    rows = np.random.default_rng(0).integers(4, 8, (3, 2, 3))
    model.fit((rows[0], rows[1]), rows[2], epochs=3, verbose=0)
    packed = save_packed(model, folder / "model.keras.gz")
    return {"rows": rows.tolist(), **step_keras_file(packed, rows.tolist())}


def record_bert(folder):
    bert = small_bert(d_model=4, d_ff=4, max_positions=8, labels=["bad", "good"])
    return classify(save_packed(bert, folder / "bert.keras.gz"))


def save_packed(model, packed):
    """Nearly all of a small `.keras` file is HDF5's padding."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save(path := Path(scratch) / packed.stem)
        packed.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    return packed


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if [path.name for path in folder.iterdir()] != ["recipe.toml"]:
        sys.exit(__doc__)
    recorded = {
        "keras_file": record_keras_file(folder),
        "run": record_run(folder),
        "bert": record_bert(folder),
    }
    entries = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
    (folder / "recorded.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
