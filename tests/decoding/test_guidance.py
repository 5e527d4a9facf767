"""Choosing examples, their votes, their warning and their way through the signatures, without a model."""

import numpy as np
import pytest

from keras_transformer.engines import guidance
from keras_transformer.engines.cpu.guidance import Entries, Example, Guide, chosen
from keras_transformer.inference.options import MAX_TEXT_BYTES, SearchOptions
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Hypothesis, Translation
from keras_transformer.inference.signatures import SignatureEngine, run_signature
from keras_transformer.inference.warnings import with_warnings
from keras_transformer.languages.directions import Directions
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.negation import negations

pytestmark = pytest.mark.quick

DIRECTIONS = Directions(("en", "de"))


def example(*source, negated=0):
    return Example((99, *source), (1,), negated)


def test_after_the_nearest_come_those_that_cover_the_rest():
    nearest, alike, covering = example(1, 2, 3, 4, 9, 9), example(1, 2, 3, 8, 8, 8), example(7, 5, 6)
    found = chosen("", [1, 2, 3, 4, 5, 6], [example(8, 9), alike, covering, nearest], 1)
    assert list(found) == [nearest, covering, alike]
    assert chosen("", [1, 2, 3, 4, 5, 6], [covering._replace(source=(99, 6, 7))], 1) == {}


def test_a_close_example_with_another_negation_counts_far_less():
    same, opposite = example(1, 2, 3, 4, negated=1), example(1, 2, 3, 5)
    found = chosen("It isn't there", [1, 2, 3, 6], [same, opposite], 1)
    assert found[same] - found[opposite] == pytest.approx(guidance.BY_NEGATION)
    texts = (
        "Nothing, no, not under the unit",
        "Unmount it",
        "Pas de problème",
        "Файл не найден",
        "見つかりません",
    )
    assert list(map(negations, texts)) == [3, 1, 1, 1, 1]


def test_votes_follow_the_formula_whatever_else_is_in_the_batch():
    random = np.random.default_rng(0)
    ids, before, bases = np.array([4, 2, 4]), np.log([0.5, 0.9, 0.001]), np.array([-5.0, -4.0, -6.0])
    own = Entries(ids, before, random.normal(3, 1, (3, 8)), bases, np.array([0, 0, 1]))
    longer = Entries(np.arange(5), np.zeros(5), random.normal(size=(5, 8)), np.zeros(5), np.zeros(5))
    states = np.float32([own.states[:2] + 0.1, longer.states[:2]])
    probs = random.dirichlet(np.ones(6), (2, 2))
    log_probs = np.log(probs).astype("float32")
    Guide([own, longer]).mix(np.full((2, 2, 1), 4), log_probs, states)

    variances = own.states.var(axis=0)
    deviations = np.sqrt(variances + guidance.DAMPING * variances.mean())
    for state, wanted, found in zip(states[0], probs[0], log_probs[0], strict=True):
        votes = np.zeros(6)
        for token, log_prob, other, base, earlier in zip(*own, strict=True):
            a, b = ((one - own.states.mean(axis=0)) / deviations for one in (state, other))
            cosine, fall = a @ b / np.sqrt((a @ a) * (b @ b)), max(log_prob - np.log(wanted[token]), 0)
            votes[token] += (
                np.exp(base + guidance.BY_STATE * cosine - guidance.BY_REPEAT * (token == 4 and not earlier))
                / (1 + fall) ** guidance.BY_FALL
            )
        assert np.exp(found) == pytest.approx((wanted + votes) / (1 + votes.sum()), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "translation", "warned"),
    [
        ("Anna can open the file today", "Anna kann die Datei heute nicht öffnen", True),
        ("Anna can open the file today", "Anna kann die Datei heute öffnen", False),
        ("Now Paul can not open the file today", "Anna kann die Datei heute nicht öffnen", True),
        ("Now Paul can not open the file today", "Paul kann die Datei heute nicht öffnen", False),
        ("Anna can not open the folder today", "Anna kann den Ordner heute nicht öffnen", False),
        ("Something else is wrong", "Anna stimmt nicht", False),
    ],
)
def test_a_translation_that_keeps_the_examples_negation_or_name_is_warned_of(text, translation, warned):
    examples = (("Anna can not open the file today", "Anna kann die Datei heute nicht öffnen"),)
    request = Request(text, DIRECTIONS.default, examples=examples)
    assert (
        "match" in with_warnings(Translation(translation, 0.0, False, ()), request, None).warnings
    ) == warned


def test_a_negation_that_is_lost_is_warned_of_even_if_the_wording_is_new():
    examples = (("You are about to archive it", "Du bist dabei, es zu archivieren"),)
    request = Request("You are not about to archive it", DIRECTIONS.default, examples=examples)
    assert with_warnings(Translation("Du archivierst es", 0.0, False, ()), request, None).warnings == (
        "match",
    )


class Listener:
    """An engine that keeps its requests."""

    directions, rules = DIRECTIONS, None

    def translate(self, requests, run):
        self.requests = requests
        return [Translation("", 0.0, False, (Hypothesis("", 0.0),))] * len(requests)


@pytest.mark.parametrize(
    ("controls", "takes_examples", "signature"),
    [
        ({}, True, "with_examples"),
        ({"options": SearchOptions(beam_size=2), "glossary": Glossary([("a", "b")])}, True, "beam_search"),
        ({}, False, "serving_default"),
    ],
)
def test_examples_cross_the_signatures_with_any_control(controls, takes_examples, signature):
    served, used = Listener(), []

    def run(name, inputs, options):
        used.append(name)
        return run_signature(served, name, inputs, options)

    examples = ("a\tb\nc", "d"), ("x" * MAX_TEXT_BYTES, "too long"), ("ü", "ö")
    request = Request("text", DIRECTIONS.default, examples=examples, **controls)
    [found] = SignatureEngine(run, DIRECTIONS, takes_examples=takes_examples).translate([request])
    assert (used, found.truncated) == ([signature], False)
    assert served.requests[0].examples == ((("a b c", "d"), ("ü", "ö")) if takes_examples else ())
    assert served.requests[0].glossary.terms == request.glossary.terms
