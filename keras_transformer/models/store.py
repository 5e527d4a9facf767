"""A model folder to and from a Keras model. Loading one runs no code from it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from weakref import WeakKeyDictionary

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays, Record
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions
from keras_transformer.layers.blocks import attention_name
from keras_transformer.models.stored import ModelInfo, Weights, read_folder
from keras_transformer.models.trained_on import TrainedOn, known_length
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights, weights_to_store
from keras_transformer.text.tokenizer import Tokenizer

_Content = tuple[Record, dict[str, artifacts.Content]]  # What `ModelInfo.serialize` returns.

# The hashes of the weights that each live model was loaded from or saved as. It may replace those.
_earlier_states: WeakKeyDictionary[Transformer, set[str | None]] = WeakKeyDictionary()


class _Occupied(UserError):
    """The folder holds a run or a model that must stay."""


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
    def weights(self) -> Arrays:
        """The model's weights now, as a folder stores them."""
        return weights_to_store(self.model)

    @property
    def info(self) -> ModelInfo:
        rest = {name: value for name, value in vars(self).items() if name != "model"}
        return ModelInfo(self.model.config, attention_name(self.model.attention_class), **rest)


def save(folder: Path, bundle: Bundle) -> None:
    """Replace whatever model is in `folder`. This is for a run, which owns its folder."""
    artifacts.write_model(folder, *bundle.info.serialize(bundle.weights))


def save_for_user(folder: Path, bundle: Bundle, overwrite: bool) -> None:
    """`save`, but never over a run, and over another model only with `overwrite`."""
    content = bundle.info.serialize(bundle.weights)
    try:
        _save_if_free(folder, bundle.model, content, overwrite)
    except _Occupied as refusal:
        # The error may end a script that has trained for hours, so the model is put somewhere first.
        spare = _save_beside(folder, bundle.model, content)
        saved = f" This model was saved in {spare} instead." if spare else ""
        raise UserError(f"{refusal}{saved}") from None


def _save_if_free(folder: Path, model: Transformer, content: _Content, overwrite: bool = False) -> None:
    earlier = _earlier_states.setdefault(model, set())

    def check(stored: Record | None, new: Record) -> None:
        is_unchanged = stored and all(stored.get(part) == new[part] for part in ("files", "history"))
        if artifacts.holds_run(folder) and not is_unchanged:
            raise _Occupied(f"{folder} holds a run of `train`, which is never replaced.")
        own = {*earlier, artifacts.weights_hash(new)}
        if stored and artifacts.weights_hash(stored) not in own and not overwrite:
            raise _Occupied(f"{folder} holds another model. To replace that, pass overwrite=True.")

    earlier.add(artifacts.weights_hash(artifacts.write_model(folder, *content, check)))


def _save_beside(folder: Path, model: Transformer, content: _Content) -> Path | None:
    """Save in the first of FOLDER-2, FOLDER-3 and so on that is missing or this model's, if that works."""
    with suppress(OSError):
        for number in count(2):
            spare = Path(f"{folder.resolve()}-{number}")
            if artifacts.kind_of(spare) in (artifacts.Kind.MISSING, artifacts.Kind.MODEL):
                with suppress(UserError):
                    _save_if_free(spare, model, content)
                    return spare
    return None


def export_manifest(bundle: Bundle, **options: object) -> Record:
    """What an export records: its own `options`, and the manifest of the model that it came from."""
    model = artifacts.model_manifest(*bundle.info.serialize(bundle.weights))
    return artifacts.EXPORT_FORMAT.stamp({**options, "model": model})


def load(folder: Path) -> Bundle:
    manifest = artifacts.read_manifest(folder)
    bundle = in_keras(*read_folder(folder))
    _earlier_states[bundle.model] = {artifacts.weights_hash(manifest)}
    return bundle


def in_keras(info: ModelInfo, weights: Weights) -> Bundle:
    rest = dict(vars(info))
    model = Transformer(rest.pop("config"), attention=rest.pop("attention"), dtype="float32")
    assign_weights(named_weights(model), weights)
    model.fit_record.inherited_length = known_length(info)
    return Bundle(model, **rest)
