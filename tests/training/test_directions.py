"""One model of several directions, trained from scratch."""

import dataclasses
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import sacrebleu

import keras_transformer as kt
from keras_transformer import ParallelCorpus, Translator
from keras_transformer.cli.main import app
from keras_transformer.data.encoded import encode_temporarily
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import Adapted, UserError
from keras_transformer.languages.directions import Directions
from keras_transformer.models.weights import read_weights
from keras_transformer.training.checkpoints import Checkpoint
from keras_transformer.training.corpus_languages import find_corpus_languages
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.preparation import PreparedData, read_and_clean
from tests.support import command
from tests.training.support import write_table

QUICK = {"valid_size": 2, "beam_size": 1}
WORDS = {
    "en": ["one", "two", "three", "four", "five", "six", "seven", "eight"],
    "de": ["eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht"],
    "fr": ["un", "deux", "trois", "quatre", "cinq", "sixe", "sept", "huit"],
}


def counting(source, target, count=500, seed=0):
    """Short lists of numbers, which a very small model learns in seconds."""
    rows = np.random.default_rng(seed).integers(0, 8, (count, 3))
    return [tuple(" ".join(WORDS[one][n] for n in row) for one in (source, target)) for row in rows]


def tables(folder, *directions, count=500):
    paths = [write_table(folder / f"{s}{t}.tsv", (s, t), counting(s, t, count)) for s, t in directions]
    return [word for path in paths for word in ("--corpus", path)]


def decoded(folder):
    """For each prepared corpus: the names of its sources' first pieces, and its pairs as text."""
    plan, found = Plan.read(RunFolder(folder)), []
    for corpus in PreparedData(RunFolder(folder).data).corpora:
        sides = [np.split(side.ids, side.starts[1:]) for side in (corpus.source, corpus.target)]
        tags = {plan.tokenizers[0].piece_names[ids[0]] for ids in sides[0]}
        texts = (tokenizer.decode(side) for tokenizer, side in zip(plan.tokenizers, sides, strict=True))
        found.append((tags, list(zip(*texts, strict=True))))
    return found


@pytest.fixture(scope="module")
def model(once):
    def train(folder):
        folder.mkdir(exist_ok=True)
        settings = (
            "num_layers=1 d_model=32 d_ff=64 vocab_size=330 tokens=512 peak_rate=0.01 dropout=0 xla=false"
        )
        more = [word for setting in settings.split() for word in ("--set", setting)]
        corpora = tables(folder, ("en", "de"), ("en", "fr"))
        command("train", *corpora, "--preset", "tiny", "--steps", 400, *more, "--out", folder / "model")

    return once("two-directions", train) / "model"


@pytest.fixture
def run(capsys):
    def run(*words):
        capsys.readouterr()
        status = app(list(map(str, words)), standalone_mode=False)
        return capsys.readouterr().out, status

    return run


def test_two_targets_make_a_model_of_two_directions(model):
    translator = Translator.load(model, engine="onnx")
    assert translator.directions == [("en", "de"), ("en", "fr")]
    texts = ["two five one", ">>fr<< two five one", ">>de<< eight two four"]
    assert translator.translate(texts) == ["zwei fünf eins", "deux cinq un", "acht zwei vier"]
    scores = json.loads((model / "manifest.json").read_text())["history"]["scores"]["validation"]
    assert list(scores) == ["ende.tsv (held out), en to de", "enfr.tsv (held out), en to fr"]
    assert min(one["chrf"] for one in scores.values()) > 80

    tokenizer = translator.tokenizer
    assert (tokenizer.vocab_size, tokenizer.piece_names[-2:]) == (330, [">>de<<", ">>fr<<"])
    [ids] = tokenizer.encode(["a >>fr<< b"])
    assert max(ids) < 328
    assert tokenizer.decode([ids]) == ["a >>fr<< b"]


def test_evaluate_and_score_read_the_direction_from_the_corpus(model, run, tmp_path):
    rows = [
        (*one, other[1])
        for one, other in zip(counting("en", "de", 9, 1), counting("en", "fr", 9, 1), strict=True)
    ]
    table = write_table(tmp_path / "test.tsv", ("en", "de", "fr", "es"), [(*row, "uno") for row in rows])
    found = json.loads(run("evaluate", model, "--corpus", table, "--json", "--against", model)[0])
    assert [one["languages"] for one in found["directions"]] == [["en", "de"], ["en", "fr"]]
    assert (found["sentences"], found["comparison"]) == (18, {"go": True})
    translator, (sources, _, french) = Translator.load(model, engine="onnx"), zip(*rows, strict=True)
    wanted = sacrebleu.corpus_chrf(translator.translate(sources, target_language="fr"), [french]).score
    assert 80 < found["directions"][1]["chrf"] == pytest.approx(wanted)

    only = write_table(tmp_path / "only.tsv", ("fr", "en"), zip(french, sources, strict=True))
    assert "on 9 lines, en to fr" in run("evaluate", model, "--corpus", only)[0]
    scores = [one.log_probability for one in translator.score(sources, french, target_language="fr")]
    bare = write_table(tmp_path / "bare.tsv", ("source", "target"), zip(sources, french, strict=True))
    for words in (["--corpus", only], ["--corpus", bare, "--to", "fr"]):
        assert list(map(float, run("score", model, *words)[0].split())) == pytest.approx(scores, abs=1e-3)
    with pytest.raises(UserError, match=r"does not translate from en to es\. It has: en to de, fr"):
        run("evaluate", model, "--corpus", table, "--languages", "en", "es")


