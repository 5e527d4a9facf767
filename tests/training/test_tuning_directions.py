"""What fine-tuning makes of a parent's directions and vocabulary."""

import json

import numpy as np
import pytest
import sentencepiece

from keras_transformer import ParallelCorpus, Tokenizer, Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions, Group, LanguageRequest, TaskPrompt, groups_of
from keras_transformer.models.store import Bundle
from keras_transformer.models.weights import read_weights
from keras_transformer.training.fine_tuning import tune_directions
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.vocabulary_extension import VocabularyExtension, with_marks, with_new_rows
from tests.model.support import randomise, small_model
from tests.pretrained import models
from tests.training.support import write_table

GERMAN, FRENCH = "translate English to German: ", "translate English to French: "
T5 = Directions(("en", "de"), TaskPrompt(GERMAN))
T5_ALL = Directions(
    groups=(Group({"en": TaskPrompt()}, {"de": TaskPrompt(GERMAN), "fr": TaskPrompt(FRENCH)}),)
)
OPUS = Directions(
    ("en", "de"),
    groups=(Group({"en": TaskPrompt()}, {"de": TaskPrompt("", 400), "fr": TaskPrompt("", 401)}),),
)
MARKS = {"en": 400, "de": 401, "zh-hant": 402}
NLLB = Directions(
    ("en", "de"),
    groups=(
        Group(
            {k: TaskPrompt("", v) for k, v in MARKS.items()},
            {k: TaskPrompt("", None, v) for k, v in MARKS.items()},
        ),
    ),
)
BART = Directions(None, TaskPrompt("", None, 400))
NEW = 403


@pytest.fixture(scope="module")
def bundle():
    tokenizer = with_marks(Tokenizer.train(generated_pairs(400), 400), ["a", "b", "c"])
    return Bundle(small_model(vocab_size=NEW), tokenizer, tokenizer, {})


def tuned(bundle, parent, routes, prefix=None):
    languages = [tuple(route.split(":")) if route != "?" else None for route in routes.split()]
    corpora = [ParallelCorpus.from_pairs([("a", "b")], languages=one) for one in languages]
    return tune_directions(parent, Inputs(corpora), False, prefix, VocabularyExtension(bundle))


def test_sources_that_begin_with_their_task_get_no_second_prefix(bundle):
    parent = Directions(
        groups=groups_of({("en", "de"): TaskPrompt(GERMAN), ("en", "fr"): TaskPrompt(FRENCH)})
    )
    corpus = ParallelCorpus.from_pairs([(f"{FRENCH}a", "b")], languages=("en", "fr"))
    assert tune_directions(
        parent, Inputs([corpus]), False, None, VocabularyExtension(bundle)
    ).directions == Directions(("en", "fr"))


@pytest.mark.parametrize(
    ("parent", "routes", "wanted"),
    [
        (T5, "en:de", {"en:de": TaskPrompt(GERMAN)}),
        (T5, "?", {"en:de": TaskPrompt(GERMAN)}),
        (T5, "en:fr", {"en:fr": TaskPrompt(FRENCH)}),
        (Directions(None, TaskPrompt(GERMAN)), "en:fr", {"en:fr": TaskPrompt(FRENCH)}),
        (T5, "en:fr en:de", {"en:fr": TaskPrompt(FRENCH), "en:de": TaskPrompt(GERMAN)}),
        (T5_ALL, "en:fr", {"en:fr": TaskPrompt(FRENCH)}),
        (T5_ALL, "es:de", {"es:de": TaskPrompt("translate Spanish to German: ")}),
        (T5_ALL, "?", {}),
        (Directions(("en", "de")), "en:fr", {"en:fr": TaskPrompt()}),
        (Directions(("en", "de")), "en:fr en:de", {"en:fr": TaskPrompt("", NEW), "en:de": TaskPrompt()}),
        (OPUS, "en:es it:fr", {"en:es": TaskPrompt("", NEW), "it:fr": TaskPrompt("", 401)}),
        (BART, "en:de en:fr", {"en:de": TaskPrompt("", NEW, 400), "en:fr": TaskPrompt("", NEW + 1, 400)}),
    ],
)
def test_each_direction_has_its_own_prompt(bundle, parent, routes, wanted):
    found = tuned(bundle, parent, routes).directions
    prompts = {":".join(pair): found.choose(LanguageRequest(*pair)).prompt for pair in found.pairs()}
    assert list(prompts.items()) == list(wanted.items())
    found.check(NEW + 2, NEW + 2)


def test_a_model_that_marks_both_sides_gets_one_tag_for_both(bundle):
    tuning = tuned(bundle, NLLB, "en:zh-TW ko:de de:ko")
    prompts = [
        tuning.directions.choose(LanguageRequest(*route)).prompt for route in tuning.corpus_languages.trained
    ]
    assert prompts == [TaskPrompt("", 400, 402), TaskPrompt("", NEW, 401), TaskPrompt("", 401, NEW)]
    assert not tuning.parent_competes
    assert tuned(bundle, NLLB, "de:en").parent_competes


def test_a_tag_for_a_direction_that_was_not_trained_is_refused_and_a_grandchild_marks_both_sides(bundle):
    child = tuned(bundle, NLLB, "en:de").directions
    assert child.read(">>zh-hant<< A dog.") == (None, "A dog.")
    assert tuned(bundle, child, "ko:de").directions.default.prompt == TaskPrompt("", NEW, 401)


