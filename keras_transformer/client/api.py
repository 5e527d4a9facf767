"""`Client`: a served model as an engine, which follows the server from one version to the next."""

import math
import re
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, wraps
from numbers import Integral, Real
from typing import Any, NamedTuple, Self, TypeVar, cast

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct

from keras_transformer.artifacts import Arrays
from keras_transformer.checks import as_texts
from keras_transformer.client.connection import STRING_BYTES, Connection
from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference.requests import UNHURRIED, Request, RunOptions
from keras_transformer.inference.results import PairScore, Translation, warn_of_losses
from keras_transformer.inference.signatures import DIRECTIONS, SignatureEngine, joined, read_directions_answer
from keras_transformer.languages.directions import Directions, LanguageRequest
from keras_transformer.languages.tags import Languages
from keras_transformer.protocol import messages
from keras_transformer.protocol.messages import Message, ModelSpec, SignatureDefMap, to_array, to_tensor
from keras_transformer.translator import Translator

_Result = TypeVar("_Result")
_Method = TypeVar("_Method")

_MAX_KEY_LENGTH = 1000  # The server has this limit too. gRPC would refuse a far longer key as an overload.
_REQUEST_ROWS = 256
_REQUEST_BYTES = 2**16  # This much text is about as much work as 500 sentences. One row may have more.
# A version that has just answered may be gone, or on only some of the servers behind one name.
_TRIES_FOR_A_VERSION = 5
# A version's number usually stands for one model, but a server may be restarted with another under it.
_TRUSTED_SECONDS = 10.0
_WITH_EXAMPLES = "with_examples"
_NO_EXAMPLES = (
    "The served model was exported by an earlier release, and takes no examples, so only the memory's exact "
    "matches are used. Export it again."
)


def _like(original: Callable) -> Callable[[_Method], _Method]:
    """Have `help` show the arguments and the docstring of the method that the decorated one forwards to."""
    return cast(Any, wraps(original, assigned=("__doc__",)))


class Client:
    """`Translator`'s methods, run by `keras-transformer serve` or TF Serving at `address` ("host:8500").

    Long lists are sent in several requests. Each has `timeout` seconds, its retries included. Without a
    `version` or a `label`, the highest version that the server has loaded answers. For TLS, pass
    `credentials=grpc.ssl_channel_credentials(...)`. A server that has keys needs an `api_key`. Threads may
    share a client.
    """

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
        self.engine = ServedEngine(self._connection, spec)

    @_like(Translator.translate)
    def translate(self, texts: Iterable[str], **options: Any) -> list[str]:
        found = self.search(texts, **options)
        warn_of_losses(found)
        return [translation.text for translation in found]

    @_like(Translator.search)
    def search(self, texts: Iterable[str], **options: Any) -> list[Translation]:
        return self._call(Translator.search, as_texts(texts), **options)

    @_like(Translator.sample)
    def sample(self, texts: Iterable[str], **options: Any) -> list[Translation]:
        return self._call(Translator.sample, as_texts(texts), **options)

    @_like(Translator.score)
    def score(self, texts: Iterable[str], targets: Iterable[str], **options: Any) -> list[PairScore]:
        return self._call(Translator.score, as_texts(texts), targets=as_texts(targets, "targets"), **options)

    @property
    def directions(self) -> list[tuple[str, str]]:
        """As `Translator.directions`. The server is asked each time, and there are none if it cannot tell."""
        return self.engine.refresh().pairs()

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Callable[..., _Result], texts: list[str], **options: Any) -> _Result:
        engine = self.engine
        assumed, work = engine.remembered(), partial(method, Translator.from_engine(engine), texts, **options)
        try:
            return work()
        except UserError as error:
            # A direction that an earlier version lacked may be there now.
            if assumed is None or isinstance(error.__cause__, grpc.RpcError) or engine.refresh() == assumed:
                raise
        return work()


