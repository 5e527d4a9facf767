"""Memories for tests, and an engine that shows what it was asked."""

import pytest

from keras_transformer import ParallelCorpus, TranslationMemory
from keras_transformer.inference.results import Hypothesis, Translation
from keras_transformer.languages.directions import Directions

EN_DE = ("en", "de")


def memory_of(*pairs, languages=EN_DE):
    return TranslationMemory(ParallelCorpus.from_pairs(pairs, languages=languages))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def catalogue(body, language="de", more=""):
    return f'msgid ""\nmsgstr "Language: {language}\\n{more}"\n\n{body}'


def message(source, target, before=""):
    return f'{before}\nmsgid "{source}"\nmsgstr "{target}"\n\n'


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/keras-transformer/memory"


class Shouting:
    """An engine whose translation is the text in capitals."""

    directions, rules = Directions(EN_DE), None

    def __init__(self):
        self.asked = []

    def translate(self, requests, run=None):
        self.asked += requests
        texts = [request.text.upper().rstrip(" ") for request in requests]
        return [Translation(text, -1.0, False, (Hypothesis(text, -1.0),)) for text in texts]
