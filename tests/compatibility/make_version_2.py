"""Wrote families/, runs/, later_exports/ and keras_files/ in version_2, with the code of release 0.2.0.

A fixture stands for what a release stored, so this script runs in a checkout of that release, whose test
helpers it borrows. Only the parts that are missing are written:

    git worktree add ../release 3d47e79
    cp tests/compatibility/{make_version_2,support}.py ../release/tests/compatibility
    cd ../release && python -m tests.compatibility.make_version_2

The scripts that wrote version_1 and the other parts of version_2 are in that commit.
"""

import contextlib
import csv
import functools
import gzip
import json
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
import openpyxl
import tensorflow as tf
import tokenizers
import torch
import transformers

from keras_transformer import SequenceLoss, Tokenizer, Transformer, TransformerConfig, Translator, layers
from keras_transformer.data.generated import generated_pairs
from tests.bert.support import small_bert
from tests.compatibility import support
from tests.compatibility.support import FAMILIES, FINISHED_RUNS, STEPS, VERSION_2
from tests.pretrained import families, models
from tests.support import command

PAIRS = generated_pairs(400)
SMALL = """preset = "tiny"
num_layers = 1
d_model = 8
d_ff = 8
num_heads = 2
vocab_size = 340
tokens = 256
xla = false
holdout = 0.1
valid_size = 3
beam_size = 1
average = 2
save_every = 6
"""
TUNE = "tokens = 256\nxla = false\nholdout = 0.1\nvalid_size = 3\nbeam_size = 1\npeak_rate = 0.02\n"
EVERY_SETTING = """format_version = 1
preset = "small"
seed = 3
steps = 12
tokens = 256
accumulate = 1
max_length = 70
holdout = 0.1
both_ways = false
temperature = 2.0
augment = 0.1
optimizer = "adam"
weight_decay = 0.01
peak_rate = 0.01
warmup_steps = 3
decay = "inverse_sqrt"
r_drop = 0.0
clip_norm = 2.0
precision = "float32"
xla = false
save_every = 100
average = 1
validate_every = 100
valid_size = 1
patience = 5
beam_size = 1
length_penalty = 0.8
split = false
protect = false
vocab_size = 340
num_layers = 1
num_decoder_layers = 2
d_model = 8
d_ff = 8
num_heads = 2
d_k = 3
d_v = 5
dropout = 0.1
attention_dropout = 0.1
activation_dropout = 0.1
label_smoothing = 0.05
norm = "absent"
norm_epsilon = 1e-5
rms_norm = false
activation = "glu"
use_bias = false
window = 3
num_key_value_heads = 1
gated = false
positions = "learned"
max_positions = 256
relative_buckets = 8
max_distance = 16
output_bias = true
tie_embeddings = false
scale_embeddings = false
embedding_norm = true
"""


def record_families():
    """A model folder from each importer, with random weights, and a tokenizer file of each imported kind."""
    # SentencePiece's usual normalisation table takes 240 KB. This one has only the ligature "fi".
    Path("rules.tsv").write_text("FB01\t66 69\n")
    models.unigram = functools.partial(models.unigram, normalization_rule_tsv="rules.tsv")
    models.SIZES.update(d_model=8, encoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8)
    sizes = {"d_model": 8, "d_kv": 3, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 1}
    families.later_t5 = functools.partial(families.later_t5, **sizes)
    writers = {
        "marian": (models.marian, "--languages", "en", "de"),
        "marian-two-vocabularies": (functools.partial(models.marian, separate=True),),
        "marian-several-targets": (functools.partial(models.marian, language_tokens=[">>deu<<", ">>fra<<"]),),
        "t5": (functools.partial(wide_t5, **sizes),),
        "t5-prefix": (functools.partial(models.t5, **sizes), "--prefix", "translate English to German: "),
        "flan-t5": (families.later_t5,),
        "madlad": (families.madlad,),
        "bart": (bart,),
        "mbart": (families.mbart,),
        "m2m": (families.m2m,),
        "nllb": (families.nllb,),
    }
    Path("published").mkdir()
    for name, (write, *flags) in writers.items():
        write(Path("published", name))
        command("import", f"published/{name}", *flags, "--out", name)

    keras.utils.set_random_seed(0)
    tokenizer = Tokenizer.train(PAIRS, 340)
    config = TransformerConfig(vocab_size=340, num_layers=1, d_model=8, d_ff=8, num_heads=2)
    model = Transformer(config, attention=support.NearbyAttention)
    Translator(model, tokenizer, beam_size=2, split=False, prefix="to: ", protect=True).save("own-attention")

    record = {}
    for name, tags in FAMILIES.items():
        translator = Translator.load(name, engine="tensorflow" if name == "own-attention" else "onnx")
        record[name] = {"text": support.short_outputs(translator, tags), "keras": support.keras_outputs(name)}
    files = {f"{name}.json": name for name in ("nllb", "bart")}
    for file, name in files.items():
        Translator.load(name).tokenizer.save(file)
        record[file] = support.tokenizer_outputs(file)
    return [*FAMILIES, *files], record