class ExpectedDirection(NamedTuple):
    """The tag that a row is sent with, and the languages that it must stand for."""

    tag: str
    languages: Languages | None

    def holds_for(self, directions: Directions) -> bool:
        asked = LanguageRequest(*self.languages or ())
        found = directions.find(asked) if directions.has_choice else directions.default
        return found is not None and (directions.tag(found), found.languages) == self


class DirectionsChanged(UserError):
    """Rows were answered by a version that does not read them as they were meant."""


class ServedEngine:
    """An `Engine` that calls a server's `Predict` for the model that `spec` names. Threads may share it."""

    rules = None

    def __init__(self, connection: Connection, spec: Message) -> None:
        self._connection, self._spec = connection, spec
        self._most_rows = _REQUEST_ROWS  # This is lowered once the server has refused a request for its size.
        self._told: dict[int | None, tuple[float, Directions]] = {}  # Each version's entry has its time.
        self._latest: int | None = None  # This version answered last.
        self._lacks_examples: bool | None = None  # None until it has been sent any; True once it has refused.

    @property
    def directions(self) -> Directions:
        return self.remembered() or self.refresh()

    def remembered(self, version: int | None = None) -> Directions | None:
        """The directions of `version`, or of the one that answered last, if it has told them lately."""
        when, directions = self._told.get(self._latest if version is None else version, (0.0, None))
        return directions if time.monotonic() - when < _TRUSTED_SECONDS else None

    def refresh(self) -> Directions:
        """Ask for the directions of the version that would answer now."""
        self._latest, directions = self._ask(None)
        return directions

    def translate(self, requests: Sequence[Request], run: RunOptions = UNHURRIED) -> list[Translation]:
        if self._lacks_examples is None and any(request.examples for request in requests):
            # An old `beam_search` ignores examples without a word, so the other signature is tried.
            self.run(_WITH_EXAMPLES, dict.fromkeys(("text", "examples"), np.array([b""], object)), run)
            self._lacks_examples = bool(self._lacks_examples)
        return self._keeping_directions(requests, lambda engine, own: engine.translate(own, run))

    def score(
        self, requests: Sequence[Request], targets: Sequence[str], run: RunOptions = UNHURRIED
    ) -> list[PairScore]:
        return self._keeping_directions(requests, lambda engine, own: engine.score(own, targets, run))

    def _keeping_directions(
        self, requests: Sequence[Request], work: Callable[[SignatureEngine, list[Request]], _Result]
    ) -> _Result:
        """If a version with other tags answers, do the work again for that one, in the same languages."""

        def attempt() -> _Result:
            directions = self.directions
            asked = {request.direction.languages for request in requests}
            chosen = {one: directions.choose(LanguageRequest(*one or ())) for one in asked}
            expected = [ExpectedDirection(directions.tag(one), one.languages) for one in chosen.values()]
            engine = SignatureEngine(partial(self.run, expected=list(filter(any, expected))), directions)
            return work(engine, [one._replace(direction=chosen[one.direction.languages]) for one in requests])

        try:
            return attempt()
        except DirectionsChanged:
            return attempt()

    def run(
        self, signature: str, inputs: Arrays, _run: RunOptions, expected: Collection[ExpectedDirection] = ()
    ) -> Arrays:
        """Send the rows in as many requests as they need.

        A server does not tell its `max_batch_size`, so a refused request is sent again in smaller ones.
        """
        inputs = {name: _clipped(column) for name, column in inputs.items()}
        sizes = np.sum([list(map(len, column)) for column in inputs.values() if column.dtype == object], 0)
        parts, start, most_rows = [], 0, self._most_rows
        while start < len(sizes):
            fits = np.cumsum(sizes[start : start + most_rows]) <= _REQUEST_BYTES
            rows = max(1, int(fits.sum()))
            chunk = {name: column[start : start + rows] for name, column in inputs.items()}
            try:
                response = self._predict(self._spec, signature, chunk)
            except grpc.RpcError as error:
                if signature == _WITH_EXAMPLES and error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    if not self._lacks_examples:
                        self._lacks_examples = True
                        warnings.warn(_NO_EXAMPLES, Adapted, stacklevel=2)
                    return self.run("serving_default", {"text": inputs["text"]}, _run, expected)
                if error.code() != grpc.StatusCode.INVALID_ARGUMENT or rows == 1:
                    raise self._connection.failure(error, self._spec) from error
                most_rows = 2 ** ((rows - 1).bit_length() - 1)  # Most servers' limits are powers of two.
            else:
                self._check_version(response.model_spec.version.value, expected)
                parts.append({name: to_array(name, tensor) for name, tensor in response.outputs.items()})
                start += rows
        # Every row has been answered, so any refusal was for the request's size and not for a bad row.
        self._most_rows = min(self._most_rows, most_rows)
        return joined(parts)

    def _check_version(self, version: int, expected: Collection[ExpectedDirection]) -> None:
        """Note that `version` has answered, and raise unless it reads the rows as they were meant."""
        self._latest = version
        if expected:
            directions = self.remembered(version) or self._ask(version)[1]
            if not all(one.holds_for(directions) for one in expected):
                raise DirectionsChanged(
                    f"The server has changed to version {version}, which has other directions "
                    f"({str(directions) or 'not recorded'}). Try again, or ask for one version."
                )

    def _ask(self, version: int | None) -> tuple[int, Directions]:
        """The number and the directions of that version, or with None of the one that would answer now."""
        spec = self._spec if version is None else ModelSpec(name=self._spec.name, version={"value": version})
        for _ in range(1 if version is None else _TRIES_FOR_A_VERSION):
            try:
                number, directions = self._fetch_directions(spec)
            except grpc.RpcError as error:
                if version is None or error.code() != grpc.StatusCode.NOT_FOUND:
                    raise self._connection.failure(error, self._spec) from error
            else:
                recent = {other: told for other, told in self._told.items() if self.remembered(other)}
                self._told = {**recent, number: (time.monotonic(), directions)}
                return number, directions
        raise self._changing()

    def _fetch_directions(self, spec: Message) -> tuple[int, Directions]:
        try:
            response = self._predict(spec, DIRECTIONS, {"text": np.array([b""], object)})
            [answer] = to_array(DIRECTIONS, response.outputs[DIRECTIONS])
            return response.model_spec.version.value, read_directions_answer(answer)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                raise
        # Exports of release 0.1.0 lack that signature. Our server reads their manifest; TF Serving cannot.
        request = messages.GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
        try:
            found = self._connection.call("GetModelMetadata", request, messages.GetModelMetadataResponse)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:  # A proxy may pass on only Predict.
                raise
            return spec.version.value, Directions()
        if DIRECTIONS in SignatureDefMap.FromString(found.metadata["signature_def"].value).signature_def:
            raise self._changing()
        told = Struct()
        if DIRECTIONS in found.metadata:
            found.metadata[DIRECTIONS].Unpack(told)
        default = MessageToDict(told).get("default")  # Such an export has one direction at most.
        return found.model_spec.version.value, Directions(tuple(default) if default else None)

    def _changing(self) -> DirectionsChanged:
        return DirectionsChanged(f"The server at {self._connection.address} is changing versions. Try again.")

    def _predict(self, spec: Message, signature: str, inputs: Arrays) -> Message:
        tensors = {name: to_tensor(array) for name, array in inputs.items()}
        request = messages.PredictRequest(model_spec=spec, inputs=tensors)
        request.model_spec.signature_name = signature
        return self._connection.call("Predict", request, messages.PredictResponse)


def _clipped(column: np.ndarray) -> np.ndarray:
    return np.array([text[:STRING_BYTES] for text in column], object) if column.dtype == object else column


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
    """The key, stripped of white space. No error shows it, since even a faulty key is nearly right."""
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