def test_a_baseline_that_lacks_the_direction_is_refused(model, run, tmp_path):
    ours = Translator.load(model)
    Translator(ours.model, ours.tokenizer, languages=("en", "de")).save(tmp_path / "german")
    with pytest.raises(UserError, match="german: This model does not translate from en to fr"):
        run("evaluate", model, *tables(tmp_path, ("en", "fr"), count=3), "--against", tmp_path / "german")


@pytest.mark.usefixtures("short_runs")
def test_batches_and_the_callback_take_the_corpus_s_direction(model):
    translator = Translator.load(model)
    corpus = ParallelCorpus.from_pairs(counting("en", "fr", 20), languages=("en", "fr"))
    (source, *_), _ = translator.batches(corpus).batch(0)
    assert {translator.tokenizer.piece_names[one] for one in source[:, 0] if one} == {">>fr<<"}
    callback, logs = kt.BleuCallback(translator, corpus), {}
    callback.set_model(translator.model)
    callback.on_epoch_end(0, logs)
    assert logs["val_chrf"] > 80
    translator.model.compile("sgd", jit_compile=False)
    with pytest.warns(Adapted, match="tags of its own"):
        translator.model.evaluate(corpus.batches(translator.tokenizer), verbose=0)
    with pytest.raises(UserError, match="does not translate from fr to en"):
        translator.batches(ParallelCorpus.from_pairs([("un", "one")], languages=("fr", "en")))


@pytest.mark.filterwarnings("ignore:The corpus is too small")
def test_both_ways_leaks_nothing_and_resumes_exactly(train, tmp_path):
    corpora = tables(tmp_path, ("en", "de"), ("de", "fr"), count=150)
    settings = {**QUICK, "decay": "inverse_sqrt", "holdout": 0.1, "average": 1}
    train(*corpora, "--both-ways", "--steps", 4, out="whole", **settings)
    train(*corpora, "--both-ways", "--steps", 2, **settings)
    shutil.rmtree(tmp_path / "model/training/data")
    assert "Resuming from step 2" in train(*corpora, "--steps", 4, **settings)
    whole, resumed = (
        tmp_path / name / "training/checkpoints/step-00000004.safetensors" for name in ("whole", "model")
    )
    whole, resumed = map(Checkpoint.read, (whole, resumed))
    assert all(np.array_equal(array, resumed.arrays[name]) for name, array in whole.arrays.items())

    data, prepared = PreparedData(tmp_path / "model/training/data"), decoded(tmp_path / "model")
    assert sorted(data.languages.values()) == [("de", "en"), ("de", "fr"), ("en", "de"), ("fr", "de")]
    assert [tags for tags, _ in prepared] == [{">>de<<"}, {">>fr<<"}, {">>en<<"}, {">>de<<"}]
    assert prepared[2][1] == [pair[::-1] for pair in prepared[0][1]]
    validated = {text for pairs in data.validation.values() for pair in pairs for text in pair}
    assert len(validated) > 20
    assert not validated & {text for _, pairs in prepared for pair in pairs for text in pair}
    with pytest.raises(UserError, match="both_ways=True, not False"):
        train(*corpora, "--steps", 6, both_ways=False)


@pytest.mark.filterwarnings("ignore:The corpus is too small")
def test_a_fine_tuned_model_gains_a_direction_even_under_lora(model, train, tmp_path):
    corpus = tables(tmp_path, ("de", "en"), count=100)
    log = train(*corpus, "--from", model, "--steps", 3, small=False, lora_rank=2, tokens=128, **QUICK)
    assert "Adding to the parent's directions: de to en" in log
    assert "no longer offer en to de, en to fr" in log
    parent, child = Translator.load(model), Translator.load(tmp_path / "model")
    assert child.directions == [("de", "en")]
    assert child.bundle.history["scores"]["step"] == 3  # the parent never learnt it, so cannot stay
    assert decoded(tmp_path / "model")[0][0] == {">>en<<"}
    train(*corpus, "--from", model, "--steps", 6, small=False)
    before = read_weights(parent.model)["embedding.table"]
    sixth = Checkpoint.read(tmp_path / "model/training/checkpoints/step-00000006.safetensors")
    sixth = sixth.weights["embedding.table"]
    third = read_weights(child.model)["embedding.table"]
    assert np.array_equal(sixth[:-1], before)
    assert not np.array_equal(sixth[-1], third[-1])


