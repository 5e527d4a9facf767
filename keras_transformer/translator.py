"""`Translator`: a model and its tokenizer, to translate with, save and export."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from keras_transformer.artifacts import Kind, highest_version, kind_of, read_manifest
from keras_transformer.checks import check_choice, check_size
from keras_transformer.data.corpus import ParallelCorpus, packed_batches
from keras_transformer.errors import UserError
from keras_transformer.inference.base import BaseTranslator, Runner
from keras_transformer.inference.options import SearchDefaults, check_attention_texts
from keras_transformer.inference.results import Attention, Translation
from keras_transformer.languages.directions import Directions, TaskPrompt
from keras_transformer.models.stored import STOCK_ATTENTION, ModelInfo, read_folder
from keras_transformer.runtime import (
    decoding_obstacle,
    limit_tensorflow_threads,
    require_decoding,
    require_keras,
)
from keras_transformer.text.protection import Rules, rules_for
from keras_transformer.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # whatever needs Keras is imported where it is used, since the ONNX engine does without
    from keras_transformer.engines.tensorflow.attention import AttentionReader
    from keras_transformer.engines.tensorflow.graph import TranslationGraph
    from keras_transformer.models.store import Bundle
    from keras_transformer.models.transformer import Transformer

ENGINES = ("auto", "onnx", "tensorflow")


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
        protect: whether to copy what must not change, such as addresses. By default, if it has `languages`.
    """

    _latest: "_Traced | None" = None

    def __init__(
        self,
        model: "Transformer",
        tokenizer: Tokenizer,
        *,
        target_tokenizer: Tokenizer | None = None,
        beam_size: int = SearchDefaults.beam_size,
        length_penalty: float = SearchDefaults.length_penalty,
        split: bool = True,
        languages: tuple[str, str] | None = None,
        prefix: str = "",
        protect: bool | None = None,
    ) -> None:
        from keras_transformer.models.store import Bundle

        _check_labels(languages, prefix)
        search = dataclasses.asdict(SearchDefaults(beam_size, length_penalty, split, protect))
        directions = Directions(languages and (languages[0], languages[1]), TaskPrompt(prefix))
        self.bundle = Bundle(model, tokenizer, target_tokenizer or tokenizer, search, directions)
        _check_fit(self.bundle)
        model.expect_prefix(prefix)

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        *,
        engine: str | None = None,
        quantization: str | None = None,
        threads: int | None = None,
    ) -> "Translator":
        """Open a folder that `train` or `save` wrote, or an ONNX export: a version, or a base path's highest.

        Args:
            engine: "tensorflow", whose `model` can be trained further; "onnx", which is faster; or "auto",
                which is ONNX where it can run the model. By default TensorFlow, unless only ONNX will do.
            quantization: "int8" makes the ONNX engine multiply in 8 bits, at a small cost in quality.
            threads: how many to compute on. By default, one for each core.
        """
        path = Path(folder)
        if choose_engine(path, engine, quantization, threads) == "onnx":
            return _OnnxTranslator(
                highest_version(path), quantization, threads, samples_on_graph=engine == "auto"
            )
        require_keras()
        from keras_transformer.models import store

        limit_tensorflow_threads(threads)
        return cls.from_bundle(store.load(path))

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | PathLike[str], prefix: str = "", languages: tuple[str, str] | None = None
    ) -> "Translator":
        """A published model, such as T5, OPUS-MT or NLLB, by its name on Hugging Face or its folder.

        `prefix` goes before every input. `languages` are by default those that the model declares. Of several
        directions, they choose the default.
        """
        _check_labels(languages, prefix)
        require_keras()
        from keras_transformer.pretrained.importing import import_model

        return cls.from_bundle(import_model(fspath(name_or_folder), prefix, languages))

    @classmethod
    def from_bundle(cls, bundle: "Bundle") -> "Translator":
        translator = cls(bundle.model, bundle.tokenizer, target_tokenizer=bundle.target_tokenizer)
        prefix, *marks = bundle.directions.default.prompt
        bundle.model.expect_prefix(prefix, tags=marks != [None, None])
        translator.bundle = bundle
        return translator

    @property
    def model(self) -> "Transformer":
        return self.bundle.model

    @property
    def _info(self) -> ModelInfo:
        return self.bundle.info

    @property
    def tokenizer(self) -> Tokenizer:
        return self._info.tokenizer

    @property
    def target_tokenizer(self) -> Tokenizer:
        return self._info.target_tokenizer

    @property
    def languages(self) -> tuple[str, str] | None:
        return self._info.languages

    @property
    def _known_directions(self) -> Directions:  # type: ignore[override]
        return self._info.directions

    @property
    def _rules(self) -> Rules:
        info = self._info
        return rules_for(info.tokenizer, info.target_tokenizer)

    def batches(self, corpus: ParallelCorpus, tokens: int = 2048, *, seed: int = 0) -> Any:
        """`corpus.batches`, with this translator's tokenizers, prefix and language tags, for `model.fit`."""
        info = self._info
        return packed_batches(corpus, info.tokenizer, info.target_tokenizer, tokens, seed, info.directions)

    def attention(
        self,
        text: str,
        target: str | None = None,
        *,
        target_language: str | None = None,
        source_language: str | None = None,
    ) -> Attention:
        """Every head's weights as the model translates `text`, or reads `target` as its translation.

        The text is taken whole, as with `split=False`.
        """
        check_attention_texts(text, target)
        [row] = self._directed([text], source_language, target_language)
        return self._traced().attention.read(row, target)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a model folder, atomically. Other files in it are left alone."""
        from keras_transformer.models import store

        store.save(Path(folder), self.bundle)

    def export(self, base_path: str | PathLike[str]) -> Path:
        """Write the next numbered SavedModel version under `base_path`, and return its folder."""
        require_decoding()
        from keras_transformer.export.saved_model import export_saved_model

        return export_saved_model(self.bundle, Path(base_path))

    @property
    def runner(self) -> Runner:  # type: ignore[override]
        return self._graph

    @property
    def _graph(self) -> "TranslationGraph":
        return self._traced().graph

    def _traced(self) -> "_Traced":
        """Made once, and again when `enable_lora` or `quantize` has given the model other variables."""
        require_decoding()
        from keras_transformer.engines.tensorflow.attention import AttentionReader
        from keras_transformer.engines.tensorflow.graph import TranslationGraph

        variables = self.bundle.model.weights
        if self._latest is None or list(map(id, variables)) != list(map(id, self._latest.variables)):
            graph = TranslationGraph(self.bundle)
            self._latest = _Traced(variables, graph, AttentionReader(self.bundle, graph))
        return self._latest


class _Traced(NamedTuple):
    """The TensorFlow functions over a model's variables."""

    variables: list
    graph: "TranslationGraph"
    attention: "AttentionReader"


