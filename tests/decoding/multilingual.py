"""Models with several directions, made by giving prompts to one that has learned a single direction."""

import dataclasses

import pytest

from keras_transformer import Translator
from keras_transformer.inference import translating
from keras_transformer.languages.directions import Directions, TaskPrompt, groups_of

# The marks are pieces that spell nothing. Each prompt changes the model's input, and so its scores.
SOURCE_PROMPTS = {
    ("en", "de"): TaskPrompt(),
    ("en", "fr"): TaskPrompt(source_mark=1),
    ("de", "fr"): TaskPrompt("On May 4: ", source_mark=2),
    ("de", "zh-hant"): TaskPrompt("He "),
}
TARGET_PROMPTS = {
    pair: prompt._replace(target_mark=1 + pair.count("de") % 2) for pair, prompt in SOURCE_PROMPTS.items()
}


@pytest.fixture(autouse=True)
def english_in_every_direction(monkeypatch):
    """These models read only English, which a direction from German would leave as it is."""
    monkeypatch.setattr(translating, "foreign_language", lambda *_: None)


def with_directions(translator, directions):
    return Translator.from_bundle(dataclasses.replace(translator.bundle, directions=directions))


def multilingual(translator, prompts=SOURCE_PROMPTS, default=("en", "de")):
    """The same weights, with these directions."""
    return with_directions(translator, Directions(default, groups=groups_of(prompts)))
