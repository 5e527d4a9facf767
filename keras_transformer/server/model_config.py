"""Which models to serve, which of their versions, and under which labels. Needs no TensorFlow."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tensorflow_serving.config import model_server_config_pb2 as protos

from keras_transformer.artifacts import list_versions
from keras_transformer.errors import UserError
from keras_transformer.server import layout, text_protos

_EXAMPLE = (
    'model_config_list { config { name: "ende" base_path: "/models/ende" model_platform: "tensorflow" } }'
)


@dataclass(frozen=True)
class ModelConfig:
    name: str
    base_path: Path
    latest: int | None = 1  # how many of the highest versions to serve; None is all
    specific: frozenset[int] | None = None  # the only versions that may be served
    labels: Mapping[str, int] = field(default_factory=dict)

    def candidates(self, on_disk: Collection[int]) -> list[int]:
        """The versions that may be served, highest first."""
        return sorted((n for n in on_disk if self.specific is None or n in self.specific), reverse=True)


def configured(name: str, base_path: str | Path, config_file: str | Path | None) -> list[ModelConfig]:
    """The models of the file if there is one, or else the one that the flags name."""
    if config_file:
        return read_models(config_file)
    if not base_path:
        raise UserError("There is nothing to serve. Give --model_base_path or --model_config_file.")
    if not name:
        raise UserError("The model's name is empty. Give the one that clients will ask for in --model_name.")
    return [ModelConfig(name, layout.check_base_path(base_path))]


def read_models(path: str | Path) -> list[ModelConfig]:
    message = text_protos.read(path, protos.ModelServerConfig(), _EXAMPLE)
    # An empty file is most likely one that is being written, and must not unload every model.
    if not message.HasField("model_config_list"):
        raise UserError(f"{path} has no model_config_list. Write it like this: {_EXAMPLE}")
    models: dict[str, ModelConfig] = {}
    for number, entry in enumerate(message.model_config_list.config, 1):
        try:
            if entry.name in models:
                raise UserError(f"'{entry.name}' is listed twice. Give each model its own name.")
            models[entry.name] = _model(entry)
        except UserError as error:
            raise UserError(f"{path}, config {number}: {error}") from None
    return list(models.values())


def check_start(models: Collection[ModelConfig], allow_early_labels: bool) -> None:
    """Refuse what can be seen to fail before anything is loaded."""
    for model in models:
        layout.check_base_path(model.base_path)
        check_policy(model)
        if model.labels and not allow_early_labels:
            raise UserError(
                f"'{model.name}' has version_labels, and no version is available yet at start-up. "
                "Pass --allow_version_labels_for_unavailable_models=true, as TF Serving also requires."
            )


def check_policy(model: ModelConfig) -> None:
    """Refuse a policy that would leave the model, or one of its labels, with nothing to answer."""
    try:
        on_disk = list_versions(model.base_path)
    except OSError:  # a volume may come later, and until then nothing is unloaded
        on_disk = {}
    if on_disk and not model.candidates(on_disk):
        raise UserError(
            f"{model.base_path} has none of the versions that the policy of '{model.name}' names. "
            f"It has {', '.join(map(str, sorted(on_disk)))}."
        )
    for label, number in model.labels.items():
        if not model.candidates([number]):
            raise UserError(
                f"The label '{label}' of '{model.name}' names version {number}, which its policy leaves out. "
                "Move the label, or add that version to model_version_policy."
            )


def _model(entry: protos.ModelConfig) -> ModelConfig:
    for name in ("name", "base_path"):
        if not getattr(entry, name):
            raise UserError(f"it has no {name}. Write it like this: {_EXAMPLE}")
    if entry.model_platform not in ("", "tensorflow"):
        raise UserError(f"model_platform is '{entry.model_platform}'. Only \"tensorflow\" is served.")
    if entry.HasField("logging_config"):
        raise UserError("this server never logs requests. Remove logging_config.")
    policy = entry.model_version_policy
    kind = policy.WhichOneof("policy_choice")
    if kind == "specific" and not policy.specific.versions:
        raise UserError("its policy names no version. Write specific { versions: 1 versions: 2 }.")
    return ModelConfig(
        entry.name,
        layout.local_path(entry.base_path).absolute(),
        latest=None if kind in ("all", "specific") else max(1, policy.latest.num_versions),
        specific=frozenset(policy.specific.versions) if kind == "specific" else None,
        labels=dict(sorted(entry.version_labels.items())),
    )
