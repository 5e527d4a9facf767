"""A model folder to and from a Keras model. Loading one runs no code from it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from keras_transformer import artifacts
from keras_transformer.artifacts import Record
from keras_transformer.languages.directions import Directions
from keras_transformer.layers.blocks import attention_name
from keras_transformer.models.stored import ModelInfo, Weights, read_folder
from keras_transformer.models.trained_on import TrainedOn, known_length
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights, weights_to_store
from keras_transformer.text.tokenizer import Tokenizer


@dataclass
class Bundle:
    """Everything that a model folder holds, with the model in Keras. `ModelInfo` explains the rest."""

    model: Transformer
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer
    search: Record
    directions: Directions = field(default_factory=Directions)
    history: Record = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.model, Transformer):  # `Translator` refuses anything else, with a clear message
            self.model.fit_record.follow(self._adopt)

    def _adopt(self, trained_on: TrainedOn) -> None:
        """Take up what `fit` has trained the model on. Languages that are already set stay."""
        self.search = {**self.search, "trusted_length": trained_on.trusted_length}
        if not (self.directions.languages or self.directions.has_choice):
            self.directions = replace(self.directions, languages=trained_on.languages)

    @property
    def info(self) -> ModelInfo:
        rest = {name: value for name, value in vars(self).items() if name != "model"}
        return ModelInfo(self.model.config, attention_name(self.model.attention_class), **rest)


def save(folder: Path, bundle: Bundle) -> None:
    artifacts.write_model(folder, *bundle.info.serialize(weights_to_store(bundle.model)))


def export_manifest(bundle: Bundle, **options: object) -> Record:
    """What an export records: its own `options`, and the manifest of the model that it came from."""
    model = artifacts.model_manifest(*bundle.info.serialize(weights_to_store(bundle.model)))
    return artifacts.EXPORT_FORMAT.stamp({**options, "model": model})


def load(folder: Path) -> Bundle:
    return in_keras(*read_folder(folder))


def in_keras(info: ModelInfo, weights: Weights) -> Bundle:
    rest = dict(vars(info))
    model = Transformer(rest.pop("config"), attention=rest.pop("attention"), dtype="float32")
    assign_weights(named_weights(model), weights)
    model.fit_record.inherited_length = known_length(info)
    return Bundle(model, **rest)
