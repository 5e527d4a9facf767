"""The server's settings: its limits, models, configuration files and ports."""

import errno
import os
import re
import socket
import ssl
import tempfile
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import grpc
from google.protobuf import message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from keras_transformer.artifacts import EXPORT_KINDS, VERSION_NAME, Kind, kind_of, list_versions
from keras_transformer.checks import as_path
from keras_transformer.errors import Adapted, UserError
from keras_transformer.files.reading import read_text
from keras_transformer.protocol.messages import Message, ModelServerConfig

METRICS_PATH = "/monitoring/prometheus/metrics"

# The message type of each configuration file, by name.
_COMPILED = FileDescriptorSet.FromString((resources.files(__package__) / "config.binpb").read_bytes())
_MESSAGES = {
    message.DESCRIPTOR.name: message
    for message in [*message_factory.GetMessages(_COMPILED.file).values(), ModelServerConfig]
}
_MAX_FILE_BYTES = 2**20
_MODELS_EXAMPLE = (
    'model_config_list { config { name: "ende" base_path: "/models/ende" model_platform: "tensorflow" } }'
)
_BATCHING_RANGES = {
    "max_batch_size": (1, 2**31),
    "max_execution_batch_size": (1, 2**31),
    "max_enqueued_batches": (1, 2**63),
    "num_batch_threads": (1, 1024),
    "batch_timeout_micros": (0, 3600 * 10**6),
}


@dataclass(frozen=True)
class Limits:
    """How much the server takes on. Transports enforce `request_bytes` and the times, `Service` the rest."""

    request_bytes: int = 32 * 2**20  # This limits a gRPC message or an HTTP body.
    rows: int = 1000  # This limits one request. It is also TF Serving's default max_batch_size.
    text_bytes: int = 8 * 2**20  # This limits one string. An exported translator reads the first 32 KB.
    # This many Predict calls may wait or run. Each blocks a thread, so a transport needs more threads.
    requests: int = 256
    held_bytes: int = 256 * 2**20  # The inputs of all those calls may take this much.
    request_seconds: float = 600  # A request that brings no deadline gets this one.
    silent_seconds: float = 10  # A new connection, or an HTTP body, may stall for this long.
    transfer_seconds: float = 60  # A gRPC message must arrive, and an HTTP answer be read, in this time.
    idle_seconds: float = 620  # Load balancers keep an idle connection for less, so they close it first.


@dataclass(frozen=True)
class Batching:
    """The sizes of batches and of their queues."""

    enabled: bool = True
    batch_rows: int = 32
    queued_batches: int = 64
    threads: int = field(default_factory=lambda: max(2, os.cpu_count() or 1))
    wait_seconds: float = 0  # A request waits this long for others to fill its batch.
    # Whether to refuse the requests that TF Serving cannot batch. Otherwise each of those runs by itself.
    strict: bool = False
    request_rows: int | None = None  # if `strict`, a request with more rows is refused


@dataclass(frozen=True)
class ModelConfig:
    """A model to serve: where its versions are, which of them are served, and their labels."""

    name: str
    base_path: Path
    latest: int | None = 1  # This many of the highest versions are served, or all if it is None.
    specific: frozenset[int] | None = None  # If this is set, no other version is served.
    labels: Mapping[str, int] = field(default_factory=dict)

    def candidates(self, on_disk: Collection[int]) -> list[int]:
        """The versions that may be served, highest first."""
        return sorted((n for n in on_disk if self.specific is None or n in self.specific), reverse=True)


# Models and their base paths


def configured_models(name: str, base_path: str | Path, config_file: str | Path | None) -> list[ModelConfig]:
    """The models of the file if there is one, or else the one that the flags name."""
    if config_file:
        return read_models(config_file)
    if not base_path:
        raise UserError("There is nothing to serve. Give --model_base_path or --model_config_file.")
    if not name:
        raise UserError("The model's name is empty. Give the one that clients will ask for in --model_name.")
    return [ModelConfig(name, check_base_path(base_path))]