@pytest.mark.parametrize(
    ("parent", "routes", "prefix", "message"),
    [
        (Directions(("en", "de"), TaskPrompt("two: ")), "en:fr", None, "may not fit en to fr.*prefix"),
        (Directions(None, TaskPrompt("In German, please: ")), "en:fr", None, "may not fit en to fr"),
        (Directions(("en", "de"), TaskPrompt("two: ")), "en:de en:fr", None, "may not fit several"),
        (T5, "en:de en:fr", "two: ", "One prefix"),
        (OPUS, "en:fr", "two: ", "by tags"),
        (OPUS, "?", None, "are not known"),
    ],
)
def test_a_prompt_that_may_mislead_is_refused(bundle, parent, routes, prefix, message):
    with pytest.raises(UserError, match=message):
        tuned(bundle, parent, routes, prefix)


def test_a_prefix_can_be_given(bundle):
    parent = Directions(("en", "de"), TaskPrompt("two: "))
    assert tuned(bundle, parent, "en:fr", "three:").directions == Directions(
        ("en", "fr"), TaskPrompt("three: ")
    )
    assert tuned(bundle, T5_ALL, "en:fr", "").directions == Directions(("en", "fr"))


def test_the_decoder_reads_a_target_mark_and_is_not_scored_on_it(bundle):
    translator = Translator.from_bundle(Bundle(bundle.model, bundle.tokenizer, bundle.tokenizer, {}, NLLB))
    corpus = ParallelCorpus.from_pairs([("Ein Hund.", "A dog.")], languages=("de", "en"))
    config, (german, english) = bundle.model.config, bundle.tokenizer.encode(["Ein Hund.", "A dog."])
    (source, shifted, *_), target = translator.batches(corpus).for_model(config).batch(0)
    assert source[0, : len(german) + 2].tolist() == [401, *german, config.eos_id]
    assert shifted[0, : len(english) + 2].tolist() == [config.bos_id, 400, *english]
    assert target[0, : len(english) + 2].tolist() == [config.pad_id, *english, config.eos_id]
    [((_, padded_shifted), padded_target)] = translator.batches(corpus)
    for padded, packed in (padded_shifted, shifted), (padded_target, target):
        assert padded[0, : len(english) + 2].tolist() == packed[0, : len(english) + 2].tolist()


@pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")
@pytest.mark.parametrize("separate", [False, True])
def test_new_characters_are_spelled_and_change_nothing_else(separate, tmp_path):
    models.marian(tmp_path, separate=separate)
    parent = Translator.from_pretrained(tmp_path).bundle
    extension, old = VocabularyExtension(parent), parent.target_tokenizer
    extension.add_characters(["Two birds."] * 5, ["ÄÖ zwei Ö"] * 5 + ["€"])
    source, target = extension.tokenizers
    assert target.decode(target.encode(["ÄÖ zwei Öl"])) == ["ÄÖ zwei Öl"]
    assert target.unknown_id in target.encode(["€"])[0]  # too rare to learn
    processor = sentencepiece.SentencePieceProcessor(model_proto=target.sentencepiece_model)
    assert processor.unk_id() not in processor.encode("ÄÖ")
    known = [pair[1] for pair in models.PAIRS]
    assert target.encode(known) == old.encode(known)
    assert (source == parent.tokenizer) if separate else (source.piece_names == target.piece_names)

    config, before = extension.resized(parent.model.config), read_weights(parent.model)
    after = with_new_rows(before, parent, extension.tokenizers, config)
    assert len(after["output_bias"]) == config.output_size == old.vocab_size + 2
    assert all(np.array_equal(after[name][: len(array)], array) for name, array in before.items())


def test_an_untied_output_layer_grows_too(bundle):
    model = small_model(vocab_size=NEW, tie_embeddings=False, output_bias=True)
    randomise(model)
    parent = Bundle(model, bundle.tokenizer, bundle.tokenizer, {})
    extension = VocabularyExtension(parent)
    assert [extension.tag("fr", 0), extension.tag("es", 0)] == [NEW, NEW + 1]
    after = with_new_rows(read_weights(model), parent, extension.tokenizers, extension.resized(model.config))
    for name in ("embedding.table", "output_layer.table", "output_bias"):
        assert len(after[name]) == NEW + 2
        assert not np.array_equal(after[name][-1], after[name][-2])


@pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")
def test_t5_on_french_drops_the_german_prefix_and_a_kept_parent_fits_the_new_vocabulary(train, tmp_path):
    models.t5(tmp_path / "t5")
    Translator.from_pretrained(tmp_path / "t5", GERMAN).save(tmp_path / "parent")
    pairs = [(source, f"Ça {target}") for source, target in generated_pairs(60)]
    corpus = write_table(tmp_path / "french.tsv", ("en", "fr"), pairs)
    words = "--corpus", corpus, "--valid-corpus", write_table(tmp_path / "v.tsv", ("en", "fr"), pairs[:2])
    words += "--from", tmp_path / "parent", "--steps", 1
    log = train(*words, small=False, peak_rate=1e-12, beam_size=1, tokens=256, freeze="embedding")
    assert "no longer offer en to de" in log
    child = Translator.load(tmp_path / "model")
    assert child.bundle.directions == Directions(("en", "fr"), TaskPrompt(FRENCH))
    assert child.bundle.history["scores"]["step"] == 0
    assert child.tokenizer.decode(child.tokenizer.encode(["Ça"])) == ["Ça"]
    assert "ended at step 1" in train(*words, small=False)
    assert json.loads((tmp_path / "model/training/run.json").read_text())["prefix"] == FRENCH
