"""Writes the fixture of format version 2, which adds directions.

    python -m tests.compatibility.make_version_2

Only the parts that it lacks are written: a released one never changes.
"""

import dataclasses
import shutil
import tempfile
from pathlib import Path

import keras

from keras_transformer import Transformer, TransformerConfig, Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.languages.directions import Directions, Group, TaskPrompt
from keras_transformer.text.byte_pairs import ALPHABET, BytePairTokenizer
from tests.compatibility.make import interrupted_run, record_keras_file, write_record
from tests.compatibility.support import BOTH_WAYS, SYNTHETIC, outputs, resume, tagged_pairs
from tests.support import command, write_pairs

FOLDER = Path(__file__).parent / "version_2"
OPTIONS = {
    "activation": "gelu_tanh",
    "embedding_norm": True,
    "scale_embeddings": False,
    "positions": "fairseq",
}


def record_trained(part):
    """A run in two directions, stopped part-way."""
    write_pairs(part / "train", generated_pairs(166)[6:])
    shutil.copy(FOLDER.parent / "version_1/recipe.toml", part)
    step = interrupted_run(part, BOTH_WAYS)
    with tempfile.TemporaryDirectory() as scratch:
        _, resumed = resume(shutil.copytree(part, Path(scratch) / "copy"), step + 10, BOTH_WAYS)
    return {
        "step": step,
        "resumed": resumed,
        "outputs": outputs(Translator.load(part / "run"), *tagged_pairs()),
    }


def record_exports(part):
    """Of that run's model, whose outputs they give."""
    for kind in ("savedmodel", "onnx"):
        with tempfile.TemporaryDirectory() as scratch:
            command("export", FOLDER / "trained/run", scratch, "--format", kind)
            shutil.make_archive(part / kind, "xztar", scratch)
    return {}


def record_imported(part):
    """Random weights, with the imported families' options: byte-level BPE, and a mark on each side."""
    keras.utils.set_random_seed(0)
    merges = [("Ġ", "h"), ("e", "n"), ("Ġh", "a")]
    pieces = ["<pad>", "<unk>", "<s>", "</s>", "en", "Ġh", "Ġha", "<en>", "<de>", *ALPHABET]
    tokenizer = BytePairTokenizer.of({one: i for i, one in enumerate(pieces)}, merges, [0, 2, 3, 7, 8], 1)
    sizes = {"vocab_size": len(pieces), "num_layers": 1, "d_model": 8, "d_ff": 8, "num_heads": 2}
    bundle = Translator(Transformer(TransformerConfig(**sizes, **OPTIONS)), tokenizer).bundle
    group = Group(
        *({"en": TaskPrompt(**{mark: 7}), "de": TaskPrompt(**{mark: 8})} for mark in TaskPrompt._fields[1:])
    )
    directions = Directions(("en", "de"), groups=(group,))
    translator = Translator.from_bundle(dataclasses.replace(bundle, directions=directions))
    translator.save(part / "model")
    return {"log_probabilities": [pair.log_probability for pair in translator.score(*tagged_pairs())]}


def record_options(part):
    return record_keras_file(part, **OPTIONS)


def record_synthetic(part):
    """A run with Muon, varied pairs and back-translations by the first run's model, stopped part-way."""
    pairs = generated_pairs(166)[6:]
    write_pairs(part / "train", pairs[:100])
    (part / "more.de").write_text("".join(f"{german}\n" for _, german in pairs[100:]), encoding="utf-8")
    shutil.copy(FOLDER.parent / "version_1/recipe.toml", part)
    shutil.copytree(FOLDER / "trained/run", part / "reverse")
    step = interrupted_run(part, SYNTHETIC)
    with tempfile.TemporaryDirectory() as scratch:
        _, resumed = resume(shutil.copytree(part, Path(scratch) / "copy"), step + 10, SYNTHETIC)
    shutil.rmtree(part / "reverse")
    return {"step": step, "resumed": resumed}


if __name__ == "__main__":
    for record in (record_trained, record_exports, record_imported, record_options, record_synthetic):
        part = FOLDER / record.__name__.removeprefix("record_")
        if not part.exists():
            part.mkdir(parents=True)
            write_record(part, record(part))
