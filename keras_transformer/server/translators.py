"""The served models as translators, for routes that take text and not tensors."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tensorflow_serving.apis.model_pb2 import ModelSpec

from keras_transformer.artifacts import Arrays
from keras_transformer.errors import UserError
from keras_transformer.inference.base import BaseTranslator, RunOptions
from keras_transformer.languages.directions import Directions
from keras_transformer.server.servable import Servable
from keras_transformer.server.service import Caller, Service
from keras_transformer.server.status import ServingError, invalid


def translators(service: Service) -> dict[str, Directions]:
    """The loaded models that can translate, in the order configured, with their directions if recorded."""
    found = {}
    for name in service.models.names():
        with suppress(ServingError), service.models.use(ModelSpec(name=name)) as (_, servable):
            if "beam_search" in servable.runner.signatures.signature_def:
                found[name] = servable.directions or Directions()
    return found


@contextmanager
def translating(service: Service, name: str, caller: Caller) -> Iterator[BaseTranslator]:
    """The model's highest version, which answers all calls in the block. They count as one request.

    Its work is queued and batched like any client's. A `UserError` leaves the block as INVALID_ARGUMENT.
    """
    with service.request(ModelSpec(name=name), caller) as (_, servable):
        if servable.directions is None:
            raise invalid(f"The model '{name}' was not written by `keras-transformer export`.")
        try:
            yield BaseTranslator(_Queued(service, name, servable, caller), servable.directions)
        except UserError as error:
            raise invalid(str(error)) from None


@dataclass(frozen=True)
class _Queued:
    """A `Runner`."""

    service: Service
    name: str
    servable: Servable
    caller: Caller

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        call = self.servable.call(signature, inputs)
        return self.service.run(self.name, self.servable, call, self.caller)
