"""The batching, monitoring and TLS files. Needs no TensorFlow, so mistakes show at once."""

import os
import re
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from keras_transformer.errors import UserError
from keras_transformer.server import text_protos

METRICS_PATH = "/monitoring/prometheus/metrics"

_RANGES = {
    "max_batch_size": (1, 2**31),
    "max_execution_batch_size": (1, 2**31),
    "max_enqueued_batches": (1, 2**63),
    "num_batch_threads": (1, 1024),
    "batch_timeout_micros": (0, 3600 * 10**6),
}


@dataclass(frozen=True)
class Batching:
    enabled: bool = True
    batch_rows: int = 32
    queued_batches: int = 64
    threads: int = field(default_factory=lambda: max(2, os.cpu_count() or 1))
    wait_seconds: float = 0  # how long a request waits for others to fill its batch
    # With a parameters file, what TF Serving's batching refuses is refused. Otherwise it runs by itself.
    strict: bool = False
    request_rows: int | None = None


def read_batching(path: str | Path) -> Batching:
    message = text_protos.new_message("BatchingParameters")
    text_protos.read(path, message, "max_batch_size { value: 32 }")
    given = {name: getattr(message, name).value for name in _RANGES if message.HasField(name)}
    for name, value in given.items():
        low, high = _RANGES[name]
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
    """Where on the REST port Prometheus is answered, or None if it is not."""
    message = text_protos.new_message("MonitoringConfig")
    config = text_protos.read(path, message, "prometheus_config { enable: true }").prometheus_config
    route = config.path or METRICS_PATH
    if not re.fullmatch(r"/(?!v1/)[\w./~-]+", route, re.ASCII):
        raise UserError(f"{path}: cannot answer at '{route}'. Give a path outside /v1/, such as /metrics.")
    return route if config.enable else None


def read_credentials(path: str | Path) -> grpc.ServerCredentials:
    example = (
        r'server_key: "-----BEGIN PRIVATE KEY-----\n..." server_cert: "-----BEGIN CERTIFICATE-----\n..."'
        r", with \n in place of each line break"
    )
    config = text_protos.read(path, text_protos.new_message("SSLConfig"), example, secret=True)
    for name in ("server_key", "server_cert", *(["custom_ca"] if config.client_verify else [])):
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
    )


def _check_pem(key_and_chain: str, authority: str | None) -> None:
    """gRPC would only say, after the models have loaded, that it cannot bind the port."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if authority:
        context.load_verify_locations(cadata=authority)
    with tempfile.TemporaryDirectory() as private:  # `ssl` reads keys from files only
        file = Path(private) / "server.pem"
        file.write_text(key_and_chain, encoding="utf-8")
        context.load_cert_chain(file, password="")
