"""A sentence that the model copies, or in which an example misleads it, gets a second attempt."""

import pytest

from keras_transformer import ParallelCorpus, TranslationMemory, Translator
from keras_transformer.inference.results import Hypothesis, PairScore, Translation
from keras_transformer.languages.directions import Directions
from keras_transformer.text.copying import is_copy

pytestmark = pytest.mark.quick

COPIED = "Watch and stream video content."
HYPOTHESES = [COPIED, "Watch und stream video content.", "Videos.", "Videos ansehen und streamen."]


class Copier:
    """An engine that copies what it does not know, and has better hypotheses further down its beam."""

    directions, rules = Directions(("en", "de")), None

    def translate(self, requests):
        results = []
        for request in requests:
            texts = (
                HYPOTHESES
                if request.text == COPIED
                else [request.text.replace("Good day", "Guten Tag").strip()]
            )
            found = tuple(Hypothesis(text, -rank) for rank, text in enumerate(texts))[
                : request.options.n_best
            ]
            results.append(Translation(texts[0], 0.0, False, found))
        return results


@pytest.mark.parametrize(
    ("text", "options", "wanted", "warnings"),
    [
        (COPIED, {}, HYPOTHESES[-1], ()),
        (f"Good day. {COPIED}", {}, f"Guten Tag. {HYPOTHESES[-1]}", ()),
        (COPIED, {"split": False}, COPIED, ("untranslated",)),
        ("Nothing helps with this one.", {}, "Nothing helps with this one.", ("untranslated",)),
    ],
)
def test_the_best_whole_translation_replaces_a_copy(text, options, wanted, warnings):
    [found] = Translator.from_engine(Copier()).search([text], **options)
    assert (found.text, found.warnings) == (wanted, warnings)


@pytest.mark.parametrize(
    ("sentence", "output", "wanted"),
    [
        ("Note: This is the one way operation.", "Hinweis: This is the one way operation.", True),
        ("Run the tests with npm in bash.", "Führen Sie die Tests mit npm in bash aus.", False),
        ("Vivamus id mi enim.", "Vivamus id mi enim.", False),
        ("The Lord of the Rings", "The Lord of the Rings", False),
    ],
)
def test_what_counts_as_a_copy(sentence, output, wanted):
    assert is_copy(sentence, output, ("en", "de")) is wanted


class Follower:
    """An engine that prefers its example's target. A pair's score counts the `WORDS` that it gets right."""

    WORDS = (("minimum", "minimal"), ("maximum", "maximal"))
    directions, rules = Directions(("en", "de")), None

    def __init__(self, *guided):
        self.guided = guided

    def translate(self, requests):
        results = []
        for request in requests:
            texts = [request.examples[0][1], *self.guided] if request.examples else ["Allein: minimal 5."]
            found = tuple(Hypothesis(text, -rank) for rank, text in enumerate(texts))[
                : request.options.n_best
            ]
            results.append(Translation(texts[0], 0.0, False, found))
        return results

    def score(self, requests, targets):
        pairs = zip(requests, targets, strict=True)
        counts = (sum(a in one.text and b in target for a, b in self.WORDS) for one, target in pairs)
        return [PairScore(5.0 * count - 10, 5, False) for count in counts]


@pytest.mark.parametrize(
    ("guided", "wanted"),
    [
        (
            ["Die Größe ist 5.", "Die minimale Größe ist %d.", "Die minimale Größe ist 5."],
            "Die minimale Größe ist 5.",
        ),
        (["Die minimale Größe ist 7."], "Allein: minimal 5."),
    ],
)
def test_the_word_that_differs_from_a_near_match_follows_the_text(guided, wanted):
    memory = TranslationMemory(
        ParallelCorpus.from_pairs([("The maximum size is 5.", "Die maximale Größe ist 5.")])
    )
    translator = Translator.from_engine(Follower(*guided))
    assert translator.translate(["The minimum size is 5."], memory=memory) == [wanted]


def test_an_hour_of_another_half_of_the_day_is_not_carried_over():
    memory = TranslationMemory(
        ParallelCorpus.from_pairs([("It closes at 12:00 PM.", "Es schließt um 12:00 Uhr.")])
    )
    assert memory.lookup("It closes at 6:00 PM.")[0].similarity < 1