class _OnnxTranslator(Translator):
    """A `Translator` on the ONNX engine. It loads Keras only for what that engine cannot do."""

    def __init__(
        self, path: Path, quantization: str | None, threads: int | None, samples_on_graph: bool
    ) -> None:
        from keras_transformer.engines.cpu.engine import OnnxEngine

        self._path, self._manifest = path, None
        if kind_of(path) is Kind.ONNX:
            from keras_transformer.export.onnx_model import load_onnx

            self._stored, graphs, written_in = load_onnx(path)
            if quantization not in (None, written_in):
                raise UserError(
                    f"{path} is an export in {written_in}. For {quantization}, export the model again."
                )
        else:
            from keras_transformer.engines.architecture import write_graphs

            self._manifest = read_manifest(path)
            self._stored, weights = read_folder(path)
            graphs = write_graphs(self._stored, weights, quantization or "float32")
        self._samples_on_graph = samples_on_graph and self._manifest is not None and quantization != "int8"
        self._engine = OnnxEngine(self._stored, graphs, threads)

    @property
    def runner(self) -> Runner:  # type: ignore[override]
        return self._engine

    @property
    def _info(self) -> ModelInfo:
        return self._stored

    @property
    def model(self) -> "Transformer":
        raise UserError(
            "This translator runs on the ONNX engine, which would not see a change to a Keras model. "
            "Load the model folder with engine='tensorflow'."
        )

    @cached_property
    def bundle(self) -> "Bundle":  # type: ignore[override]
        if read_manifest(self._path) != self._manifest:
            raise UserError(f"{self._path} has changed since it was loaded. Load it again.")
        return Translator.load(self._path).bundle

    def sample(self, texts: Iterable[str], **options: Any) -> list[Translation]:
        """The engines draw different samples from one seed, so "auto" keeps the graph's where it can."""
        on_graph = self._samples_on_graph and not decoding_obstacle()
        runner = self._graph if on_graph else self.runner
        return BaseTranslator(runner, self._directions).sample(texts, **options)


def choose_engine(path: Path, engine: str | None, quantization: str | None, threads: int | None) -> str:
    """Check the arguments of `Translator.load`, and return "onnx" or "tensorflow"."""
    if engine is not None:
        check_choice("engine", engine, ENGINES)
    if quantization is not None:
        check_choice("quantization", quantization, ("float32", "int8"))
    if threads is not None:
        check_size("threads", threads)
    exported = kind_of(highest_version(path)) is Kind.ONNX
    if engine == "tensorflow" and (exported or quantization == "int8"):
        what = f"{path}, an ONNX export" if exported else "int8"
        raise UserError(f"The TensorFlow engine cannot run {what}. Use the ONNX engine.")
    if exported:
        return "onnx"
    stock = read_manifest(path).get("attention") == STOCK_ATTENTION
    return (
        "onnx" if engine == "onnx" or quantization == "int8" or (engine == "auto" and stock) else "tensorflow"
    )


def _check_labels(languages: object, prefix: object) -> None:
    """They are stored as given, so a wrong one would show only after loading."""
    match languages:
        case None | (str(), str()):
            pass
        case _:
            raise UserError(f"languages is {languages!r}; give the source's and the target's: ('en', 'de').")
    if not isinstance(prefix, str):
        raise UserError(f"prefix is {prefix!r}; it must be a string.")


def _check_fit(bundle: "Bundle") -> None:
    from keras_transformer.models.transformer import Transformer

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
