"""From the flags that say how to reach a running server to the arguments of `Client`."""

from pathlib import Path
from typing import Any

from keras_transformer.errors import UserError
from keras_transformer.formats.files import decode

_MAX_PEM_BYTES = 4 * 2**20


def client_options(
    version: str | None,
    timeout: float | None,
    tls: bool,
    cacert: Path | None,
    cert: Path | None,
    key: Path | None,
) -> dict[str, Any]:
    """`Client`'s keyword arguments."""
    given: dict[str, Any] = {} if timeout is None else {"timeout": timeout}
    if version:
        given |= {"version": int(version)} if version.isdecimal() else {"label": version}
    if bool(cert) != bool(key):
        raise UserError("--cert and --key go together. Give both, even if they name one file.")
    if tls or cacert or cert:
        import grpc

        given["credentials"] = grpc.ssl_channel_credentials(
            _pem(cacert, "CERTIFICATE"), _pem(key, "PRIVATE KEY"), _pem(cert, "CERTIFICATE")
        )
    return given


def _pem(path: Path | None, kind: str) -> bytes | None:
    """A PEM file, checked to hold that `kind` of thing. With the wrong file, gRPC just fails to connect."""
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            text = "".join(decode([file.read(_MAX_PEM_BYTES)], path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UserError:  # binary, as DER and PKCS #12 are
        text = ""
    if f"{kind}-----" not in text:
        raise UserError(f"{path} holds no {kind.lower()} in PEM form (-----BEGIN {kind}-----).")
    if kind == "PRIVATE KEY" and "ENCRYPTED" in text:
        raise UserError(f"{path} needs a passphrase. Remove it with `openssl pkey -in {path} -out NEW`.")
    return text.encode()
