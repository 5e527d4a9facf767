"""When a term counts as used, and the forms in which it is tried, without a model."""

import numpy as np
import pytest

from keras_transformer.engines.cpu.alignment import piece_links
from keras_transformer.text.glossary import Glossary, Term
from keras_transformer.text.inflection import inflected_forms
from keras_transformer.text.patterns import word_spans
from keras_transformer.text.protection import FOR_ANY_MODEL
from keras_transformer.text.stand_ins import protect
from keras_transformer.text.terms import COPIED, SHOWN, Attempt, places_of, unused, with_terms_shown

pytestmark = pytest.mark.quick


def protected(text, entry, *attempts):
    glossary = Glossary([entry.split("=")]).for_text(text)
    return protect(text, FOR_ANY_MODEL, glossary, "(?s).*", True, "en", dict(enumerate(attempts)))


@pytest.mark.parametrize(
    ("text", "entry", "translation", "origins", "is_used"),
    [
        ("dog under table", "dog=Köter", "Köter unter Tisch", "0 1 2", True),
        ("dog under table", "dog=Köter", "Hund unter Köter", "0 1 2", False),
        ("all items", "item=Eintrag", "allen Einträgen", "0 1", True),
        ("the dashboard", "dashboard=Übersicht", "der Übersichtsplan", "0 1", False),
        ("the user", "user=Nutzer", "der Benutzer", "0 1", False),
        ("a trade agreement", "trade=Handel", "ein Handelsabkommen", "0 12", True),
        ("Cancel it", "cancel=abbrechen", "Brechen Sie es ab", "0 0 1 0", True),
        ("Cancel it", "cancel=abbrechen", "Brechen Sie es", "0 0 1", False),
        ("on GitHub", "GitHub=GitHub", "auf Github", "0 1", False),
        ("dog and dog", "dog=Köter", "Köter und Hund", "02 1 02", False),
    ],
)
def test_a_term_is_used_in_any_form_but_only_for_its_own_word(text, entry, translation, origins, is_used):
    links = np.array(
        [[str(place) in own for place in range(len(word_spans(text)))] for own in origins.split()]
    )
    terms = protected(text, entry).terms
    assert terms
    assert (not unused(terms, text, translation, "de", links.astype("float32"))) == is_used


def test_a_term_is_shown_and_copied_in_its_form_and_in_the_case_of_its_place():
    found = protected("Items of %s, and items", "item=entrée", Attempt(SHOWN, "entrées"), Attempt(COPIED))
    assert with_terms_shown(found.text, found.terms) == "Entrées of X1, and X2"
    assert found.originals == ["%s", "entrée"]
    assert protected("Phone", "phone=iPhone").restore("") == "iPhone"
    assert {"Eintrag", "Einträge", "Eintrags"} <= set(inflected_forms("Eintrag", "de"))
    assert "mots de passe" in inflected_forms("mot de passe", "fr")


@pytest.mark.parametrize(
    ("text", "entry", "wanted"),
    [
        ("Copy X1 to X2", "Copy {a} to {b}=Nach {b}: {a}", "Nach X2: X1"),
        ("Save X1", "_Save %s=%s _sichern", "X1 sichern"),
        ("Open", "_Open=Ö_ffnen", "Öffnen"),
        ("Open", "&Open=開く(&O)", "開く"),
    ],
)
def test_a_message_matches_as_a_document_sends_it_with_stand_ins_and_no_access_key(text, entry, wanted):
    assert protected(text, entry).restore("") == wanted
    assert not protected("Open myfile now", "my_file=x").terms


def test_heads_that_look_at_a_subwords_origin_as_they_read_it_outvote_the_upper_layers():
    origins = np.eye(5)[[2, 0, 1, 4, 3]]
    writing = np.vstack([0.9 * origins + 0.02, np.zeros(5)])
    writing[1] = 0.3, 0.6, 0, 0, 0.1  # It looks ahead, as an article does.
    reading, stuck = np.vstack([np.zeros(5), origins]), np.tile(np.eye(5)[4], (6, 1))
    with_reader = np.stack([np.stack([reading, stuck], 1), np.stack([writing, writing], 1)], 1)
    assert piece_links(with_reader).argmax(axis=1).tolist() == [2, 0, 1, 4, 3]
    assert piece_links(with_reader[:, [1, 1]]).argmax(axis=1).tolist() == [2, 1, 1, 4, 3]


@pytest.mark.parametrize(
    ("verb", "sentence"),
    [
        ("hinzufügen", "Fügen Sie die Datei hinzu."),
        ("hinzufügen", "Wir haben sie hinzugefügt."),
        ("herunterladen", "Laden Sie sie herunter."),
        ("zurücksetzen", "Setzen Sie es zurück."),
    ],
)
def test_a_verb_is_found_whose_particle_begins_with_another(verb, sentence):
    assert len(places_of(Term("verb", verb), sentence, "de")) == 1
