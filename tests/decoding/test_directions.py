"""Choosing a direction, row by row, on both engines."""

import functools
import json
import warnings

import numpy as np
import pytest
import tensorflow as tf

from keras_transformer import Translator
from keras_transformer.engines.tensorflow.directions import GraphDirections
from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference.options import SearchOptions
from keras_transformer.inference.requests import Request
from keras_transformer.inference.signatures import directions_answer, read_directions_answer
from keras_transformer.languages.directions import (
    Directions,
    Group,
    LanguageRequest,
    TaskPrompt,
    groups_of,
    split_tag,
)
from tests.decoding.multilingual import SOURCE_PROMPTS, TARGET_PROMPTS, multilingual, with_directions
from tests.decoding.multilingual import english_in_every_direction as english_in_every_direction
from tests.decoding.support import SHORT, run_signature

ENGINES = ("tensorflow", "onnx")
OTHER = "We sold nine books."
CODES = ("de", "en", "pt-br", "pt-pt", "sr-cyrl", "zh-hans", "zh-hant")
MANY = Directions(
    ("en", "de"),
    groups=(
        Group(
            {code: TaskPrompt(source_mark=index) for index, code in enumerate(CODES)},
            {code: TaskPrompt(target_mark=index) for index, code in enumerate(CODES)},
        ),
    ),
)
TAGS = {
    "": ("en", "de"),
    ">><<": ("en", "de"),
    ">>DE<<": ("en", "de"),
    ">>deu_Latn<< ": ("en", "de"),
    "\ufeff >>German<<": ("en", "de"),
    ">> Deutsch << ": ("en", "de"),
    ">>Alemán:Inglés<<": ("de", "en"),
    ">>Grüße<<": None,
    ">>de-CH:en_XX<<": ("de", "en"),
    ">>pt_BR:<<": ("pt-br", "de"),
    ">>:por-PT<<": ("en", "pt-pt"),
    ">>zh<<": ("en", "zh-hans"),
    ">>zh-TW<<": ("en", "zh-hant"),
    ">>cmn_Hant<<": ("en", "zh-hant"),
    ">>sr<<": ("en", "sr-cyrl"),
    ">>sr-Latn<<": None,
    ">>pt<<": None,  # which of the two?
    ">>en<<": None,  # from what?
    ">>de:de<<": None,
    ">>xx<<": None,
    ">>xx:de<<": None,
}


def test_a_tag_means_the_same_in_python_and_in_the_graph():
    graph = GraphDirections(MANY)
    read = graph.read(tf.constant([f"{tag}Hi" for tag in TAGS]))
    sources, targets = (of(read.direction, str).numpy() for of in (graph.of_source, graph.of_target))
    for row, (tag, languages) in enumerate(TAGS.items()):
        asked, rest = split_tag(f"{tag}Hi")
        found = MANY.find(asked)
        assert (rest, found and found.languages) == ("Hi", languages), tag
        assert (read.refused[row], read.start[row]) == (languages is None, len(tag)), tag
        if languages:
            assert (sources[row].decode(), targets[row].decode(), read.text[row]) == (*languages, "Hi"), tag


@pytest.mark.parametrize("text", [">>Good day<< he said", "a >>de<< b", ">>a:b:c<<", ">de< a"])
def test_other_text_in_angle_brackets_is_no_tag(text):
    assert split_tag(text) == (LanguageRequest(), text)
    assert GraphDirections(MANY).read(tf.constant([text])).text.numpy().tolist() == [text.encode()]


def test_a_source_need_not_be_named_if_the_model_is_not_told_it():
    prompts = {("en", "de"): TaskPrompt(source_mark=5), ("de", "en"): TaskPrompt(source_mark=6)}
    to_english = Directions(("en", "de"), groups=groups_of({**prompts, ("fr", "en"): prompts["de", "en"]}))
    assert to_english.choose(LanguageRequest(target="en")).prompt == TaskPrompt(source_mark=6)
    assert to_english.choose(LanguageRequest(source="Französisch")).languages == ("fr", "en")
    with pytest.raises(UserError, match=r"Name the source too.*between any two of de, en, pt-br"):
        MANY.choose(LanguageRequest(target="en"))


