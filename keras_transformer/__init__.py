"""The Transformer of "Attention Is All You Need" in Keras 3: train, export and serve a translator."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from keras_transformer import runtime as _runtime

__version__ = "0.3.0"

# Now, because a program's next line may make a strategy, which sets the devices up for good.
_runtime.prepare_gpus()
_runtime.reuse_tensor_memory()
_runtime.turn_off_telemetry()

# Importing Keras takes seconds and half a gigabyte, so each name is imported on first use.
_HOMES = {
    "Bert": "bert.model",
    "BleuCallback": "training.validation",
    "Client": "client",
    "ParallelCorpus": "data.corpus",
    "SequenceLoss": "optimization.losses",
    "Tokenizer": "text.tokenizer",
    "Transformer": "models.transformer",
    "TransformerConfig": "models.config",
    "TranslationMemory": "memory.memory",
    "Translator": "translator",
    "WarmupSchedule": "optimization.schedules",
    "beam_search": "decoding.beam_search",
    "sample": "decoding.sampling",
    "train": "training.run",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from keras_transformer.bert.model import Bert as Bert
    from keras_transformer.client import Client as Client
    from keras_transformer.data.corpus import ParallelCorpus as ParallelCorpus
    from keras_transformer.decoding.beam_search import beam_search as beam_search
    from keras_transformer.decoding.sampling import sample as sample
    from keras_transformer.memory.memory import TranslationMemory as TranslationMemory
    from keras_transformer.models.config import TransformerConfig as TransformerConfig
    from keras_transformer.models.transformer import Transformer as Transformer
    from keras_transformer.optimization.losses import SequenceLoss as SequenceLoss
    from keras_transformer.optimization.schedules import WarmupSchedule as WarmupSchedule
    from keras_transformer.text.tokenizer import Tokenizer as Tokenizer
    from keras_transformer.training.run import train as train
    from keras_transformer.training.validation import BleuCallback as BleuCallback
    from keras_transformer.translator import Translator as Translator


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_module(f"{__name__}.layers")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "layers"]
