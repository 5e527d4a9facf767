"""Models with several directions, made by giving cues to one that has learned a single direction."""

import dataclasses

from keras_transformer import Translator
from keras_transformer.languages.directions import Cue, Directions, groups_of

# The marks are pieces that spell nothing. Each cue changes the model's input, and so its scores.
SOURCE_CUES = {
    ("en", "de"): Cue(),
    ("en", "fr"): Cue(source_mark=1),
    ("de", "fr"): Cue("On May 4: ", source_mark=2),
    ("de", "zh-hant"): Cue("He "),
}
TARGET_CUES = {pair: cue._replace(target_mark=1 + pair.count("de") % 2) for pair, cue in SOURCE_CUES.items()}


def with_directions(translator, directions):
    return Translator.from_bundle(dataclasses.replace(translator.bundle, directions=directions))


def multilingual(translator, cues=SOURCE_CUES, default=("en", "de")):
    """The same weights, with these directions."""
    return with_directions(translator, Directions(default, groups=groups_of(cues)))