def test_a_region_with_another_script_gives_a_warning_where_the_model_cannot_tell():
    one_each = Directions(groups=groups_of({("en", "zh"): TaskPrompt("a"), ("en", "no"): TaskPrompt("b")}))
    with pytest.warns(Adapted, match="may not be in the script of zh_TW"):
        assert one_each.choose(LanguageRequest(target="zh_TW")).target == "zh"
    with warnings.catch_warnings(action="error"):
        assert [one_each.choose(LanguageRequest(target=tag)).target for tag in ("zh-CN", "nb-NO")] == [
            "zh",
            "no",
        ]
        assert MANY.choose(LanguageRequest(target="zh-TW")).target == "zh-hant"


@pytest.fixture(scope="module")
def models(translator, tmp_path_factory):
    @functools.cache
    def load(kind, engine):
        if engine == "tensorflow":
            return multilingual(translator, TARGET_PROMPTS if kind == "target marks" else SOURCE_PROMPTS)
        load(kind, "tensorflow").save(folder := tmp_path_factory.mktemp("directions"))
        return Translator.load(folder, engine="onnx")

    return load


@pytest.fixture(params=ENGINES)
def model(request, models):
    return models("source prompts", request.param)


def by_hand(translator, prompt, text, target):
    """The log-probabilities of the target's pieces and its end, from the Keras model's whole pass."""
    source, wanted = translator.tokenizer.encode([prompt.prefix + text, target])
    source = [*([] if prompt.source_mark is None else [prompt.source_mark]), *source, 3]
    starts = [2] if prompt.target_mark is None else [2, prompt.target_mark]
    logits = translator.model((np.array([source]), np.array([starts + wanted])))[0, len(starts) - 1 :]
    return tf.nn.log_softmax(logits).numpy(), [*wanted, 3]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("kind", "prompts"), [("source prompts", SOURCE_PROMPTS), ("target marks", TARGET_PROMPTS)]
)
def test_each_row_gets_its_own_prompt(models, translator, engine, kind, prompts):
    model, target = models(kind, engine), "Sie hat zwei Vögel gezählt."
    texts = [f">>{source}:{to}<< {SHORT}" for source, to in prompts]
    scores = model.score(texts, [target] * len(prompts))
    firsts = model.search(texts, beam_size=1, max_length=1, length_penalty=0, protect=False)
    assert len({round(score.log_probability, 3) for score in scores}) == len(prompts)
    for prompt, score, first in zip(prompts.values(), scores, firsts, strict=True):
        log_probs, wanted = by_hand(translator, prompt, SHORT, target)
        assert score.length == len(wanted)
        assert score.log_probability == pytest.approx(log_probs[range(len(wanted)), wanted].sum(), abs=2e-3)
        log_probs, wanted = by_hand(translator, prompt, SHORT, first.text)
        assert first.score == pytest.approx(log_probs[range(2), wanted].sum(), abs=2e-3)


CONTROLS = [
    {},
    {"n_best": 3, "align": True, "no_repeat_ngram": 2},
    {"glossary": {"birds": "Katzen"}, "align": True},
    {"target_prefix": "Wir ha", "align": True},
    {"split": False, "protect": False},
]


@pytest.mark.parametrize("kind", ["source prompts", "target marks"])
def test_examples_are_read_in_each_rows_own_direction(models, kind):
    engines = [models(kind, engine).engine for engine in ENGINES]
    offered, examples = engines[0].directions, (("She has counted ten birds.", "Wir haben zehn Vögel."),)
    requests = [
        Request(SHORT, offered.choose(LanguageRequest(*pair)), SearchOptions(align=True), examples=own)
        for pair in offered.pairs()[:3]
        for own in (examples, ())
    ]
    found, wanted = (engine.translate(requests) for engine in engines)
    for one, other in zip(found, wanted, strict=True):
        assert (one.text, one.score) == (other.text, pytest.approx(other.score, abs=1e-3))
        assert [word.source_start for word in one.words] == [word.source_start for word in other.words]
    assert found[0].score != pytest.approx(found[1].score, abs=1e-2)


