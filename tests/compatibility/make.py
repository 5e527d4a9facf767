"""Writes the fixture of a format version: `python -m tests.compatibility.make FOLDER`.

FOLDER must hold a recipe.toml. Only the parts that it lacks are written: a released one never changes.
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

from keras_transformer import SequenceLoss, Transformer, TransformerConfig, Translator, WarmupSchedule, layers
from keras_transformer.data.generated import generated_pairs
from tests.bert.support import small_bert
from tests.compatibility.support import LORA, TRAIN, classify, outputs, resume, step_keras_file
from tests.support import command, environment, lines, write_pairs

LATER = {"positions": "rotary", "num_key_value_heads": 1, "gated": True, "tie_embeddings": False}


def interrupted_run(folder, train=TRAIN):
    """Trains until the first validation has saved a model, and presses Ctrl-C. Returns the step."""
    run = folder / train[-1]

    def validated():
        rows = lines(run / "metrics.jsonl") if (run / "manifest.json").exists() else []
        return any('"validation"' in row and '"step": 0,' not in row for row in rows)

    words = [sys.executable, "-m", "keras_transformer", *train]
    with subprocess.Popen(words, cwd=folder, env=environment()) as process:
        while process.poll() is None and not validated():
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


def record_keras_file(folder, lora_rank=None, **options):
    keras.utils.set_random_seed(0)
    config = TransformerConfig(vocab_size=8, num_layers=1, d_model=4, d_ff=8, num_heads=2, **options)
    model = Transformer(config)
    if lora_rank:
        model.enable_lora(lora_rank)
    model.compile(keras.optimizers.Adam(WarmupSchedule(4, warmup_steps=10)), jit_compile=False)
    rows = np.random.default_rng(0).integers(4, 8, (3, 2, 3))
    model.fit((rows[0], rows[1]), rows[2], epochs=3, verbose=0)
    packed = save_packed(model, folder / "model.keras.gz")
    return {"rows": rows.tolist(), **step_keras_file(packed, rows.tolist())}


def record_adapters(folder):
    return record_keras_file(folder / "adapters", lora_rank=2, **LATER)


def record_bert(folder):
    bert = small_bert(d_model=4, d_ff=4, max_positions=8, labels=["bad", "good"])
    return classify(save_packed(bert, folder / "bert.keras.gz"))


def record_own_model(folder):
    """A user's functional model of our layers, with Keras masks."""
    keras.utils.set_random_seed(0)
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    embed, positions = layers.TokenEmbedding(8, 4), layers.PositionalEncoding("learned", 4)
    memory = layers.Encoder(2, d_ff=8, num_heads=2, dropout=0.0, window=1)(positions(embed(source)))
    decoder = layers.Decoder(2, d_ff=8, num_heads=2, dropout=0.0, norm="pre", relative_buckets=4)
    model = keras.Model((source, target), embed(decoder(embed(target), memory), reverse=True))
    model.compile(keras.optimizers.Adam(WarmupSchedule(4, warmup_steps=10)), SequenceLoss())
    rows = np.random.default_rng(0).integers(4, 8, (3, 2, 3))
    rows[0, 0, -1] = 0
    model.fit((rows[0], rows[1]), rows[2], epochs=3, verbose=0)
    packed = save_packed(model, folder / "own_model/model.keras.gz")
    return {"rows": rows.tolist(), **step_keras_file(packed, rows.tolist())}


def record_export(folder):
    translator = Translator.load(folder / "run")
    with tempfile.TemporaryDirectory() as scratch:
        translator.export(scratch)
        shutil.make_archive(folder / "export/versions", "xztar", scratch)
    return outputs(translator, *unseen_pairs())


def record_onnx(folder):
    """The model with the later options in float32 and in int8, as versions 1 and 2."""
    recorded = {}
    with tempfile.TemporaryDirectory() as scratch:
        for version, quantization in ("1", "float32"), ("2", "int8"):
            flags = "--format=onnx", f"--quantization={quantization}"
            command("export", folder / "later/model", scratch, *flags)
            recorded[version] = outputs(Translator.load(Path(scratch) / version), *unseen_pairs())
        shutil.make_archive(folder / "onnx/versions", "xztar", scratch)
    return recorded


def record_relative(folder):
    """A model folder with T5's options."""
    sizes = {"relative_buckets": 8, "max_distance": 16}
    return trained_with(folder, "relative", positions="relative", **sizes, rms_norm=True, use_bias=False)


def record_later(folder):
    """A model folder with the options that came after the paper, and its tokenizer on its own."""
    recorded = trained_with(folder, "later", **LATER)
    Translator.load(folder / "later/model").tokenizer.save(folder / "later/tokenizer.json")
    return recorded


def trained_with(folder, part, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        flags = (f"--set={name}={str(value).lower()}" for name, value in settings.items())
        command(*TRAIN[:-1], scratch, *flags, "--steps", 500, cwd=folder)
        translator = Translator.load(scratch)
    translator.save(folder / part / "model")
    return outputs(translator, *unseen_pairs())


def record_lora(folder):
    settings = "lora_rank = 2", "steps = 100_000", "tokens = 512", "xla = false", "holdout = 0.05"
    schedule = "peak_rate = 0.005", 'decay = "inverse_sqrt"', "validate_every = 100", "save_every = 100_000"
    (folder / "lora/recipe.toml").write_text("".join(f"{line}\n" for line in (*settings, *schedule)))
    step = interrupted_run(folder, LORA)
    with tempfile.TemporaryDirectory() as scratch:
        _, resumed = resume(shutil.copytree(folder, Path(scratch) / "copy"), step + 10, LORA)
    translator = Translator.load(folder / "lora/run")
    return {"step": step, "resumed": resumed, "outputs": outputs(translator, *unseen_pairs())}


def unseen_pairs():
    return map(list, zip(*generated_pairs(166)[:6], strict=True))


def save_packed(model, packed):
    """Nearly all of a small `.keras` file is HDF5's padding."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save(path := Path(scratch) / packed.stem)
        packed.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    return packed


def write_record(folder, recorded):
    entries = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
    (folder / "recorded.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if not (folder / "recipe.toml").exists():
        sys.exit(__doc__)
    if not (folder / "recorded.json").exists():
        first = {"keras_file": record_keras_file, "run": record_run, "bert": record_bert}
        write_record(folder, {name: record(folder) for name, record in first.items()})
    keras_files, runs = (record_own_model, record_adapters), (record_relative, record_later, record_lora)
    for record in (*keras_files, *runs, record_export, record_onnx):
        part = folder / record.__name__.removeprefix("record_")
        if not part.exists():
            part.mkdir()
            write_record(part, record(folder))
