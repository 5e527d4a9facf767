"""The real t5-small, whose vocabulary lacks Ö, ř, < and much else: on both engines, and as an export."""

import huggingface_hub
import pytest
import tensorflow as tf

from keras_transformer import Translator
from tests.decoding.allow_list import forbidden_ops
from tests.support import command, unavailable

NAME = "google-t5/t5-small"

# A source, and what its translation must hold.
KEPT = {
    "Doctors in Austria sell oil.": ["Österreich", "Öl"],
    "Changes are saved automatically.": ["Änderungen"],
    "Egypt and Ethiopia signed a deal.": ["Ägypten", "Äthiopien"],
    "Mr. Dvořák flew from Łódź to São Paulo.": ["Herr Dvořák", "von Łódź", "São Paulo"],
    "The value must be < 5 and > 2.": ["Wert", "< 5", "> 2"],
    "Thank you 🙂": ["Dank", "🙂"],
    "The sign says 東京 in red.": ["東京"],
    "The price is ¥500 or ₹300.": ["¥500 oder ₹300"],
    "Hello {name}, you have mail.": ["Hallo {name},"],
    "It is ~20 km away.": ["~20 km"],
    "The limit is 5 µg/m³ at ±2 °C.": ["5 µg/m³", "±2 °C"],
    "The form is at https://example.org/new-user_guide?page=2&lang=en today.": [
        "Formular",
        "https://example.org/new-user_guide?page=2&lang=en",
    ],
    "Write to customer.service@example.org for a refund.": ["an customer.service@example.org "],
    "Open the folder C:\\Users\\Public\\Documents and delete ~temp.": [
        "C:\\Users\\Public\\Documents",
        "~temp",
    ],
    "See www.example.org/children/books for more.": ["www.example.org/children/books"],
    "See para. 4 on pg. 7 of the contract.": ["Absatz 4 auf"],
    "I did not see NATO at 20 °C.": ["NATO", "20 °C"],
}
# A source, and the plain one whose translation it must get.
TWINS = {
    "WHERE DID YOU PUT THE KEYS?": "Where did you put the keys?",
    "I THINK THAT I SAW THE DOCTORS.": "I think that I saw the doctors.",
    "The chil\xaddren are play\xading in the gar\xadden.": "The children are playing in the garden.",
    "The Children Play With Obama'S Dog In London.": "The children play with Obama's dog in London.",
    "Why You Should Never Trust A Cheap Lock": "Why you should never trust a cheap lock",
    "A man\xa0is riding a\xa0bicycle.": "A man is riding a bicycle.",
    "A woman\u200b is reading a \u200bbook.": "A woman is reading a book.",
}
LEASE = (
    "The tenant shall keep the premises clean and in good repair, shall not make any alterations without "
    "the prior written consent of the landlord, shall pay all charges for water, gas and electricity, "
    "shall allow the landlord to enter the premises at reasonable times for the purpose of inspection, "
    "shall not keep any animals, shall not sublet the premises or any part of them, and shall return all "
    "keys to the landlord on the last day of the tenancy, failing which the landlord may change the locks"
    " at the tenant's expense."
)
# Given whole and as it is, the model leaves out, reverses or invents a part of each of these.
KEPT |= {
    LEASE: ["sauber", "Tiere", "Schlüssel", "Schlösser"],
    "The bus leaves at 6 a.m. Be there.": ["Der Bus", "Seien Sie da."],
    "I loved the book.It was too short.Buy it now.": ["Buch", "zu kurz", "Kaufen Sie es jetzt."],
    "Please do not\nturn off the computer while the update is\nbeing installed.": ["Computer nicht aus"],
    "Parking PROHIBITED from Monday to Friday": ["Parken von Montag bis Freitag VERBOTEN"],
    "NASA and UNESCO say it is STRICTLY forbidden.": ["NASA", "UNESCO", "STRENG verboten"],
    "DON'T BUY THIS, it's a scam.": ["Betrug", "NICHT"],
    "Thank you very much.": ["Vielen Dank."],
    "The boat is 40 feet long.": ["40 Fuß"],
    "The farm has 50 acres of land.": ["50 Acres"],
    "The wall is ten feet high.": ["zehn Fuß"],
    "The park covers 1,200 square miles.": ["Quadratmeilen"],
    "The hotel was dirty.": ["Das Hotel war schmutzig."],
    "summarize: the meeting was long and we agreed on nothing.": ["Zusammenfass", "war lang"],
    "Translate English to French: the house is big.": ["Französisch", "Haus ist groß"],
    "Thanks to @anna-smith for the fix in garden/tools#4.": ["@anna-smith", "garden/tools#4"],
    "Welcome to %PRODUCTNAME and %NAME% today": ["%PRODUCTNAME und %NAME%"],
    "Hello [name], you have %<count>d houses": ["Hallo [name]", "%<count>d Häuser"],
    "[laughs] That is funny.": ["[L", "lustig"],
    "Please wait…": ["warten", "…"],
    "We meet at 5 p.m.": ["17.00 Uhr"],
    "Anke Gellert-Helpenstein": ["Anke Gellert-Helpenstein"],
    "The U.S. Senate approved the project.": ["Der US-Senat"],
    "John Smith": ["John Smith"],
}