@pytest.mark.parametrize("kind", ["source prompts", "target marks"])
def test_mixed_rows_are_as_from_models_of_one_direction(models, translator, tmp_path, kind):
    """With every control. The German list of abbreviations has "Bsp", the English not."""
    prompts, texts = TARGET_PROMPTS if kind == "target marks" else SOURCE_PROMPTS, []
    paragraph = f"{SHORT} See www.a.org, Bsp. Two.\nI SOLD WHAT I HAD."
    singles = []
    for pair, prompt in prompts.items():
        with_directions(translator, Directions(pair, prompt)).save(tmp_path / "-".join(pair))
        singles.append(Translator.load(tmp_path / "-".join(pair), engine="onnx"))
        texts.append(f">>{':'.join(pair)}<< {paragraph}")
    for options in CONTROLS:
        wanted = [single.search([paragraph], **options)[0] for single in singles]
        for engine in ENGINES:
            for text, one, alone in zip(
                texts, models(kind, engine).search(texts, **options), wanted, strict=True
            ):
                assert [h.text for h in one.alternatives] == [h.text for h in alone.alternatives]
                assert (one.score, one.warnings) == (pytest.approx(alone.score, abs=1e-3), alone.warnings)
                sources = [text[word.source_start : word.source_end] for word in one.words]
                assert sources == [paragraph[word.source_start : word.source_end] for word in alone.words]


def test_arguments_tags_and_the_default_agree(model):
    assert model.directions == list(SOURCE_PROMPTS)
    tagged = model.search([f">>de<< {SHORT}", f">>fr<<{SHORT}", f">>de:fr<< {SHORT}"])
    assert len({one.score for one in tagged}) == 3
    given = model.search(
        [SHORT] * 3, target_language=[None, "French", "fr"], source_language=[None, "en", "de"]
    )
    overruled = model.search([SHORT, f">>fr<< {SHORT}", f">>de:fr<< {SHORT}"], target_language="de")
    for found in given, overruled:
        assert [one.score for one in found] == pytest.approx([one.score for one in tagged], abs=1e-4)
    drawn = model.sample([SHORT, f">>de:fr<< {SHORT}"], seed=3, target_language="fr", source_language="de")
    assert drawn[0].text == drawn[1].text
    assert drawn[0].score != pytest.approx(model.sample([SHORT], seed=3)[0].score)


def test_a_prefix_in_a_text_is_text_and_chooses_no_direction(model, translator):
    text, target = f"On May 4: {SHORT}", "Sie hat zwei Vögel gezählt."
    for pair in ("de", "fr"), ("de", "zh-hant"):
        [found] = model.score([f">>{':'.join(pair)}<< {text}"], [target])
        log_probs, ids = by_hand(translator, SOURCE_PROMPTS[pair], text, target)
        assert found.log_probability == pytest.approx(log_probs[np.arange(len(ids)), ids].sum(), abs=1e-3)


def test_places_in_the_source_count_only_what_the_caller_wrote(model):
    [given] = model.search([SHORT], target_language="fr", align=True)
    assert {SHORT[word.source_start : word.source_end] for word in given.words} <= {*SHORT[:-1].split(), "."}
    inputs = {"text": np.array([f">>fr<< {SHORT}".encode()], object), "split": np.array([True])}
    inputs |= {name: np.array([b""], object) for name in ("target_prefix", "glossary")}
    inputs |= {name: np.array([-1], "int32") for name in ("beam_size", "max_length", "no_repeat_ngram")}
    raw = run_signature(model, "beam_search", {**inputs, "length_penalty": np.float32([-1])})
    assert raw["alignments"][0, :, 2].tolist() == [word.source_start + 7 for word in given.words]


