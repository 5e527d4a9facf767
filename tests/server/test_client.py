"""`Client`'s arguments, and the requests that it makes of its texts."""

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode

from keras_transformer import Client
from keras_transformer.errors import Adapted, UserError
from keras_transformer.server.core.config import Batching
from tests.server import relay as relays
from tests.server.support import wait_until

# Fixtures, for pytest to find here.
relay, dead_address = relays.relay, relays.dead_address


def test_translate(server):
    with Client(server.address, "ende", version=7) as client:
        assert client.translate(["süd", ""]) == ["SÜD!", "!"]
        assert client.search(["a\0"])[0].score == -2  # NumPy's own string types would drop the NUL
        assert client.translate([]) == []


def test_search_sends_its_options(server):
    with Client(server.address, "ende") as client:
        short, long = client.search(["ab", "a longer one"], n_best=2, beam_size=3, length_penalty=0.5)
    assert [(each.text, each.score) for each in short.alternatives] == [("AB!", -2), ("3 -1 0.5", -3)]
    assert (short.truncated, long.truncated) == (False, True)


def test_a_long_list_goes_in_several_requests_and_keeps_its_order(relay):
    with Client(relay.address, "ende") as client:
        assert client.translate(map(str, range(600))) == [f"{n}!" for n in range(600)]
    assert relay.rows() == [256, 256, 88]


def test_long_texts_stay_inside_the_server_s_limits(relay):
    with Client(relay.address, "ende") as client, pytest.warns(Adapted, match="cut"):
        found = client.translate(["a" * 30_000] * 3 + ["b" * 40_000_000, "c"], split=False)
    assert found == ["A" * 30_000 + "!"] * 3 + ["B" * 2**20 + "!", "C!"]
    assert relay.rows() == [2, 1, 1, 1]


@pytest.mark.parametrize("unit", ["b", "é", "ab ", "a b, ", "Ab. "])
def test_a_text_of_any_length_is_sent_in_parts(relay, unit):
    whole = unit * (100_000 // len(unit))
    with Client(relay.address, "ende") as client:
        [found] = client.search([whole])
    parts = [text.decode() for request in relay.requests for text in request.inputs["text"].string_val]
    assert "".join(parts) == whole
    assert all(part.endswith(unit) and len(part.encode()) <= 32_768 for part in parts)
    assert found.text.count("!") == len(parts)


def test_alignments_of_different_widths_are_joined(relay):
    def one_word_a_letter(response, lengths):
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        response.outputs["confidences"].CopyFrom(tf.make_tensor_proto(np.where(real, 0.5, -1)))
        response.outputs["alignments"].CopyFrom(tf.make_tensor_proto(np.zeros((*real.shape, 4), "int32")))

    relay.amend = one_word_a_letter
    with Client(relay.address, "ende") as client:
        found = client.search(["a", "ab", "a" * 70_000, "abc"], align=True, split=False)
    assert ([len(each.words) for each in found], relay.rows()) == ([1, 2, 70_000, 3], [2, 1, 1])


def test_the_server_s_batch_limit_is_found_and_kept(relay, start):
    relay.upstream = start(batching=Batching(strict=True, request_rows=40))
    with Client(relay.address, "ende") as client:
        for _ in range(2):
            assert client.translate(map(str, range(70))) == [f"{n}!" for n in range(70)]
    assert relay.rows() == [70, 64, 32, 32, 6, 32, 32, 6]


def test_a_refusal_for_another_cause_ends_and_leaves_the_size_alone(relay):
    relay.refusals = [StatusCode.INVALID_ARGUMENT] * 2 + [None, StatusCode.INVALID_ARGUMENT]  # last first
    with Client(relay.address, "ende") as client:
        with pytest.raises(UserError, match="refused the request"):
            client.translate(["a"] * 4)
        client.translate(["a"] * 4)
    assert relay.rows() == [4, 2, 2, 1, 4]


def test_requests_are_spread_over_a_name_s_addresses(relay, server, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    monkeypatch.setenv("grpc_proxy", "")
    with Client(f"ipv4:{server.address},{relay.address}", "ende") as client:
        wait_until(lambda: client.translate(["a"]) and relay.requests)


def test_an_unknown_model_or_version(server):
    with Client(server.address, "enfr") as client, pytest.raises(UserError, match=r"serve 'enfr'.*has: ende"):
        client.translate(["a"])
    with (
        Client(server.address, "ende", version=0) as client,
        pytest.raises(UserError, match="'ende' version 0"),
    ):
        client.translate(["a"])


def test_a_local_server_is_not_sought_through_a_proxy(server, dead_address, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://{dead_address}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with Client(server.address, "ende") as client:
        assert client.translate(["a"]) == ["A!"]


def test_bad_arguments(dead_address):
    for address in ("localhost", "8500", f"http://{dead_address}", "localhost:99999"):
        with pytest.raises(UserError, match="HOST:PORT"):
            Client(address, "ende")
    with pytest.raises(UserError, match="positive"):
        Client(dead_address, "ende", timeout=0)
    with pytest.raises(UserError, match="timeout is None"):
        Client(dead_address, "ende", timeout=None)
    with Client(dead_address, "ende") as client:
        pass
    with pytest.raises(UserError, match="closed"):
        client.translate(["a"])
    with pytest.raises(UserError, match="name is empty"):
        Client(dead_address, "")
    for options, cause in [
        ({"version": "stable"}, "as `label`"),
        ({"version": 2**63}, "version's number"),
        ({"label": 2}, "version_labels"),
        ({"version": 1, "label": "stable"}, "not both"),
        ({"credentials": "ca.pem"}, "ssl_channel_credentials"),
    ]:
        with pytest.raises(UserError, match=cause):
            Client(dead_address, "ende", **options)
