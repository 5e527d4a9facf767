"""The API key that `Client` and the commands send."""

import traceback

import pytest
from grpc import StatusCode

from keras_transformer import Client
from keras_transformer.cli.main import app
from keras_transformer.cli.startup import open_model, open_served
from keras_transformer.errors import UserError
from keras_transformer.server.app import Server
from keras_transformer.server.core.keys import Keys
from tests.server import relay as relays
from tests.server.support import publish
from tests.support import command, write_pairs

# Fixtures, for pytest to find here.
relay, dead_address = relays.relay, relays.dead_address

KEY, WRONG, VARIABLE = "s3cret/+=~", "n0t-the-key", "KERAS_TRANSFORMER_API_KEY"
AGAINST_VARIABLE = "KERAS_TRANSFORMER_AGAINST_API_KEY"


@pytest.fixture(autouse=True)
def no_inherited_key(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.delenv(AGAINST_VARIABLE, raising=False)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, exclaiming):
    base_path = tmp_path_factory.mktemp("guarded")
    publish(exclaiming, base_path, 1)
    with Server("ende", base_path, api_keys=Keys([KEY])) as server:
        yield server.address


def test_every_kind_of_call_has_the_key(guarded):
    with Client(guarded, "ende", api_key=f" {KEY}\r\n") as client:
        assert client.translate(["a"]) == ["A!"]
        assert client.directions == []  # this model has no such signature, so its metadata is asked for


@pytest.mark.parametrize(("key", "sent"), [(KEY, f"Bearer {KEY}"), (None, None)])
def test_a_retry_has_the_same_header(relay, key, sent):
    relay.refusals = [StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE]
    with Client(relay.address, "ende", api_key=key) as client:
        client.translate(["a"])
    assert [one.get("authorization") for one in relay.metadata] == [sent] * 3


@pytest.mark.parametrize(("key", "cause"), [(None, "needs an API key"), (WRONG, "not accept this API key")])
def test_a_missing_or_wrong_key_is_explained(guarded, key, cause):
    with Client(guarded, "ende", api_key=key) as client:
        for call in (lambda: client.translate(["a"]), lambda: client.directions):
            with pytest.raises(UserError, match=f"{cause}.*`api_key`") as caught:
                call()
            assert caught.value.__cause__.code() == StatusCode.UNAUTHENTICATED
            assert WRONG not in "".join(traceback.format_exception(caught.value))


def test_a_refused_key_is_neither_sent_again_nor_shown(relay):
    relay.refusals, relay.reason = [StatusCode.UNAUTHENTICATED], f"Bearer {WRONG} is unknown"
    with Client(relay.address, "ende", api_key=WRONG) as client, pytest.raises(UserError) as caught:
        client.translate(["a", "b"])
    assert len(relay.requests) == 1
    assert WRONG not in f"{caught.value} {client!r} {vars(client)}"


def test_a_key_that_cannot_be_sent_is_refused_and_not_shown(dead_address):
    malformed = [f"{KEY} 2", f"{KEY}\n2", f"{KEY}é", f"{KEY}\0", f"{KEY}\x7f", KEY * 500]
    causes = {" \n": "is empty", KEY.encode(): "not bytes", **dict.fromkeys(malformed, "printable ASCII")}
    for key, cause in causes.items():
        with pytest.raises(UserError, match=cause) as caught:
            Client(dead_address, "ende", api_key=key)
        assert KEY not in str(caught.value)


def test_a_served_model_is_opened_with_the_environment_s_key(guarded, monkeypatch):
    monkeypatch.setenv(VARIABLE, KEY)
    assert open_model(f"{guarded}/ende").translate(["a"]) == ["A!"]
    monkeypatch.setenv(VARIABLE, "")
    with pytest.raises(UserError, match="needs an API key"):
        open_served(guarded, "ende").translate(["a"])


def test_the_command_takes_the_flag_before_the_environment(guarded):
    translate = "translate", "ende", "--server", guarded
    assert command(*translate, stdin="a", **{VARIABLE: KEY}).stdout == "A!\n"
    said = command(*translate, "--api-key", WRONG, stdin="a", status=1, **{VARIABLE: KEY}).stderr
    assert "does not accept" in said and VARIABLE in said and WRONG not in said


def test_only_the_flag_needs_a_server(tmp_path):
    assert "need --server" in command("translate", tmp_path, "--api-key", KEY, status=1, fresh=True).stderr
    assert "not a model folder" in command("translate", tmp_path / "x", status=1, **{VARIABLE: KEY}).stderr


@pytest.fixture
def evaluate(tmp_path):
    corpus = write_pairs(tmp_path / "test", [("a", "A!")])

    def evaluate(model, against):
        arguments = ["evaluate", model, *corpus, "--against", against, "--max-drop", 100]
        app(list(map(str, arguments)), standalone_mode=False)

    return evaluate


def keys_sent_to(relay):
    return {one.get("authorization") for one in relay.metadata}


@pytest.mark.parametrize(("own", "sent"), [(None, None), ("", None), ("other", "Bearer other")])
def test_a_second_server_never_gets_the_first_one_s_key(evaluate, guarded, relay, monkeypatch, own, sent):
    monkeypatch.setenv(VARIABLE, KEY)
    if own is not None:
        monkeypatch.setenv(AGAINST_VARIABLE, own)
    evaluate(f"{guarded}/ende", f"{relay.address}/ende")
    assert keys_sent_to(relay) == {sent}


def test_a_second_server_s_key_is_asked_for_and_goes_only_there(evaluate, guarded, relay, monkeypatch):
    models = f"{relay.address}/ende", f"{guarded}/ende"
    with pytest.raises(UserError, match=f"{guarded} needs .* {AGAINST_VARIABLE}"):
        evaluate(*models)
    monkeypatch.setenv(AGAINST_VARIABLE, KEY)
    evaluate(*models)
    assert keys_sent_to(relay) == {None}


def test_the_only_server_gets_the_usual_key(evaluate, guarded, trained, monkeypatch):
    monkeypatch.setenv(VARIABLE, KEY)
    for model in f"{guarded}/ende", trained / "onnx":
        evaluate(model, f"{guarded}/ende")
