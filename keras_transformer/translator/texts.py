"""The methods of `Translator` that turn texts and arguments into requests for an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keras_transformer.checks import as_texts, check_choice
from keras_transformer.errors import UserError
from keras_transformer.inference import translating
from keras_transformer.inference.options import (
    SamplingOptions,
    SearchOptions,
)
from keras_transformer.inference.requests import Engine, Request
from keras_transformer.inference.results import PairScore, Translation, warn_of_losses
from keras_transformer.languages.choosing import for_text
from keras_transformer.languages.directions import Directions, LanguageRequest
from keras_transformer.text.glossary import Glossary

if TYPE_CHECKING:
    from keras_transformer.memory.memory import TranslationMemory

Language = str | Sequence[str | None] | None  # One language for all texts, or one for each.


class TextMethods(ABC):
    """Text to text, on whichever engine a subclass has."""

    @property
    @abstractmethod
    def engine(self) -> Engine: ...

    @property
    @abstractmethod
    def _directions(self) -> Directions:
        """Those of the engine, which need not be made for this."""

    def translate(self, texts: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each text, with the options of `search`. It warns of what is lost."""
        found = self.search(texts, **options)
        warn_of_losses(found)
        return [translation.text for translation in found]

    def search(
        self,
        texts: Iterable[str],
        *,
        n_best: int = 1,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        max_length: int | None = None,
        no_repeat_ngram: int | None = None,
        split: bool = True,
        target_prefix: str | Sequence[str] | None = None,
        glossary: Mapping[str, str] | Glossary | None = None,
        memory: "TranslationMemory | None" = None,
        align: bool = False,
        protect: bool | None = None,
        format: str = "text",
        target_language: Language = None,
        source_language: Language = None,
    ) -> list[Translation]:
        """Translations with scores. An option left out takes the value stored with the model.

        Args:
            n_best: how many alternatives to give. The model's own beam is widened if it has too few.
            no_repeat_ngram: forbids any run of so many subwords to occur twice in a sentence.
            split: whether to translate sentence by sentence, if the model's own setting allows it.
            target_prefix: how the translations begin; one for all texts, or one each.
            glossary: source terms, and the translations that must then appear.
            memory: approved translations. An exact match is returned, and near ones guide the model.
            align: whether to fill `words`, with confidences and alignments.
            protect: whether to copy what must not change, such as addresses and unreadable characters.
            format: "text", or "html" or "markdown", of which only the prose is translated.
            target_language: chooses among the `directions`; one for all texts, or one each. A tag at the
                start of a text, such as `>>de<<`, comes first.
            source_language: likewise.
        """
        check_choice("format", format, ("text", "html", "markdown"))
        options = SearchOptions(
            n_best=n_best,
            beam_size=beam_size,
            length_penalty=length_penalty,
            max_length=max_length,
            no_repeat_ngram=no_repeat_ngram,
            split=split,
            align=align,
            protect=protect,
        )
        texts = as_texts(texts)
        terms = glossary if isinstance(glossary, Glossary) else Glossary.from_mapping(glossary or {})
        _check_memory(memory)
        if format != "text":
            if n_best > 1 or target_prefix or align:
                raise UserError(f"n_best, target_prefix and align need plain text, but format is {format!r}.")
            from keras_transformer.documents.translating import translate_markup

            asked = _language_requests(source_language, target_language, len(texts))
            return translate_markup(self.engine, texts, asked, format, options, terms, memory)
        prefix = target_prefix or ""
        prefixes = _one_each(
            texts, [prefix] * len(texts) if isinstance(prefix, str) else prefix, "target prefixes"
        )
        directed = self._requests(texts, source_language, target_language, memory)
        requests = [
            request._replace(options=options, glossary=terms, target_prefix=own)
            for request, own in zip(directed, prefixes, strict=True)
        ]
        return translating.translate(self.engine, requests)

    def sample(
        self,
        texts: Iterable[str],
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        memory: "TranslationMemory | None" = None,
        target_language: Language = None,
        source_language: Language = None,
    ) -> list[Translation]:
        """A random translation of each text, which depends only on it, these options and the engine."""
        options = SearchOptions(sampling=SamplingOptions(temperature, top_k, top_p, seed))
        _check_memory(memory)
        requests = self._requests(as_texts(texts), source_language, target_language, memory)
        return translating.translate(self.engine, [one._replace(options=options) for one in requests])

    def score(
        self,
        texts: Iterable[str],
        targets: Iterable[str],
        *,
        target_language: Language = None,
        source_language: Language = None,
    ) -> list[PairScore]:
        """How likely the model finds each target as the translation of its text."""
        texts = as_texts(texts)
        requests = self._requests(texts, source_language, target_language)
        return translating.score(self.engine, requests, _one_each(texts, targets, "targets"))

    def _requests(
        self, texts: list[str], source: Language, target: Language, memory: "TranslationMemory | None" = None
    ) -> list[Request]:
        requests, directions = [], self._directions
        for text, asked in zip(texts, _language_requests(source, target, len(texts)), strict=True):
            direction, rest = for_text(directions, text, asked)
            requests.append(Request(rest, direction, start=len(text) - len(rest), memory=memory))
        return requests


def _language_requests(source: Language, target: Language, count: int) -> list[LanguageRequest]:
    sides = []
    for side, given in ("source", source), ("target", target):
        languages: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * count
        if len(languages) != count:
            raise UserError(
                f"There are {count} texts and {len(languages)} {side} languages; give one, or one each."
            )
        for one in languages:
            if not (one is None or (isinstance(one, str) and one.strip())):
                raise UserError(f"{side}_language is {one!r}. Give a code, such as 'de'.")
        sides.append(languages)
    return list(map(LanguageRequest, *sides))


def _check_memory(memory: object) -> None:
    if memory is not None:
        from keras_transformer.memory.memory import TranslationMemory

        if not isinstance(memory, TranslationMemory):
            raise UserError(
                f"memory is a {type(memory).__name__}. Make one with "
                "TranslationMemory(ParallelCorpus.from_file('memory.tmx')), say."
            )


def _one_each(texts: list[str], given: Iterable[str], what: str) -> list[str]:
    others = as_texts(given, what)
    if len(others) != len(texts):
        raise UserError(f"There are {len(texts)} texts and {len(others)} {what}; give one of each.")
    return others