def read_models(path: str | Path) -> list[ModelConfig]:
    message = _read_message(path, "ModelServerConfig", _MODELS_EXAMPLE)
    # An empty file is most likely one that is being written, and must not unload every model.
    if not message.HasField("model_config_list"):
        raise UserError(f"{path} has no model_config_list. Write it like this: {_MODELS_EXAMPLE}")
    models: dict[str, ModelConfig] = {}
    for number, entry in enumerate(message.model_config_list.config, 1):
        try:
            if entry.name in models:
                raise UserError(f"'{entry.name}' is listed twice. Give each model its own name.")
            models[entry.name] = _model_config(entry)
        except UserError as error:
            raise UserError(f"{path}, config {number}: {error}") from None
        if not entry.model_platform:
            message = (
                f"{path}: '{entry.name}' lacks model_platform: \"tensorflow\". TF Serving would not start."
            )
            warnings.warn(message, Adapted, stacklevel=1)  # Python shows a warning once for each place
    return list(models.values())


def check_start(models: Collection[ModelConfig], allow_early_labels: bool) -> None:
    """Report the mistakes that show without loading a model."""
    for model in models:
        check_base_path(model.base_path)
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
    except OSError:  # The volume may be mounted later.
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


def _model_config(entry: Message) -> ModelConfig:
    for name in ("name", "base_path"):
        if not getattr(entry, name):
            raise UserError(f"it has no {name}. Write it like this: {_MODELS_EXAMPLE}")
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
        _local_path(entry.base_path).absolute(),
        latest=None if kind in ("all", "specific") else max(1, policy.latest.num_versions),
        specific=frozenset(policy.specific.versions) if kind == "specific" else None,
        labels=dict(sorted(entry.version_labels.items())),
    )


def _local_path(base_path: str | Path) -> Path:
    if "://" in str(base_path) or "\0" in str(base_path):
        raise UserError(f"{base_path} is not a local folder. Copy or mount the model on this machine.")
    return as_path(base_path)


def check_base_path(base_path: str | Path) -> Path:
    """Return `base_path` as an absolute path, if it holds a version."""
    path = _local_path(base_path)
    try:
        if path.is_dir() and list_versions(path):
            return path.absolute()
        raise UserError(_why_no_versions(path))
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None


def _why_no_versions(path: Path) -> str:
    export = f"Write one with `keras-transformer export MODEL {path}`."
    match kind_of(path):
        case Kind.MISSING:
            return f"{path} does not exist, so there is no model to serve. {export}"
        case Kind.FILE:
            return f"{path} is a file. Give the folder that holds the numbered versions (1, 2, ...)."
        case Kind.CTRANSLATE2:
            return f"{path} is a CTranslate2 export, which cannot be served. Export a SavedModel or ONNX."
        case kind if kind in EXPORT_KINDS:
            if VERSION_NAME.fullmatch(path.resolve().name):
                return f"{path} is one version of a model. Give the folder above it: {path.resolve().parent}"
            return f"{path} is an export with no version number. Move it to BASE_PATH/1 and serve BASE_PATH."
        case Kind.MODEL:
            return (
                f"{path} is a training folder, which cannot be served as it is. "
                f"Run `keras-transformer export {path} BASE_PATH`, then serve BASE_PATH."
            )
    readable = [each for each in path.glob("*/[0-9]*") if os.access(each, os.R_OK)]
    if base_paths := sorted({str(each.parent) for each in readable if kind_of(each) in EXPORT_KINDS}):
        return f"{path} holds models, not versions. Give one model's folder: {', '.join(base_paths)}"
    return f"{path} holds no model version (a folder named 1, 2, ...). {export}"


# The batching, monitoring and TLS files


def read_batching(path: str | Path) -> Batching:
    message = _read_message(path, "BatchingParameters", "max_batch_size { value: 32 }")
    given = {name: getattr(message, name).value for name in _BATCHING_RANGES if message.HasField(name)}
    for name, value in given.items():
        low, high = _BATCHING_RANGES[name]
        if not low <= value <= high:
            raise UserError(f"{path}: {name} is {value}. Give a number from {low} to {high:,}.")
    default = Batching()
    rows = given.get("max_batch_size", default.batch_rows)
    if message.enable_large_batch_splitting.value:
        rows = given.get("max_execution_batch_size", rows)
    elif message.allowed_batch_sizes and message.allowed_batch_sizes[-1] != given.get("max_batch_size"):
        raise UserError(f"{path}: the last of allowed_batch_sizes must equal max_batch_size. Change either.")
    return Batching(
        batch_rows=rows,
        queued_batches=given.get("max_enqueued_batches", default.queued_batches),
        threads=given.get("num_batch_threads", default.threads),
        wait_seconds=given.get("batch_timeout_micros", 0) / 1e6,
        strict=True,
        request_rows=given.get("max_batch_size"),
    )


