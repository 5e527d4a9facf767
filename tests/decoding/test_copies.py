"""A sentence that the model copies gets a second attempt."""

import pytest

from keras_transformer import Translator
from keras_transformer.inference.results import Hypothesis, Translation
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