def wide_t5(folder, **sizes):
    """With enough rows for `--fast` to fit a shortlist. The spare ones are zeros, which compress."""
    model = models.t5(folder, vocab_size=8192, **sizes)
    with torch.no_grad():
        model.shared.weight[100:] = 0
    model.save_pretrained(folder)


def bart(folder):
    folder.mkdir()
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(families.TEXTS, 299, special_tokens=["<s>", "<pad>", "</s>", "<unk>"])
    learner.save_model(str(folder))
    families.edit(folder / "vocab.json", **{"<mask>": 299})
    config = transformers.BartConfig(**models.SIZES, vocab_size=300, max_position_embeddings=40)
    models.saved(transformers.BartForConditionalGeneration(config), folder)


def record_runs():
    """Finished runs with their corpora, and the figures of each when it is given more steps."""
    files = write_corpora()
    support.unpack(Path(), "families")
    shutil.copytree(VERSION_2 / "trained/run", "teacher")
    names, record = [*FINISHED_RUNS, "python"], {}
    for name in reversed(names):
        print(support.run_command(Path(), name))
    for name, tags in {"tuned": [">>fr<< "], "lora": [">>eo:en<< ", ">>fr:de<< "], "student": []}.items():
        outputs = support.short_outputs(Translator.load(name, engine="onnx"), tags)
        record[name] = {"tags": tags, "text": outputs}
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(Path(), Path(scratch) / "copy")
        for name in ("tuned", "lora", "student", "python"):
            support.run_command(copy, name, 2 * STEPS)
            record.setdefault(name, {})["resumed"] = support.figures_at(copy / name, 2 * STEPS)
    return [*files, *names], record


