"""`Translator`: which engine runs a model, and opening, saving and exporting it.

Whatever needs Keras, or would slow a client's start, is imported where it is used.
"""

import dataclasses
import sys
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_transformer.artifacts import Arrays, Kind, Record, highest_version, kind_of, read_manifest
from keras_transformer.checks import check_choice, check_size
from keras_transformer.errors import UserError
from keras_transformer.inference.options import (
    SearchDefaults,
    check_attention_texts,
)
from keras_transformer.inference.requests import Engine
from keras_transformer.inference.results import Attention
from keras_transformer.languages.directions import Directions, TaskPrompt
from keras_transformer.models.stored import STOCK_ATTENTION, ModelInfo, open_folder
from keras_transformer.runtime import (
    limit_tensorflow_threads,
    refuse_inherited_tensorflow,
    require_decoding,
    require_keras,
)
from keras_transformer.text.tokenizer import Tokenizer
from keras_transformer.translator.texts import TextMethods

if TYPE_CHECKING:
    from keras_transformer.data.corpus import ParallelCorpus
    from keras_transformer.engines.tensorflow.engine import GraphEngine
    from keras_transformer.models.store import Bundle
    from keras_transformer.models.transformer import Transformer

ENGINES = ("auto", "native", "onnx", "tensorflow")


class Translator(TextMethods):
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

    # A translator has either a live Keras model in `bundle`, or an engine with its own copy of the weights.
    _own_engine: Engine | None = None
    _stored: ModelInfo | None = None  # What is known of that engine's model.
    _may_switch = False  # Whether asking for `model` puts the live model in that engine's place.
    _folder: tuple[Path, Record | None] | None = None  # Where it was read, and the manifest at that time.
    _unpickled: Arrays | None = None  # Its weights, if it came from a live model and has no folder.
    _saved_model: Path | None = None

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
        engine: str = "auto",
        quantization: str | None = None,
        threads: int | None = None,
    ) -> "Translator":
        """Open a folder that `train` or `save` wrote, or an export: a version, or a base path's highest.

        Args:
            engine: "native", our compiled kernels; "onnx", ONNX Runtime; "tensorflow", which runs the Keras
                `model`; or "auto", which is the first of those that can run it, until `model` is asked for.
            quantization: "int8" makes the first two multiply in 8 bits, at a small cost in quality.
            threads: how many to compute on. By default, one for each core.
        """
        path = highest_version(Path(folder))
        if choose_engine(path, engine, quantization, threads) == "cpu":
            translator = cls._on_cpu_engine(path, engine, quantization, threads)
            translator._may_switch = engine == "auto" and quantization != "int8"  # noqa: SLF001
            if translator._may_switch and kind_of(path) is Kind.MODEL and _in_strategy_scope():  # noqa: SLF001
                translator.model  # noqa: B018, since the variables must be made inside the scope
            return translator
        require_keras()
        limit_tensorflow_threads(threads)
        if kind_of(path) is Kind.SAVED_MODEL:
            from keras_transformer.export.saved_model import load_saved_model

            translator = cls.from_engine(load_saved_model(path))
            translator._saved_model = path.absolute()  # noqa: SLF001
            return translator
        from keras_transformer.models import store

        return cls.from_bundle(store.load(path))

    @classmethod
    def _on_cpu_engine(
        cls, path: Path, engine: str, quantization: str | None, threads: int | None
    ) -> "Translator":
        from keras_transformer.engines.cpu.engine import CpuEngine

        manifest = None
        if kind_of(path) is Kind.ONNX:
            from keras_transformer.export.onnx_model import load_onnx

            info, model, written_in = load_onnx(path, engine)
            if quantization not in (None, written_in):
                raise UserError(
                    f"{path} is an export in {written_in}. For {quantization}, export the model again."
                )
        else:
            from keras_transformer.engines.cpu.loading import cpu_model

            manifest, (info, weights) = read_manifest(path), open_folder(path)
            model = cpu_model(info, weights, quantization or "float32", engine)
        translator = cls.from_engine(CpuEngine(info, model, threads))
        translator._stored, translator._folder = info, (path.absolute(), manifest)  # noqa: SLF001
        return translator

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

    @classmethod
    def from_engine(cls, engine: Engine) -> "Translator":
        translator = cls.__new__(cls)
        translator._own_engine = engine  # noqa: SLF001
        return translator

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
        [request] = self._requests([text], source_language, target_language)
        return self._graph_engine.attention(request, target)

    def batches(self, corpus: "ParallelCorpus", tokens: int = 2048, *, seed: int = 0) -> Any:
        """`corpus.batches`, with this translator's tokenizers, prefix and language tags, for `model.fit`."""
        from keras_transformer.data.corpus import packed_batches

        tokenizers = self.tokenizer, self.target_tokenizer
        split = SearchDefaults(**(self._stored or self.bundle).search).split
        batches = packed_batches(corpus, *tokenizers, tokens, seed, self._directions, split)
        return batches.for_model((self._stored or self.bundle.model).config)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a model folder, atomically. Other files in it are left alone.

        It replaces what this model was loaded from or saved as, another model only with `overwrite`, and a
        run never. If it refuses, it first saves the model in a folder beside that one.
        """
        from keras_transformer.models import store

        store.save_for_user(Path(folder), self.bundle, overwrite)

    def export(self, base_path: str | PathLike[str], *, change_directions: bool = False) -> Path:
        """Write the next numbered SavedModel version under `base_path`, and return its folder.

        Without `change_directions`, it must keep the directions and the default of the version before it.
        """
        require_decoding()
        from keras_transformer.export.saved_model import export_saved_model

        return export_saved_model(self.bundle, Path(base_path), change_directions=change_directions)

    @property
    def model(self) -> "Transformer":
        """The Keras model. From now on, translations come from its weights as they are at each call."""
        if self._stored and not self._may_switch:
            raise UserError(
                "This translator has its own weights, and would not see a change to a Keras model. "
                "Load the model folder without `engine` and `quantization`."
            )
        model = self.bundle.model
        self._own_engine = self._stored = self._unpickled = None
        return model

    @property
    def tokenizer(self) -> Tokenizer:
        return (self._stored or self.bundle).tokenizer

    @property
    def target_tokenizer(self) -> Tokenizer:
        return (self._stored or self.bundle).target_tokenizer

    @property
    def languages(self) -> tuple[str, str] | None:
        return self._directions.languages

    @property
    def directions(self) -> list[tuple[str, str]]:
        """Each source and target language that it translates between, the default first."""
        return self._directions.pairs()

    @property
    def engine(self) -> Engine:
        if not self._stored and (self._saved_model or not self._own_engine):
            refuse_inherited_tensorflow()
        return self._own_engine or self._graph_engine

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the weights, so it needs no folder. A SavedModel is loaded from its own."""
        if self._saved_model:
            return type(self).load, (self._saved_model,)
        if self._own_engine:
            return (
                object.__new__,
                (type(self),),
                {
                    name: value
                    for name, value in vars(self).items()
                    if name not in ("bundle", "_graph_engine")
                },
            )
        refuse_inherited_tensorflow()
        return _unpickled, (self.bundle.info, self.bundle.weights)

    @cached_property
    def bundle(self) -> "Bundle":
        """The model in Keras. Beside another engine it is loaded only now, to save, export or look into."""
        if self._stored and self._unpickled:
            require_keras()
            from keras_transformer.models.store import in_keras

            return Translator.from_bundle(in_keras(self._stored, self._unpickled)).bundle
        if self._folder is None:
            raise UserError(
                "A SavedModel only translates and scores. For anything else, load its model folder."
            )
        path, manifest = self._folder
        if read_manifest(path) != manifest:
            raise UserError(f"{path} has changed since it was loaded. Load it again.")
        return Translator.load(path, engine="tensorflow").bundle

    @cached_property
    def _graph_engine(self) -> "GraphEngine":
        require_decoding()
        from keras_transformer.engines.tensorflow.engine import GraphEngine

        return GraphEngine(self.bundle)

    @property
    def _directions(self) -> Directions:
        return (self._own_engine or self.bundle).directions


