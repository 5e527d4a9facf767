"""What the playground asks the server, without a browser."""

import pytest

from keras_transformer import Client, Translator
from keras_transformer.inference.results import Hypothesis, Translation, Word
from keras_transformer.languages.directions import Directions
from keras_transformer.server.app import Server
from keras_transformer.server.core.keys import Keys
from keras_transformer.server.playground.sentences import describe, read_typed_glossary
from keras_transformer.text.glossary import Term
from keras_transformer.text.patterns import word_spans
from tests.server.plain_http import answer, fetch, refusal
from tests.server.support import PATIENCE
from tests.support import command

PLAN, TRANSLATE = "/playground/plan", "/playground/translate"


@pytest.fixture(scope="module")
def server(export_server):
    return export_server("onnx")


def plan(server, text, **settings):
    return answer(server.rest_address, PLAN, {"model": "ende", "text": text, **settings})


def unsure_of(text, warnings=()):
    """A translation whose every word is unlikely."""
    words = tuple(Word(start, end, 0, 1, 0.001) for start, end in word_spans(text))
    return Translation(text, -1.0, False, (Hypothesis(text, -1.0),), words, warnings)


@pytest.mark.parametrize("separator", ["=>", "->", "→", "\t", "=", "-->"])
@pytest.mark.parametrize("space", ["", " ", "\t"])
def test_each_separator_is_read(separator, space):
    glossary, notes = read_typed_glossary(f"\n old  house{space}{separator}{space}Gebäude \r\n")
    assert (list(glossary.terms), notes) == ([("old house", "Gebäude")], [])


@pytest.mark.parametrize("line", ["a=b => c", "a=b = c", "a=b\tc"])
def test_a_term_may_hold_a_separator(line):
    assert list(read_typed_glossary(line)[0].terms) == [("a=b", "c")]


@pytest.mark.parametrize(
    "line",
    ["house", "house -", "house =", "house =>", "house=>", "=> Haus", "a=b =", "a = b = c", "dog = Köter"],
)
def test_an_unfinished_or_repeated_line_is_left_out(line):
    glossary, notes = read_typed_glossary(f"dog = Hund\n\n{line}")
    assert list(glossary.terms) == [("dog", "Hund")]
    assert [note[:18] for note in notes] == ["Line 3 is left out"]


def test_a_term_is_found_in_any_form(server):
    assert plan(server, "She has two dogs.", glossary="dog = Hund\ncat = Katze")["unmatched"] == ["cat"]
    found = describe(
        "x",
        unsure_of("Zwei alte Häuser"),
        [Term("house", "Haus")],
        Directions(("en", "de")).default,
    )
    assert [word["text"] for word in found["words"] if word["term"]] == ["Häuser"]


def test_neither_terms_nor_punctuation_are_doubtful():
    terms = [Term("within", "in"), Term("house", "altes Gebäude")]
    words = describe("x", unsure_of("Altes Gebäude, in Berlin."), terms)["words"]
    assert [word["text"] for word in words if word["doubtful"]] == ["Berlin"]
    assert [word["text"] for word in words if word["term"]] == ["Altes", "Gebäude", "in"]


@pytest.mark.parametrize(
    ("line", "terms"),
    [
        *((f"dog = Hund{end}", [("dog", "Hund")]) for end in (",", " ,", ";", "，", ",,")),
        ("well, = nun,", [("well,", "nun,")]),
        ("Inc = Inc.,", [("Inc", "Inc.")]),
        ("and = &amp;,", [("and", "&amp;")]),
        ("dog = ,", []),
    ],
)
def test_the_comma_that_ends_a_line_is_no_part_of_the_term(line, terms):
    assert list(read_typed_glossary(line)[0].terms) == terms


def test_copied_spans_are_whole_and_they_and_names_are_their_own_source():
    sentence = "Was Anna at a.com/x?y=1 or a.com with %s, %s and 12 to die?"
    translation = "Was Anna %s %s 12 die a.com (a.com/x?y=1)"
    found = describe(sentence, unsure_of(translation), [])
    words = found["words"]
    assert "".join(word["before"] + word["text"] for word in words) + found["after"] == translation
    copied = [(word["text"], word["source"], word["doubtful"]) for word in words if word["copied"]]
    assert copied == [(span, span, False) for span in ("%s", "%s", "a.com", "a.com/x?y=1")]
    others = [(word["text"], word["source"]) for word in words if not word["copied"]]
    assert others == [("Was", "W"), ("Anna", "Anna"), ("12", "12"), ("die", "W"), ("(", "W"), (")", "W")]