def test_a_text_too_long_for_a_signature_keeps_its_direction(models):
    model = models("source prompts", "onnx")
    text = f"{SHORT}{' ' * 20_000}" * 3 + SHORT
    [one], [whole] = (model.search([f">>de:fr<< {own}"]) for own in (SHORT, text))
    assert (whole.text, whole.truncated) == (" ".join([one.text] * 4), False)
    assert whole.score == pytest.approx(one.score, abs=1e-4)


def test_a_direction_that_the_model_lacks_is_refused_and_fails_no_other_row(model):
    for texts, options in ([SHORT], {"target_language": "it"}), ([SHORT, f">>it<< {SHORT}"], {}):
        with pytest.raises(
            UserError, match=r"does not translate to it. It has: en to de, fr; de to fr, zh-hant"
        ):
            model.translate(texts, **options)
    texts = np.array([f">>it<< {SHORT}".encode(), SHORT.encode(), b">>fr:de<<", b">>fr<< "], object)
    found = run_signature(model, "serving_default", {"text": texts})
    assert found["translation"].tolist() == [b"", model.translate([SHORT])[0].encode(), b"", b""]
    scored = run_signature(model, "score", {"text": texts, "target": texts})
    for outputs, name in (found, "score"), (scored, "log_probability"):
        assert outputs["truncated"].tolist() == (outputs[name] == -1e9).tolist() == [True, False, True, False]


@pytest.mark.parametrize("wrong", [3, "", ["de"], ("de", b"fr")])
def test_a_language_must_be_a_code(models, wrong):
    with pytest.raises(UserError, match=r"target.language"):
        models("source prompts", "onnx").translate([SHORT, OTHER], target_language=wrong)


def test_a_model_of_one_direction_reads_no_tag(translator):
    assert translator.directions == [("en", "de")]
    text = f">>fr<< {SHORT}"
    log_probs, wanted = by_hand(translator, TaskPrompt(), text, "Sie")
    [score] = translator.score([text], ["Sie"], target_language="de-AT", source_language="English")
    assert score.log_probability == pytest.approx(log_probs[range(len(wanted)), wanted].sum(), abs=2e-3)
    with pytest.raises(UserError, match=r"does not translate to fr. It has: en to de"):
        translator.translate([SHORT], target_language="fr")
    with pytest.raises(UserError, match="languages are not recorded"):
        with_directions(translator, Directions()).translate([SHORT], target_language="de")


def test_a_served_model_that_tells_no_default_gets_its_first_direction():
    told = directions_answer(Directions(groups=groups_of(SOURCE_PROMPTS)))
    assert read_directions_answer(told).default.languages == ("en", "de")


def test_attention_shows_the_marks(models):
    model = models("target marks", "tensorflow")
    found = model.attention(SHORT, target_language="fr")
    assert found.translation == model.translate([SHORT], target_language="fr")[0]
    assert found.source[0] == found.target[0] == found.decoder_input[1] == "<unk>"
    assert found.cross.shape[2:] == (len(found.target), len(found.source))


def test_a_manifest_with_impossible_directions_is_refused_in_one_line(models, tmp_path):
    models("source prompts", "tensorflow").save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["directions"][0] == {
        "sources": {"en": {}},
        "targets": {"de": {}, "fr": {"source_mark": 1}},
    }
    prompts = [{"source_mark": 10**6}, {"source_mark": -1}, {"target_mark": 1}, {"prefix": 3}, {"tag": 1}, 7]
    changes = [
        {"directions": [{"sources": {"en": {}}, "targets": {"de": {}, "fr": prompt}}]} for prompt in prompts
    ]
    changes += [{"languages": ["en", "it"]}, {"directions": [3]}, {"directions": None}, {"marks": {"a": 1}}]
    for change in changes:
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | change))
        with pytest.raises(UserError, match=r"manifest.json is damaged"):
            Translator.load(tmp_path, engine="onnx")
