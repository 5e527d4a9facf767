"""Which model answers for two codes, and what `auto` finds. No model runs here."""

import time

import pytest

from keras_transformer.languages.directions import NO_PROMPT, Directions, Group
from keras_transformer.server.core.status import ServingError
from keras_transformer.server.libretranslate.detection import assume, detect, html_prose
from keras_transformer.server.libretranslate.language_index import LanguageIndex, Tag

ENGLISH = "The children are playing in the garden behind the old house."
GERMAN = "Die Kinder spielen im Garten hinter dem alten Haus."
FRENCH = "Les enfants jouent dans le jardin derrière la vieille maison."


def offer_of(*pairs):
    """A model for each pair, such as "en:de", named as that."""
    return LanguageIndex({pair: Directions(tuple(pair.split(":"))) for pair in pairs})


MANY = offer_of(
    "en:de", "en:pt-pt", "en:pt-br", "fr:pt", "en:zh", "en:zh-hant", "zh:en", "zh:zh-hant", "no:en"
)


@pytest.mark.parametrize(
    ("source", "target", "model"),
    [
        ("en_US", "DE", "en:de"),
        ("eng", "de-AT", "en:de"),
        ("en", "pt-BR", "en:pt-br"),
        ("en", "pb", "en:pt-br"),
        ("en", "pt_PT", "en:pt-pt"),
        ("fr", "pt-BR", "fr:pt"),
        *(("en", code, "en:zh") for code in ("zh", "zh-Hans", "zh_CN")),
        *(("en", code, "en:zh-hant") for code in ("zt", "zh-Hant", "zh-TW", "zh_Hant_HK")),
        ("zt", "en", "zh:en"),
        ("zh", "zt", "zh:zh-hant"),
        ("nb_NO", "en", "no:en"),
        *((*pair, None) for pair in [("de", "de"), ("en-US", "en-GB"), ("zt", "zt"), ("pt", "pt-BR")]),
    ],
)
def test_codes_as_tools_send_them(source, target, model):
    choice = MANY.choose(source, target)
    assert (choice and choice.model) == model


@pytest.mark.parametrize(
    ("pair", "source", "target"),
    [
        ("en:zh", "en", "zt"),
        ("en:zh", "zh", "zh-TW"),
        ("en:zh-hant", "en", "zh"),
        ("en:pt-pt", "en", "pt-BR"),
        ("en:de", "de", "en"),
        ("en:de", "ja", "ja"),
        ("no:en", "da", "en"),
        ("en:de", "e", "de-"),
    ],
)
def test_another_script_or_region_is_no_answer(pair, source, target):
    with pytest.raises(ServingError, match=f"{source} to {target}. On offer: {pair.replace(':', ' to ')}.$"):
        offer_of(pair).choose(source, target)


def test_variants_are_listed_as_tools_write_them():
    names = {one["code"]: one["name"] for one in MANY.languages()}
    assert (names["pt-BR"], names["zh-Hant"]) == ("Portuguese (Brazil)", "Chinese (Traditional)")


def test_the_first_model_with_a_direction_has_it():
    offer = LanguageIndex(
        {"none": Directions(), "b": Directions(("en", "de")), "a": Directions(("en", "de"))}
    )
    assert offer.choose("en", "de").model == "b"


@pytest.mark.parametrize(
    ("models", "why"), [({"old": Directions()}, "no languages are recorded for 'old'"), ({}, "no translator")]
)
def test_an_empty_offer_says_why(models, why):
    assert LanguageIndex(models).languages() == []
    with pytest.raises(ServingError, match=why):
        LanguageIndex(models).choose("en", "de")


def test_forty_thousand_directions_stay_quick():
    codes = dict.fromkeys(
        (f"q{one}{other}" for one in "abcdefghij" for other in "abcdefghijklmnopqrst"), NO_PROMPT
    )
    Tag.of("eng")  # loads babel's tables
    began = time.thread_time()
    offer = LanguageIndex({"nllb": Directions(groups=(Group(codes, codes),))})
    assert [len(one["targets"]) for one in offer.languages()] == [199] * 200
    assert all(offer.choose(code, "qjt") for code in list(codes)[:-1])
    assert time.thread_time() - began < 1
    assert len(offer.refusal("No.").message) < 1100


def languages(*arguments):
    return [one.language for one in detect(*arguments)]


def test_each_text_of_a_list_has_its_own_language():
    texts = [GERMAN, FRENCH, "A man rides a bike.", GERMAN.upper()]
    assert languages(texts, ["de", "fr"], "en") == ["de", "fr", "en", "de"]


def test_a_word_takes_the_language_of_its_list():
    assert languages([GERMAN, "OK", ""], ["fr", "de"], "en") == ["de"] * 3
    assert languages([FRENCH, "OK", ""], ["de", "fr"], "en") == ["fr"] * 3


@pytest.mark.parametrize(
    "text", ["Save", "Cancel", "Open file", "Hello", "42", "https://example.com/der/die"]
)
def test_what_says_little_is_neither_foreign_nor_in_the_target(text):
    assert languages([text], ["en"], "de") == ["en"]


def test_a_few_words_that_might_be_the_targets_are_translated():
    texts = ["Warm winter jacket", "Winter sale", "Kindergarten teacher"]
    assert [languages([text], ["en"], "de") for text in texts] == [["en"]] * 3
    assert languages([*texts, "Speichern"], ["en"], "de") == ["en", "en", "en", "de"]


@pytest.mark.parametrize("text", ["Привет", "Merci beaucoup", "Muchas gracias"])
def test_a_few_foreign_words_are_doubted(text):
    for found, usual in (
        assume([text, "Save"], "en", "de"),
        detect([text], ["en"], "de") + detect(["Save"], ["en"], "de"),
    ):
        assert (found.doubtful, found.confidence < 0.5, usual.doubtful) == (True, True, False)


def test_a_language_that_is_not_on_offer_is_told():
    [found] = detect([FRENCH], ["en", "es"], "de")
    assert (found.language, found.foreign) == ("fr", True)
    assert languages([FRENCH, GERMAN], ["de", "mul"], "en") == ["mul", "de"]


def test_a_close_relative_or_another_code_counts_as_the_language():
    assert languages(["佢哋喺屋企後面個花園度玩緊，好開心㗎。"], ["de", "zh-hant", "zh"], "en") == ["zh"]
    assert languages(["Barna leker i hagen bak det gamle huset."], ["de", "nb"], "en") == ["nb"]


def test_a_source_that_the_detector_does_not_know():
    samoan = "O loo taaalo tamaiti i le togalaau i tua o le fale tuai."
    assert languages([samoan, ENGLISH], ["sm"], "en") == ["sm", "en"]
    assert [one.doubtful for one in detect(["Talofa", GERMAN], ["sm", "de"], "en")] == [True, False]


def test_a_guess_among_several_is_doubtful():
    assert [detect([text], ["de", "fr", "es"], "en")[0].doubtful for text in ("OK", FRENCH)] == [True, False]


def test_the_only_source_is_assumed():
    found = assume([ENGLISH, "Hallo Welt", FRENCH, GERMAN], "en", "de")
    assert [(one.language, round(one.confidence), one.doubtful) for one in found] == [
        *[("en", 1, False)] * 2,
        ("en", 0, True),
        ("de", 1, False),
    ]


def test_only_the_prose_of_html_is_read():
    html = f'<p class="{ENGLISH}">Gr&uuml;&szlig;e<code>{ENGLISH}</code></p><script>{ENGLISH}</script>'
    assert html_prose(html, "q") == "Grüße"
