"""`Client`: its arguments, and how it follows a server's changing directions."""

import math
import re
from collections.abc import Callable
from numbers import Integral, Real
from typing import Self, TypeVar

import grpc

from keras_transformer.client.connection import Connection
from keras_transformer.client.runner import REQUEST_ROWS, GrpcRunner
from keras_transformer.errors import UserError
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.inference.served import DirectionsChanged
from keras_transformer.languages.directions import Directions
from keras_transformer.protocol.messages import Message, ModelSpec

_Result = TypeVar("_Result")

_MAX_KEY_LENGTH = 1000  # as in the server; gRPC would refuse a far longer one as if it were overloaded


class Client(BaseTranslator):
    """`Translator`'s methods, run by `keras-transformer serve` or TF Serving at `address` ("host:8500").

    Long lists are sent in several requests. Each has `timeout` seconds, its retries included. Without a
    `version` or a `label`, the highest version that the server has loaded answers. For TLS, pass
    `credentials=grpc.ssl_channel_credentials(...)`. A server that has keys needs an `api_key`. Threads may
    share a client.
    """

    _rows_per_call = REQUEST_ROWS

    def __init__(
        self,
        address: str,
        model_name: str,
        *,
        timeout: float = 120,
        version: int | None = None,
        label: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        api_key: str | None = None,
    ) -> None:
        host, _, port = address.rpartition(":")
        is_url = address.startswith(("http:/", "https:/"))
        if is_url or not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise UserError(
                f"'{address}' is not a server's gRPC address. Give HOST:PORT, as in localhost:8500."
            )
        if not (isinstance(timeout, float | Real) and 0 < float(timeout) < math.inf):
            raise UserError(f"timeout is {timeout!r}. Give a positive number of seconds.")
        if not isinstance(credentials, grpc.ChannelCredentials | None):
            raise UserError("credentials takes what grpc.ssl_channel_credentials() returns.")
        spec = _model_spec(model_name, version, label)
        self._connection = Connection(address, float(timeout), credentials, _checked_key(api_key))
        runner = GrpcRunner(self._connection, spec)
        self._served = runner.served
        super().__init__(runner)

    def _latest_directions(self) -> Directions:
        """The server is asked each time. There are none if it cannot tell."""
        return self._served.refresh()

    @property
    def _directions(self) -> Directions:
        return self._served.current()

    def _directing(self, work: Callable[[], _Result]) -> _Result:
        """Work that failed because the directions at hand were an earlier version's is done again."""
        served = self._served
        assumed = served.at_hand()
        try:
            return work()
        except DirectionsChanged:
            pass
        except UserError as error:
            if assumed is None or isinstance(error.__cause__, grpc.RpcError) or served.refresh() == assumed:
                raise
        return work()

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _model_spec(name: str, version: int | None, label: str | None) -> Message:
    if not name:
        raise UserError("The model's name is empty. Give the server's --model_name.")
    if version is not None and label is not None:
        raise UserError("Give a version or a label, not both.")
    if label is not None and not (label and isinstance(label, str)):
        raise UserError(f"label is {label!r}. Give a name from the server's version_labels, as in 'stable'.")
    spec = ModelSpec(name=name, version_label=label)
    if version is not None:
        if not (isinstance(version, Integral) and 0 <= version < 2**63) or isinstance(version, bool):
            raise UserError(f"version is {version!r}. Give a version's number, or a name as `label`.")
        spec.version.value = version
    return spec


def _checked_key(key: str | None) -> str | None:
    """Without the white space around it. No error shows the key, since even a faulty one is nearly right."""
    if key is None:
        return None
    if not isinstance(key, str):
        raise UserError(f"api_key takes a string, not {type(key).__name__}.")
    if not (key := key.strip()):
        raise UserError("The API key is empty. Give one from the server's --api_keys_file, or leave it out.")
    if len(key) > _MAX_KEY_LENGTH or not re.fullmatch("[!-~]+", key):
        raise UserError(
            f"An API key is printable ASCII without spaces, of at most {_MAX_KEY_LENGTH:,} characters, and "
            "this one is not. Give the key alone, as in the server's --api_keys_file."
        )
    return key
