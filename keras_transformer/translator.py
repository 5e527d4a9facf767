"""`Translator`: a model and its tokenizer, to translate with, save and export."""

import dataclasses
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from keras_transformer import store
from keras_transformer.errors import UserError
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.inference.options import SearchDefaults, check_attention_texts
from keras_transformer.inference.results import Attention
from keras_transformer.models.transformer import Transformer
from keras_transformer.runtime import require_decoding
from keras_transformer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from keras_transformer.engines.tensorflow.attention import AttentionReader
    from keras_transformer.engines.tensorflow.graph import TranslationGraph


class Translator(BaseTranslator):
    """Text to text, with the model's weights as they are at each call.

    Args:
        model: a trained `Transformer`.
        tokenizer: the one that it was trained with.
        target_tokenizer: the target's own, if it has one.
        beam_size: the default for `translate` and for the export.
        length_penalty: likewise; the paper's alpha.
        split: whether texts may be translated sentence by sentence.
        languages: the source's and the target's codes, which `evaluate` uses.
        prefix: goes before every input.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        *,
        target_tokenizer: Tokenizer | None = None,
        beam_size: int = SearchDefaults.beam_size,
        length_penalty: float = SearchDefaults.length_penalty,
        split: bool = True,
        languages: tuple[str, str] | None = None,
        prefix: str = "",
    ) -> None:
        _check_labels(languages, prefix)
        search = dataclasses.asdict(SearchDefaults(beam_size, length_penalty, split))
        self.bundle = store.Bundle(model, tokenizer, target_tokenizer or tokenizer, search, languages, prefix)
        _check_fit(self.bundle)

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> "Translator":
        """Open a folder that `train` or `save` wrote."""
        return cls.from_bundle(store.load(Path(folder)))

    @classmethod
    def from_bundle(cls, bundle: store.Bundle) -> "Translator":
        translator = cls(bundle.model, bundle.tokenizer, target_tokenizer=bundle.target_tokenizer)
        translator.bundle = bundle
        return translator

    @property
    def model(self) -> Transformer:
        return self.bundle.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.bundle.tokenizer

    @property
    def target_tokenizer(self) -> Tokenizer:
        return self.bundle.target_tokenizer

    @property
    def languages(self) -> tuple[str, str] | None:
        return self.bundle.languages

    def attention(self, text: str, target: str | None = None) -> Attention:
        """Every head's weights as the model translates `text`, or reads `target` as its translation.

        The text is taken whole, as with `split=False`.
        """
        check_attention_texts(text, target)
        return self._attention_reader.read(text, target)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a model folder, atomically. Other files in it are left alone."""
        store.save(Path(folder), self.bundle)

    def export(self, base_path: str | PathLike[str]) -> Path:
        """Write the next numbered SavedModel version under `base_path`, and return its folder."""
        require_decoding()
        from keras_transformer.export.saved_model import export_saved_model

        return export_saved_model(self.bundle, Path(base_path))

    @cached_property
    def runner(self) -> "TranslationGraph":  # type: ignore[override]
        require_decoding()
        from keras_transformer.engines.tensorflow.graph import TranslationGraph

        return TranslationGraph(self.bundle)

    @cached_property
    def _attention_reader(self) -> "AttentionReader":
        from keras_transformer.engines.tensorflow.attention import AttentionReader

        return AttentionReader(self.bundle, self.runner)


def _check_labels(languages: object, prefix: object) -> None:
    """They are stored as given, so a wrong one would show only after loading."""
    match languages:
        case None | (str(), str()):
            pass
        case _:
            raise UserError(f"languages is {languages!r}; give the source's and the target's: ('en', 'de').")
    if not isinstance(prefix, str):
        raise UserError(f"prefix is {prefix!r}; it must be a string.")


def _check_fit(bundle: store.Bundle) -> None:
    if not isinstance(bundle.model, Transformer) or not isinstance(bundle.tokenizer, Tokenizer):
        raise UserError(
            "Translator takes a Transformer and a Tokenizer. To open a folder, use Translator.load."
        )
    config = bundle.model.config
    for tokenizer, size in (
        (bundle.tokenizer, config.vocab_size),
        (bundle.target_tokenizer, config.output_size),
    ):
        if tokenizer.vocab_size > size:
            raise UserError(
                f"The tokenizer has {tokenizer.vocab_size} pieces and the model only {size}. "
                "Build the model with vocab_size=tokenizer.vocab_size."
            )
        for name in ("pad_id", "bos_id", "eos_id"):
            special = getattr(config, name)
            if special < tokenizer.vocab_size and tokenizer.pieces[special]:
                raise UserError(f"The model's {name} is {special}, which the tokenizer uses for text.")
