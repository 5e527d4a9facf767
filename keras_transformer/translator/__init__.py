"""`Translator`, which opens any stored model and translates with it."""

from keras_transformer.translator.model import Translator, choose_engine

__all__ = ["Translator", "choose_engine"]