def test_a_warning_names_only_the_unused_terms():
    terms = [Term("dog", "Hund"), Term("cat", "Katze")]
    [warning] = describe("A dog and a cat.", unsure_of("Ein Hund.", ("term",)), terms)["warnings"]
    assert warning["message"].endswith("Unused: cat → Katze")


def test_the_list_of_models_keeps_its_form(server):
    assert answer(server.rest_address, "/playground/models")["models"] == ["ende"]


def test_terms_are_matched_as_the_engines_match_them(server):
    glossary = "dog = Hund\ncat = Katze\nBird = Vogel\nhound = Hund"
    assert plan(server, "A Dog. The cattle and a bird.", glossary=glossary)["unmatched"] == [
        "cat",
        "Bird",
        "hound",
    ]


@pytest.mark.parametrize("text", ["one two " * 4000, "語" * 30_000], ids=["spaced", "unspaced"])
def test_text_without_full_stops_is_cut_too(server, text):
    planned = plan(server, text)
    assert max(len(sentence.encode()) for sentence in planned["sentences"]) <= 1000
    rows = [instance["text"] for instance in planned["request"]["instances"]]
    assert "".join(planned["sentences"]) == "".join(rows) == text
    assert max(len(row.encode()) for row in rows) <= 32_768


@pytest.mark.parametrize("kind", ["onnx", "export"])
def test_the_sentences_add_up_to_the_translation_of_the_whole(export_server, kind):
    text = "\n She has counted two birds. Dr. Who has one.\n\n  three\tfour\n"
    server = export_server(kind)
    sentences = plan(server, text)["sentences"]
    found = answer(server.rest_address, TRANSLATE, {"model": "ende", "sentences": sentences})["sentences"]
    with Client(server.address, "ende") as client:
        [whole] = client.search([text])
    assert len(sentences) == 5
    assert "".join(one["text"] + one["gap"] for one in found) == whole.text


def test_a_model_that_does_not_split_gets_its_text_whole(translator, tmp_path):
    Translator(translator.model, translator.tokenizer, split=False).save(tmp_path / "model")
    command("export", tmp_path / "model", tmp_path / "onnx", "--format", "onnx")
    with Server("ende", tmp_path / "onnx", rest_port=0, rest_timeout_seconds=PATIENCE) as server:
        assert plan(server, "He has one. She has two.")["sentences"] == ["He has one. She has two."]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (PLAN, b"[]", 400, "JSON object"),
        (PLAN, b"\xff", 400, "JSON object"),
        (PLAN, {"text": 1}, 400, "'text' must be a string"),
        (PLAN, {"text": "a" * 100_001}, 400, "keras-transformer translate"),
        (PLAN, {"glossary": "a" * 40_000}, 400, "--glossary"),
        (PLAN, {"beam_size": 17}, 400, "from 1 to 16"),
        (PLAN, {"model": "none"}, 404, "none"),
        (TRANSLATE, {"sentences": "one"}, 400, "list of strings"),
        (TRANSLATE, {"sentences": ["one"] * 65}, 400, "at most 64"),
    ],
)
def test_bad_requests_are_refused(server, path, body, status, words):
    body = {"model": "ende", **body} if isinstance(body, dict) else body
    found, message = refusal(fetch(server.rest_address, path, body))
    assert found == status and words in message


def test_with_keys_on_nothing_succeeds_without_one(trained):
    body = {"model": "ende", "text": "one", "sentences": ["one"]}
    calls = [("/", None), ("/playground/models", None), (PLAN, body), (TRANSLATE, body)]
    with Server("ende", trained / "onnx", rest_port=0, api_keys=Keys(["secret"])) as server:
        for key, status in ((None, 401), ("wrong", 401), ("secret", 200)):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            assert [fetch(server.rest_address, *call, headers).status for call in calls] == [status] * 4