def _unpickled(info: ModelInfo, weights: Arrays) -> Translator:
    """A live model's copy. It starts on the CPU engine, which also runs in a worker that was forked."""
    if info.attention != STOCK_ATTENTION:
        require_keras()
        from keras_transformer.models.store import in_keras

        return Translator.from_bundle(in_keras(info, weights))
    from keras_transformer.engines.cpu.engine import CpuEngine
    from keras_transformer.engines.cpu.loading import cpu_model

    translator = Translator.from_engine(CpuEngine(info, cpu_model(info, weights)))
    vars(translator).update(_stored=info, _unpickled=weights, _may_switch=True)
    return translator


def _in_strategy_scope() -> bool:
    tensorflow = sys.modules.get("tensorflow")
    return bool(tensorflow and tensorflow.distribute.has_strategy())


def choose_engine(path: Path, engine: str, quantization: str | None, threads: int | None) -> str:
    """Check the arguments of `Translator.load` for one version, and return "cpu" or "tensorflow"."""
    check_choice("engine", engine, ENGINES)
    if quantization is not None:
        check_choice("quantization", quantization, ("float32", "int8"))
    if threads is not None:
        check_size("threads", threads)
    kind, needs_cpu = kind_of(path), engine in ("native", "onnx") or quantization == "int8"
    if kind is Kind.SAVED_MODEL:
        if needs_cpu:
            raise UserError(f"{path} is a SavedModel, which only TensorFlow runs. Name its model folder.")
        return "tensorflow"
    if engine == "tensorflow" and (kind is Kind.ONNX or needs_cpu):
        what = f"{path}, an ONNX export" if kind is Kind.ONNX else "int8"
        raise UserError(f"The TensorFlow engine cannot run {what}. Use the native or the ONNX engine.")
    if kind is Kind.ONNX:
        return "cpu"
    stock = read_manifest(path).get("attention") == STOCK_ATTENTION
    return "cpu" if needs_cpu or (engine == "auto" and stock) else "tensorflow"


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