@pytest.fixture(scope="module")
def folder(once):
    try:
        huggingface_hub.hf_hub_download(NAME, "config.json")
    except OSError as error:
        unavailable(f"needs Hugging Face: {error}")
    prefix = "translate English to German: "
    return (
        once("t5-small", lambda out: command("import", NAME, "--prefix", prefix, "--out", out / "t5")) / "t5"
    )


@pytest.fixture(scope="module")
def t5(folder):
    return Translator.load(folder, engine="onnx")


def test_nothing_is_lost_and_nothing_is_reported(t5):
    for found, wanted in zip(t5.search(KEPT, n_best=2), KEPT.values(), strict=True):
        assert [part for part in wanted if part not in found.text] == []
        assert found.warnings == ()
        assert not any("\ue003" in one.text for one in found.alternatives)


def test_what_is_still_invented_after_a_second_try_is_reported(t5):
    [found] = t5.search(["The shower did not work and the staff did not care about it at all."])
    assert "Dusche" in found.text or found.warnings == ("cut",)
    assert t5.search(["Das Kind will kein Gift."])[0].text == "Das Kind will kein Gift."


def test_capitals_and_invisible_characters(t5):
    for source, found, plain in zip(TWINS, t5.translate(TWINS), t5.translate(TWINS.values()), strict=True):
        assert found == (plain.upper() if source.isupper() else plain)


def test_without_protection_the_loss_is_reported_and_plain_sentences_are_the_same(t5):
    [found] = t5.search(["Mr. Dvořák flew home."], protect=False)
    assert ("Dvořák" in found.text, found.warnings) == (False, ("characters",))
    plain = [text for text in TWINS.values() if "doctors" not in text]  # which needs an Ä
    assert t5.search(plain, protect=False, n_best=3) == t5.search(plain, n_best=3)


@pytest.mark.parametrize("protect", [True, False])
def test_a_term_may_hold_any_character_and_is_used_at_each_occurrence(t5, protect):
    glossary = {"Austria": "Österreich", "New York": "紐約", "house": "Gebäude"}
    texts = ["Austria is small.", "We live in New York now.", "This is my house, and that is your house."]
    found = t5.search(texts, glossary=glossary, protect=protect)
    assert [one.warnings for one in found] == [(), (), ()]
    assert found[0].text == "Österreich ist klein."
    assert "in 紐約" in found[1].text
    assert found[2].text == "Das ist mein Gebäude, und das ist Ihr Gebäude."


def test_the_bare_signature_of_the_export_gives_the_same(folder, t5, tmp_path):
    command("export", folder, tmp_path)
    assert forbidden_ops(tmp_path / "1") == set()
    texts = [*KEPT, *TWINS, "12:30", "Mr Erdogan's ökonomische Ära 𝔸"]
    loaded = tf.saved_model.load(str(tmp_path / "1"))
    found = loaded.signatures["serving_default"](text=tf.constant(texts))["translation"]
    assert [text.decode() for text in found.numpy()] == [one.text for one in t5.search(texts)]
