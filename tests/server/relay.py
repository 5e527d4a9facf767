"""A server that misbehaves on demand, and fixtures for the tests of `Client`."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from tensorflow_serving.apis import prediction_service_pb2_grpc as prediction

from tests.server.support import PATIENCE, connect


class Relay(prediction.PredictionServiceServicer):
    """Passes requests on to a real server, once it has used up its `refusals`.

    A question about the model's directions passes unseen, unless it `sees_directions`.
    """

    def __init__(self, upstream):
        self.upstream = upstream
        self.sees_directions = False
        self.refusals = []
        self.reason = "not now"
        self.requests = []
        self.metadata = []
        self.answering = threading.Event()
        self.answering.set()

    def Predict(self, request, context):
        is_seen = self.sees_directions or request.model_spec.signature_name != "directions"
        if is_seen:
            self.requests.append(request)
            self.metadata.append(dict(context.invocation_metadata()))
            self.answering.wait(PATIENCE)
            if self.refusals and (code := self.refusals.pop()):
                context.abort(code, self.reason)
        try:
            response = self.upstream.Predict(request)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        if is_seen:
            self.amend(response, [len(text) for text in request.inputs["text"].string_val])
        return response

    def amend(self, response, lengths):
        pass

    def rows(self):
        return [len(request.inputs["text"].string_val) for request in self.requests]


@contextmanager
def relay_to(server, **settings):
    with connect(server.address) as upstream:
        relay, front = Relay(upstream), grpc.server(ThreadPoolExecutor(2), **settings)
        prediction.add_PredictionServiceServicer_to_server(relay, front)
        relay.address = f"127.0.0.1:{front.add_insecure_port('127.0.0.1:0')}"
        front.start()
        try:
            yield relay
        finally:
            relay.answering.set()
            front.stop(PATIENCE).wait()


@pytest.fixture
def relay(server):
    with relay_to(server) as relay:
        yield relay


@pytest.fixture
def dead_address():
    """A port that is ours, so that nothing else can be there, and that does not listen."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("keras_transformer.client.connection._FIRST_WAIT_SECONDS", 0.002)