def write_corpora():
    """Returns the files' names. Each file has other pairs, so that a change in their order shows."""
    remaining = iter(PAIRS)

    def take(count=12):
        return [next(remaining) for _ in range(count)]

    def write(name, text, encoding="utf-8"):
        Path(name).write_bytes(text.encode(encoding))

    def table(pairs, target="de"):
        return "".join(f"{one}\t{other}\n" for one, other in [("en", target), *pairs])

    def each(template):
        return "".join(template.format(en=en, de=de, id=row) for row, (en, de) in enumerate(take()))

    write("en-de.tsv", table(take(50)))
    # Only the letters matter here, so the other languages are German with letters that the parents lack.
    write("en-fr.tsv", table([(en, de.replace("ie", "é")) for en, de in take(30)], "fr"))
    write("en-eo.tsv", table([(en, de.replace("sch", "ŝ")) for en, de in take(40)], "eo"))
    write("valid.tsv", table(take(3)))
    write("test.tsv", table(PAIRS[:4]))
    write("more.en", "".join(f"{en}\n" for en, _ in take(20)))
    write("more.de", "".join(f"{de}\n" for _, de in take(20)))
    write("cp1252.csv", "left;right\r\n" + "".join(f"{en};{de}\r\n" for en, de in take(40)), "cp1252")

    write("a.tsv", table(take()))
    with Path("b.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("id", "English", "Deutsch"), *((1, *pair) for pair in take())])
    workbook = openpyxl.Workbook()
    for row in [("de", "en"), *(pair[::-1] for pair in take())]:  # `train` turns this one round
        workbook.active.append(row)
    workbook.save("c.xlsx")
    write("d.jsonl", each('{{"translation": {{"en": "{en}", "de": "{de}"}}}}\n'))
    units = each(
        '<tu><tuv xml:lang="en-US"><seg>{en}</seg></tuv><tuv xml:lang="de-DE"><seg>{de}</seg></tuv></tu>'
    )
    write("e.tmx", f'<tmx version="1.4"><header srclang="en-US"/><body>{units}</body></tmx>')
    units = each('<trans-unit id="{id}"><source>{en}</source><target>{de}</target></trans-unit>')
    file = f'<file source-language="en" target-language="de"><body>{units}</body></file>'
    write("f.xlf", f'<xliff version="1.2">{file}</xliff>')
    units = each('<unit id="{id}"><segment><source>{en}</source><target>{de}</target></segment></unit>')
    write("g.xliff", f'<xliff version="2.0" srcLang="en" trgLang="de"><file id="f">{units}</file></xliff>')
    header = 'msgid ""\nmsgstr ""\n"Language: de\\n"\n"Content-Type: text/plain; charset=ISO-8859-1\\n"\n'
    write("h.po", header + each('\nmsgid "{en}"\nmsgstr "{de}"\n'), "latin1")
    with zipfile.ZipFile("i.zip", "w") as archive:
        for language, side in zip(("en", "de"), zip(*take(), strict=True), strict=True):
            archive.writestr(f"Books.de-en.{language}", "\n".join(side))
    Path("j.tsv.gz").write_bytes(gzip.compress(table(take()).encode()))
    write("k.txt", table(take()), "utf-16")

    for name, recipe in {"small": SMALL, "tune": TUNE, "every-setting": EVERY_SETTING}.items():
        write(f"{name}.toml", recipe)
    return sorted(path.name for path in Path().iterdir())


def record_later_exports():
    """Exports of the imported models, each named after its model and flags, and of two BERTs."""
    support.unpack(Path("models"), "families")
    exports = [
        "marian-two-vocabularies --format=onnx",
        "bart --format=onnx",
        "nllb --format=onnx",
        "flan-t5 --format=onnx --quantization=int8",
        "t5 --format=onnx --fast",
        "t5 --format=savedmodel --fast --quantization=float32",
    ]
    record = {}
    for model, *flags in map(str.split, exports):
        name = "-".join([model, *(flag.removeprefix("--").rpartition("=")[2] for flag in flags)])
        print(command("export", f"models/{model}", name, *flags).stderr)
        is_onnx = "--format=onnx" in flags
        translator = Translator.load(name) if is_onnx else open_saved_model(name)
        record[name] = {"tags": FAMILIES[model], "text": support.short_outputs(translator, FAMILIES[model])}
    keras.utils.set_random_seed(0)
    for name, labels in {"bert-classifier": ["bad", "good"], "bert-encoder": []}.items():
        version = small_bert(d_model=4, d_ff=4, labels=labels).export(name)
        loaded = tf.saved_model.load(version)
        found = loaded.signatures["pair"](text=tf.constant(["A dog runs."]), second=tf.constant(["cats"]))
        values = {key: tensor.numpy()[0] for key, tensor in found.items()}
        record[name] = {key: one.decode() if key == "label" else one.tolist() for key, one in values.items()}
    return list(record), record


def open_saved_model(base_path):
    from keras_transformer.evaluation.opening import open_model  # private, and as the release has it

    return open_model(base_path)


def record_keras_files():
    """The public layers and the ways to compile that the older `.keras` files lack."""
    keras.utils.set_random_seed(0)
    config = TransformerConfig(
        vocab_size=8, target_vocab_size=9, num_layers=1, d_model=4, d_ff=8, num_heads=2
    )
    own_attention = Transformer(config, attention=support.NearbyAttention, seed=5)
    own_attention.compile(keras.optimizers.Adam(0.05), r_drop=1.0, jit_compile=False)
    defaults = Transformer(config)
    defaults.compile(jit_compile=False)
    rows = np.random.default_rng(0).integers(4, 8, (3, 2, 3))
    rows[0, 0, -1] = 0

    record = {}
    for name, model in {"own-attention": own_attention, "defaults": defaults, "layers": of_layers()}.items():
        model.fit((rows[0], rows[1]), rows[2], epochs=3, verbose=0)
        model.save(file := f"{name}.keras")
        found = support.step_keras_model(keras.models.load_model(file), rows)
        record[file] = {"rows": rows.tolist(), **found}
    bert = small_bert(d_model=4, d_ff=4, max_positions=12, dropout=0.1)
    bert.compile(keras.optimizers.Adam(0.05), jit_compile=False)
    support.pretrain(bert)
    bert.save("bert.keras")
    record["bert.keras"] = support.step_bert_file("bert.keras")
    return list(record), record


def of_layers():
    """A user's functional model, with each layer that is smaller than a stack."""
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    keywords = {"kernel_initializer": "he_normal", "kernel_regularizer": keras.regularizers.L2(0.1)}
    embed = layers.TokenEmbedding(8, 4, scale=False)
    x = layers.PositionalEncoding("sines_then_cosines")(embed(source))
    x = layers.Dropout(0.0, seed=1)(x)
    x = layers.ScaledDotProductAttention(scale=False)(x, x, x)
    attention = layers.MultiHeadAttention(2, 2, 3, window=1, num_key_value_heads=1, rotary=True, **keywords)
    x = layers.LayerNormalization(rms=True)(attention(x, x))
    x = layers.LayerNormalization(1e-3)(layers.FeedForward(6, "gelu", gated=True, **keywords)(x))
    sizes = {"d_ff": 6, "num_heads": 2, "dropout": 0.0}
    memory = layers.EncoderLayer(**sizes, attention=support.NearbyAttention, **keywords)(x)
    y = layers.DecoderLayer(**sizes, d_k=3, norm="pre", rms_norm=True)(embed(target), memory)
    y = layers.DecoderLayer(**sizes, rotary=True, use_bias=False)(y)  # without a memory
    model = keras.Model((source, target), embed(y, reverse=True))
    model.compile(keras.optimizers.Adam(0.05), SequenceLoss(0.2), jit_compile=False)
    return model


def portable(entry):
    """Leaves out the user's name, the lock, and the pictures and logs that nothing reads back."""
    entry.uname = entry.gname = ""
    entry.uid = entry.gid = entry.mtime = 0
    return None if Path(entry.name).name in ("tensorboard", "curves.png", ".keras-transformer") else entry


if __name__ == "__main__":
    for make in (record_families, record_runs, record_later_exports, record_keras_files):
        part = VERSION_2 / make.__name__.removeprefix("record_")
        if part.exists():
            continue
        # Every path is relative, so that no file holds a path of this machine.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            names, record = make()
            part.mkdir()
            with tarfile.open(part / "files.tar.xz", "w:xz") as archive:
                for name in names:
                    archive.add(name, filter=portable)
        entries = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
        (part / "recorded.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