@pytest.mark.filterwarnings("ignore:The corpus is too small")
@pytest.mark.parametrize(("rate", "stays"), [(1e-9, True), (0.03, False)])
def test_an_untrained_direction_stays_only_if_it_validates_no_worse(model, train, tmp_path, rate, stays):
    (tmp_path / "valid").mkdir()
    (_, french) = tables(tmp_path / "valid", ("en", "fr"), count=4)
    words = *tables(tmp_path, ("de", "en"), count=100), "--valid-corpus", french, "--from", model
    log = train(*words, "--steps", 2, small=False, peak_rate=rate, tokens=128, beam_size=1)
    assert ("no longer offers en to fr" not in log) == stays
    wanted = [("de", "en"), ("en", "fr")] if stays else [("de", "en")]
    assert Translator.load(tmp_path / "model").directions == wanted


@pytest.mark.parametrize(
    ("settings", "weights", "wanted"),
    [({}, None, 0.1**0.2), ({"temperature": 1}, None, 0.1), ({}, [4, 1], 0.25)],
)
def test_a_small_direction_is_sampled_up(model, settings, weights, wanted, tmp_path):
    plan = Plan.read(RunFolder(model))
    recipe = dataclasses.replace(plan.recipe, tokens=256, augment=0, **settings)
    plan = dataclasses.replace(plan, recipe=recipe, weights=weights)
    inputs = Inputs([ParallelCorpus.from_pairs([("one two", "eins zwei")] * count) for count in (2000, 200)])
    corpora = inputs.training_corpora(plan.corpus_languages)
    encoded = [encode_temporarily(corpus.origin, plan.encoding_of(corpus)) for corpus in corpora]

    def french_over_german(plan):
        batches = plan.batches(inputs, encoded)
        firsts = Counter(one for number in range(100) for one in batches.batch(number)[0][0][:, 0].tolist())
        return firsts[329] / firsts[328]

    assert french_over_german(plan) == pytest.approx(wanted, rel=0.03)
    one_direction = dataclasses.replace(plan, corpus_languages=None)
    assert french_over_german(one_direction) == pytest.approx(0.25 if weights else 0.1, rel=0.03)


def corpus(source=None, target=None):
    return ParallelCorpus.from_pairs(generated_pairs(300), languages=source and (source, target))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("en-US:de en-GB:de-DE", "en:de"),
        ("en:de :", "en:de"),
        ("en:pt-BR en:pt-PT EN:fra", "en:pt-br en:pt-pt en:fr"),
        ("pt-BR:en pt-PT:en", "pt:en"),
        ("en:de de:en", "en:de de:en"),
    ],
)
def test_regions_count_only_where_they_must_be_asked_for(given, wanted):
    corpora = [corpus(*[side or None for side in one.split(":")]) for one in given.split()]
    assert " ".join(map(":".join, find_corpus_languages(corpora, [], False, Directions()).trained)) == wanted


@pytest.mark.parametrize(
    ("corpora", "more", "message"),
    [
        ([("en", "de"), ("en", "fr"), ()], {}, "languages of pairs are not known.*Open it with languages="),
        ([()], {"both_ways": True}, "are not known"),
        ([("en", "de"), ("en", "fr")], {"valid": corpus()}, "are not known"),
        ([("en", "de"), ("en", "fr")], {"valid": corpus("en", "es")}, "will have: en to de, fr"),
        ([("en", "de"), ("en", "en")], {}, "en on both sides"),
        ([("en", "de"), ("en", "plain text")], {}, "Name it by a code"),
        ([("en", "de")], {"prefix": "say: "}, "for fine-tuning"),
        ([("en", "de")], {"temperature": 0}, "temperature"),
    ],
)
def test_mistakes_are_named(corpora, more, message, tmp_path):
    with pytest.raises(UserError, match=message):
        kt.train([corpus(*languages) for languages in corpora], tmp_path, **more)


def test_a_direction_with_no_validation_set_gives_a_slice_and_exclusions_cover_all(tmp_path):
    corpora, valid = (
        [corpus("en", "de"), corpus("en", "fr")],
        [ParallelCorpus.from_pairs([("a", "b")], languages=("en", "de"))],
    )
    banned = generated_pairs(300)[7][0]
    excluded = write_table(tmp_path / "test.tsv", ("en", "es", "it"), [(banned, "uno", "due")])
    languages = find_corpus_languages(corpora, valid, False, Directions())
    cleaned = read_and_clean(Inputs(corpora, None, valid, exclude=[excluded]), 0.1, tmp_path, languages)
    assert list(cleaned.validation.pairs) == ["pairs, en to de", "pairs (held out), en to fr"]
    assert all(spool.report.skipped["excluded by test.tsv"] == 1 for spool in cleaned.corpora.values())
    assert not any(
        pair.source == banned for spool in cleaned.corpora.values() for pair in list(spool.drain())
    )