def read_metrics_path(path: str | Path) -> str | None:
    """The path of the Prometheus page on the REST port, or None if that page is off."""
    config = _read_message(path, "MonitoringConfig", "prometheus_config { enable: true }").prometheus_config
    route = config.path or METRICS_PATH
    if not re.fullmatch(r"/(?!v1/)[\w./~-]+", route, re.ASCII):
        raise UserError(f"{path}: cannot answer at '{route}'. Give a path outside /v1/, such as /metrics.")
    return route if config.enable else None


def read_credentials(path: str | Path) -> tuple[grpc.ServerCredentials, bool]:
    """The TLS credentials in an SSLConfig file, and whether they ask clients for a certificate."""
    example = (
        r'server_key: "-----BEGIN PRIVATE KEY-----\n..." server_cert: "-----BEGIN CERTIFICATE-----\n..."'
        r", with \n in place of each line break"
    )
    config = _read_message(path, "SSLConfig", example, secret=True)
    required = ["server_key", "server_cert"]
    if config.client_verify:
        required.append("custom_ca")
    for name in required:
        if "-----BEGIN " not in getattr(config, name):
            raise UserError(f"{path}: {name} holds no PEM text. Give the file's contents, not its name.")
    authority = config.custom_ca if config.client_verify else None
    try:
        _check_pem(f"{config.server_key}\n{config.server_cert}", authority)
    except (ssl.SSLError, TypeError) as error:
        reason = getattr(error, "reason", None) or "bad PEM"
        raise UserError(
            f"{path}: the key or a certificate cannot be used ({reason}). "
            r"Check that the key has no password and belongs to server_cert, and that lines end in \n."
        ) from None
    return grpc.ssl_server_credentials(
        [(config.server_key.encode(), config.server_cert.encode())],
        root_certificates=authority.encode() if authority else None,
        require_client_auth=config.client_verify,
    ), config.client_verify


def _check_pem(key_and_chain: str, authority: str | None) -> None:
    """Try the key with `ssl`. Given a bad one, gRPC says only that it cannot bind the port."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if authority:
        context.load_verify_locations(cadata=authority)
    with tempfile.TemporaryDirectory() as private:  # `ssl` reads keys from files only
        file = Path(private) / "server.pem"
        file.write_text(key_and_chain, encoding="utf-8")
        context.load_cert_chain(file, password="")


def _read_message(path: str | Path, name: str, example: str, *, secret: bool = False) -> Message:
    """Read a message of the named type. An error shows `example`, and quotes the file unless `secret`."""
    try:
        text = read_text(as_path(path), max_bytes=_MAX_FILE_BYTES)
        return text_format.Parse(text, _MESSAGES[name](), max_recursion_depth=20)
    except text_format.ParseError as error:
        place = f", line {error.GetLine()}" if error.GetLine() else ""
        reason = "" if secret else f" ({str(error).split(' : ', 1)[-1][:300].rstrip('.')})"
        raise UserError(
            f"Invalid protobuf file: '{path}'{place}. It is not a {name} in text format{reason}. "
            f"Write it like this: {example}"
        ) from None


# Ports


def check_ports(host: str, port: int, rest_port: int | None) -> str:
    """Say why a port cannot be listened on, which gRPC does not. Returns `host` as one IP address.

    Given a name that has two addresses, gRPC would start even if the port were taken on one of them.
    """
    if rest_port:
        if rest_port == port:
            raise UserError(f"--port and --rest_api_port are both {port}. Give each its own.")
        listen(host, rest_port, "--rest_api_port").close()
    with listen(host, port, "--port") as trial:
        return trial.getsockname()[0]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket, on IPv4 if `host` has both kinds of address. `flag` is what set the port."""
    if not 0 <= port <= 65535:
        raise UserError(f"There is no port {port}. Give {flag} a number from 0 to 65535.")
    try:
        candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except PermissionError:
        message = f"This user may not listen on port {port}. Choose one above 1023 with {flag}."
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = (
                f"Port {port} on {host} is already in use. "
                f"Stop the program that has it, or choose another with {flag}."
            )
        else:
            message = (
                f"Cannot listen on '{host}', which is not an address of this machine. "
                "Use --host=127.0.0.1 for local clients, or --host=0.0.0.0 for all."
            )
    raise UserError(message)
