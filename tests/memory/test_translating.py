"""Translating with a memory, under every control."""

import json

import pytest

from keras_transformer import Translator
from keras_transformer.errors import Adapted, UserError
from tests.memory.support import Shouting, cache_folder, memory_of, write  # noqa: F401
from tests.support import command, lines

pytestmark = pytest.mark.quick

PAPER = "The printer has no paper.", "Dem Drucker fehlt Papier."
TWO = "Wait here. Help is coming.", "Warten Sie hier auf Hilfe."
BIRDS = "She has counted two birds.", "Zwei Vögel hat sie gezählt."


@pytest.fixture(scope="module")
def memory():
    return memory_of(PAPER, TWO, BIRDS)


@pytest.fixture(scope="module")
def model(trained):
    return Translator.load(trained / "model", threads=1)


def search(text, memory, **options):
    engine = Shouting()
    [found] = Translator.from_engine(engine).search([text], memory=memory, **options)
    return found, [(request.text, request.examples) for request in engine.asked]


def test_an_exact_match_never_reaches_the_engine(memory):
    found, asked = search(PAPER[0], memory)
    assert (found.text, found.match, found.warnings, asked) == (PAPER[1], 1, (), [])


def test_a_near_match_is_an_example_and_a_poor_one_changes_nothing(memory):
    found, asked = search("The printer has no ink.", memory)
    assert (found.match, asked[0][1][0]) == (pytest.approx(5 / 6), PAPER)
    for text in ("Nobody in the town knew why it was so.", "One bell rang. Nobody in the town knew why."):
        assert search(text, memory) == search(text, None)


def test_a_long_text_is_matched_by_paragraphs_and_sentences(memory):
    found, asked = search(f"{TWO[0]}\n\n- {PAPER[0]}\nGo on. The printer has no ink. {PAPER[0]}", memory)
    assert found.text == f"{TWO[1]}\n\n- {PAPER[1]}\nGO ON. THE PRINTER HAS NO INK. {PAPER[1]}"
    [(text, examples)] = asked
    assert (text, PAPER in examples) == ("Go on. The printer has no ink. ", True)
    assert 0.5 < found.match < 1
    assert search(f"{PAPER[0]} {BIRDS[0]}", memory)[0].match == 1
    assert search(f"{PAPER[0]} {BIRDS[0]}", memory, split=False)[0].match < 1


def test_a_text_of_many_near_matches_has_examples_for_each_sentence():
    words = [first + second for first in "bcdfghjk" for second in ("ax", "ex", "ix", "ox", "ux")]
    memory = memory_of(*((f"The {word} is red.", f"Das {word} ist rot.") for word in words))
    _, asked = search(" ".join(f"The {word} is blue." for word in words), memory)
    assert max(len(examples) for _, examples in asked) <= 64
    for word in words:
        assert any(
            word in text and f"Das {word} ist rot." in dict(examples).values() for text, examples in asked
        )


def test_approved_text_beats_a_glossary_with_a_warning(memory):
    assert search(PAPER[0], memory, glossary={"paper": "Papier"})[0].warnings == ()
    found, _ = search(PAPER[0], memory, glossary={"paper": "Blatt"})
    assert (found.text, found.warnings) == (PAPER[1], ("term",))


def test_a_target_prefix_beats_an_entry_that_begins_otherwise(memory):
    assert search(PAPER[0], memory, target_prefix="Dem")[0].match == 1
    found, asked = search(PAPER[0], memory, target_prefix="Der")
    assert (found.match, asked[0][1][0]) == (0.99, PAPER)


def test_alternatives_follow_the_approved_text(model, memory):
    [found] = model.search([BIRDS[0]], memory=memory, n_best=3)
    texts = [one.text for one in found.alternatives]
    assert texts == [BIRDS[1], *(one.text for one in model.search([BIRDS[0]], n_best=3)[0].alternatives[:2])]


def test_a_sample_of_approved_text_is_that_text(model, memory):
    assert model.sample([BIRDS[0]], memory=memory, temperature=5)[0].text == BIRDS[1]


def test_approved_words_are_aligned_as_the_model_aligns_them(model):
    text = "We sold nine books. She has counted two birds."
    [alone] = model.search([text], align=True)
    [found] = model.search([text], align=True, memory=memory_of((BIRDS[0], alone.text.rpartition(". ")[2])))
    assert found.text == alone.text
    assert [vars(word) | {"confidence": 0} for word in found.words] == [
        vars(word) | {"confidence": 0} for word in alone.words
    ]


def test_markup_is_matched_too(model):
    memory = memory_of(("She has counted <i>two birds</i>.", "<i>Zwei Vögel</i> hat sie gezählt."))
    [found] = model.search(["<p>She has counted <b>two birds</b>.</p>"], format="html", memory=memory)
    assert (found.text, found.match) == ("<p><b>Zwei Vögel</b> hat sie gezählt.</p>", 1)


def test_a_memory_in_another_direction_is_reported():
    with pytest.warns(Adapted, match="no entries from en to de. It has: en to fr"):
        assert search("Save", memory_of(("Save", "Sauver"), languages=("en", "fr")))[0].match is None
    with pytest.raises(UserError, match="TranslationMemory"):
        search("Save", "memory.tmx")


def test_evaluate_leaves_a_pairs_own_entry_out(trained, tmp_path):
    sources = lines(trained / "test.en")[:3]
    test_set = write(tmp_path / "test.tsv", "".join(f"{one}\tSo soll es lauten, {one}\n" for one in sources))
    other = write(tmp_path / "other.tsv", f"{sources[0]}\tSo soll es heißen\n")
    memories = ["--memory", other, "--memory", test_set]
    found = json.loads(
        command("evaluate", trained / "model", "--corpus", test_set, *memories, "--json").stdout
    )
    assert found["matches"]["exact"] == 1
    assert found["bleu"] < 60
