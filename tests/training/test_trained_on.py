"""A model keeps its corpus's languages, and the length of sentence that it can be trusted with."""

import json
import shutil

import keras
import numpy as np
import pytest

from keras_transformer import ParallelCorpus, Tokenizer, Transformer, Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.models.stored import read_folder
from keras_transformer.models.trained_on import TrainedOn, length_of_sources
from keras_transformer.training.preparation import PreparedData
from keras_transformer.training.vocabulary_extension import with_marks
from tests.model.support import small_model
from tests.support import write_pairs

SHORT = generated_pairs(60)
LONG = [tuple(", ".join([text.rstrip(".")] * 5) for text in pair) for pair in SHORT]  # one sentence each


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(ParallelCorpus.from_pairs(SHORT), 400)


@pytest.fixture
def no_steps(monkeypatch):
    """Leaves out Keras's part of `fit`, which has no bearing on what is recorded."""

    def fit(self, x=None, steps_per_epoch=None, shuffle=True):
        return keras.callbacks.History()

    monkeypatch.setattr(keras.Model, "fit", fit)


def percentile(tokenizer, pairs):
    lengths = list(map(len, tokenizer.encode([source for source, _ in pairs])))
    return int(np.ceil(np.percentile(lengths, 99.9)))


def stored_length(folder):
    return json.loads((folder / "manifest.json").read_text())["search"].get("trusted_length")


def set_stored_length(folder, length):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["search"].pop("trusted_length", None)
    if length:
        manifest["search"]["trusted_length"] = length
    (folder / "manifest.json").write_text(json.dumps(manifest))


def compiled_model():
    model = small_model(vocab_size=400)
    model.compile()
    return model


def test_the_length_leaves_out_prompts_and_rare_long_sources_and_is_at_least_40(tokenizer):
    tagged = with_marks(tokenizer, [">>de<<"])
    prompt = [tokenizer.vocab_size, *tagged.encode(["to German:"])[0]]
    word = tagged.encode(["seven"])[0][-1]

    def corpus(lead, lengths):
        ids = [piece for length in lengths for piece in [*lead, *[word] * length]]
        return np.array(ids), np.array(lengths) + len(lead)

    prefixes = ["to French: ", "to German: "]
    corpora = [corpus([], [10] * 2000), corpus(prompt, [60] * 99 + [200])]
    assert length_of_sources(corpora, tagged, prefixes) == 60
    assert length_of_sources(corpora[:1], tagged, prefixes) == 40


@pytest.mark.usefixtures("no_steps")
@pytest.mark.parametrize("feed", ["batches", "dataset"])
def test_fit_tells_translators_made_before_and_after_it(tokenizer, tmp_path, feed):
    files = tmp_path / "train.en", tmp_path / "train.de"
    for file, side in zip(files, zip(*LONG, strict=True), strict=True):
        file.write_text("\n".join(side), encoding="utf-8")
    model = compiled_model()
    earlier = Translator(model, tokenizer)
    model.fit(getattr(ParallelCorpus.from_files(*files), feed)(tokenizer))
    model.fit(ParallelCorpus.from_pairs(SHORT).batches(tokenizer))  # this neither forgets nor shortens

    again = Transformer.from_config(json.loads(json.dumps(model.get_config())))
    for index, translator in enumerate([earlier, Translator(model, tokenizer), Translator(again, tokenizer)]):
        assert translator.languages == ("en", "de")
        translator.save(tmp_path / str(index))
        assert stored_length(tmp_path / str(index)) == percentile(tokenizer, LONG) > 40
    assert Translator(model, tokenizer, languages=("en", "de-ch")).languages == ("en", "de-ch")


@pytest.mark.parametrize("split", [True, False])
def test_a_model_that_does_not_split_paragraphs_learns_them_whole(train, tmp_path, split):
    pairs = [tuple(f"{text} {text}" for text in pair) for pair in dict.fromkeys(SHORT)]
    words = *write_pairs(tmp_path / "paragraphs", pairs), "--steps", 1
    train(*words, holdout=0, split=split)
    shutil.rmtree(tmp_path / "model/training/data")
    train(*words, split=not split)  # A run that prepares its pairs again gets the same ones.
    translator, [corpus] = (
        Translator.load(tmp_path / "model"),
        PreparedData(tmp_path / "model/training/data").corpora,
    )
    assert translator.tokenizer.decode([corpus.source.sentence(0)]) == [(SHORT if split else pairs)[0][0]]
    batches = translator.batches(ParallelCorpus.from_pairs(pairs, languages=("en", "de")))
    assert sum(len(targets) for _, targets in batches) == len(pairs) * (1 if split else 2)


def test_a_translators_batches_do_not_count_its_prefix(tokenizer):
    translator = Translator(small_model(vocab_size=400), tokenizer, prefix="to German: ")
    batches = translator.batches(ParallelCorpus.from_pairs(LONG, languages=("en-US", "de")))
    assert batches.trained_on == TrainedOn(("en", "de"), percentile(tokenizer, LONG))


@pytest.mark.usefixtures("no_steps")
@pytest.mark.parametrize(("parents", "wanted"), [(None, 128), (70, 70), (20, 40)])
def test_a_loaded_model_that_is_fitted_keeps_a_greater_length(tokenizer, tmp_path, parents, wanted):
    Translator(small_model(vocab_size=400), tokenizer).save(tmp_path / "parent")
    assert stored_length(tmp_path / "parent") is None
    set_stored_length(tmp_path / "parent", parents)
    translator = Translator.load(tmp_path / "parent")
    translator.model.compile()
    translator.model.fit(translator.batches(ParallelCorpus.from_pairs(SHORT)))
    translator.save(tmp_path / "tuned")
    assert stored_length(tmp_path / "tuned") == wanted


def test_a_run_stores_the_length_and_an_older_folder_gets_it_from_its_data(train, tmp_path):
    pairs = [*SHORT, *LONG[:2]]
    corpus, folder = write_pairs(tmp_path / "train", pairs), tmp_path / "model"
    train(*corpus, "--steps", 1, holdout=0)
    length = stored_length(folder)
    assert length == pytest.approx(percentile(read_folder(folder)[0].tokenizer, pairs), abs=1)
    assert 40 < length < 128

    set_stored_length(folder, None)
    before = (folder / "manifest.json").read_bytes()
    assert read_folder(folder)[0].search["trusted_length"] == length
    assert "This run ended at step 1" in train(*corpus, "--steps", 1, holdout=0)
    assert (folder / "manifest.json").read_bytes() == before

    short, tuned = write_pairs(tmp_path / "short", SHORT), tmp_path / "tuned"
    train(*short, "--from", folder, "--steps", 1, small=False, out="tuned", holdout=0, tokens=256)
    assert stored_length(tuned) == length
    set_stored_length(tuned, None)
    assert read_folder(tuned)[0].search["trusted_length"] == 128

    (folder / "training/data/corpus-0/source.lengths").write_bytes(b"\xff" * 8)
    assert "trusted_length" not in read_folder(folder)[0].search
    shutil.rmtree(folder / "training")
    assert "trusted_length" not in read_folder(folder)[0].search
