"""A served model's directions: the metadata, `Client`, the commands, and a change of version."""

import json
import shutil
from contextlib import ExitStack

import pytest
from google.protobuf.json_format import MessageToDict

from keras_transformer import Client, Translator
from keras_transformer.client import api
from keras_transformer.errors import UserError
from keras_transformer.server.app import Server
from keras_transformer.server.core.config import Batching
from keras_transformer.visualization.attention import attention_page
from tests.decoding.multilingual import SOURCE_PROMPTS
from tests.decoding.multilingual import english_in_every_direction as english_in_every_direction
from tests.server.plain_http import BASE, answer
from tests.server.relay import relay_to
from tests.server.support import PATIENCE, connect, publish, wait_until
from tests.support import ROOT, command

TEXT = "She has counted two birds."
TAGGED = [TEXT, *(f">>{source}:{target}<< {TEXT}" for source, target in SOURCE_PROMPTS)]
ONE = {"default": ["en", "de"], "reads_tags": False, "groups": [{"sources": ["en"], "targets": ["de"]}]}


@pytest.fixture(scope="module")
def local(several):
    return Translator.load(several / "model", engine="onnx")


@pytest.fixture(scope="module", params=["export", "onnx"])
def server(request, several):
    """It batches by TF Serving's rules."""
    options = {"rest_port": 0, "warm_up": False, "batching": Batching(strict=True)}
    with Server("ende", several / request.param, **options) as server:
        yield server


def assert_same(found, wanted):
    assert [one.text for one in found] == [one.text for one in wanted]
    assert [one.score for one in found] == pytest.approx([one.score for one in wanted], abs=1e-4)


def test_the_metadata_and_the_signature_tell_them(server):
    groups = [{"sources": ["en"], "targets": ["de", "fr"]}, {"sources": ["de"], "targets": ["fr", "zh-hant"]}]
    wanted = {"default": ["en", "de"], "reads_tags": True, "groups": groups}
    assert answer(server.rest_address, f"{BASE}/metadata")["metadata"]["directions"] == wanted
    with connect(server.address) as stubs:
        assert MessageToDict(stubs.metadata())["metadata"]["directions"]["value"] == wanted
    rows = answer(server.rest_address, body={"signature_name": "directions", "instances": ["", ""]})
    assert [wanted.items() <= json.loads(row).items() for row in rows["predictions"]] == [True, True]


def test_a_client_needs_only_what_tf_serving_offers(server, local):
    with relay_to(server) as relay, Client(relay.address, "ende") as client:  # it has only Predict
        assert client.directions == list(SOURCE_PROMPTS)
        assert_same(client.search(TAGGED), local.search(TAGGED))
        assert len({round(one.score, 3) for one in client.search(TAGGED)}) == len(SOURCE_PROMPTS)
        with pytest.raises(UserError, match=r"does not translate to ja\. It has: en to de, fr;"):
            client.translate([TEXT], target_language="ja")


def test_clients_with_different_directions_share_batches_and_a_bad_tag_fails_no_other(server, local):
    with connect(server.address) as stubs:
        calls = [stubs.send(text, ">>ja<< Hello", timeout=PATIENCE) for text in TAGGED * 4]
        outputs = [call.result().outputs for call in calls]
    scores = [one.score for one in local.search(TAGGED)] * 4
    assert [one["score"].float_val[0] for one in outputs] == pytest.approx(scores, abs=1e-4)
    assert {(one["translation"].string_val[1], one["score"].float_val[1]) for one in outputs} == {(b"", -1e9)}


def test_the_directions_are_asked_for_once(server, monkeypatch):
    monkeypatch.setattr(api, "_TRUSTED_SECONDS", PATIENCE)
    with relay_to(server) as relay, Client(relay.address, "ende") as client:
        relay.sees_directions = True
        for language in (None, None, "fr", "de"):
            client.search([TEXT], target_language=language)
    assert [one.model_spec.signature_name == "directions" for one in relay.requests] == [1, 0, 0, 0, 0]


def test_the_translate_command(server, local):
    flags = ["ende", "--server", server.address, "--from", "de", "--to", "fr"]
    [wanted] = local.search([TEXT], source_language="de", target_language="fr")
    found = json.loads(command("translate", *flags, "--no-split", "--json", stdin=TEXT).stdout)
    assert (found["translation"], found["score"]) == (wanted.text, pytest.approx(wanted.score, abs=1e-4))
    page = command("translate", *flags[:3], "--to", "zh-TW", stdin=f"<html lang=de><p>{TEXT}")
    assert page.stdout.startswith("<html lang=zh-TW>") and "de to zh-hant" in page.stderr


def test_score_takes_its_direction_from_the_flags_or_else_the_corpus(several, local, tmp_path):
    target = "Sie hat zwei Vögel gezählt."
    [wanted] = local.score([TEXT], [target], source_language="de", target_language="fr")
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "b.txt").write_text(target)
    (tmp_path / "c.tsv").write_text(f"fr\tde\n{target}\t{TEXT}\n")
    unnamed = ["--source", tmp_path / "a.txt", "--target", tmp_path / "b.txt", "--from", "de", "--to", "fr"]
    for model, corpus in ("onnx", unnamed), ("model", ["--corpus", tmp_path / "c.tsv"]):
        found = float(command("score", several / model, *corpus).stdout)
        assert found == pytest.approx(wanted.log_probability, abs=1e-3)
    assert "It has: en to de" in command("score", several / "model", *unnamed[:-1], "ja", status=1).stderr


def test_a_direction_is_refused_before_the_model_loads(several, tmp_path):
    shutil.copy(several / "model/manifest.json", tmp_path)
    for arguments in (["translate", tmp_path], ["attention", tmp_path, TEXT, "-o", tmp_path / "a.html"]):
        assert "It has: en to de, fr;" in command(*arguments, "--to", "ja", status=1).stderr


def test_an_export_is_measured_in_its_corpus_s_direction(several, tmp_path):
    (tmp_path / "c.tsv").write_text("de\tfr\n" + f"{TEXT}\tSie hat zwei Vögel gezählt.\n" * 3)
    flags = ["--format", "onnx", "--quantization", "int8", "--corpus", tmp_path / "c.tsv"]
    log = command("export", several / "model", tmp_path / "out", *flags).stderr
    assert "int8 changes BLEU" in log and "de to fr" in log


def test_an_earlier_export_is_known_by_its_manifest_or_not_at_all(tmp_path):
    shutil.unpack_archive(
        ROOT / "tests/compatibility/version_1/export/versions.tar.xz", tmp_path, filter="data"
    )
    with Server("ende", tmp_path, rest_port=0, warm_up=False) as server, relay_to(server) as relay:
        assert answer(server.rest_address, f"{BASE}/metadata")["metadata"]["directions"] == ONE
        with Client(server.address, "ende") as client:
            assert client.directions == [("en", "de")]
        with Client(relay.address, "ende") as client:
            assert client.directions == []
            with pytest.raises(UserError, match="languages are not recorded"):
                client.translate([TEXT], target_language="de")


def test_any_other_model_has_none(start):
    stubs = start()
    with Client(stubs.server.address, "ende") as client:
        assert (client.directions, client.translate([">>a<<"])) == ([], [">>A<<!"])
    assert list(stubs.metadata().metadata) == ["signature_def"]


def test_a_new_version_never_gets_by_with_the_old_one_s_directions(
    trained, several, local, tmp_path, monkeypatch
):
    monkeypatch.setattr(api, "_TRUSTED_SECONDS", PATIENCE)
    single = Translator.load(trained / "onnx")
    publish(trained / "onnx/1", tmp_path, 1)
    with ExitStack() as stack:
        server = stack.enter_context(Server("ende", tmp_path, poll_seconds=0.01))
        stubs = stack.enter_context(connect(server.address))
        client, other = (stack.enter_context(Client(server.address, "ende")) for _ in range(2))

        def change_to(export, number):
            publish(export, tmp_path, number)
            wait_until(lambda: stubs.metadata().model_spec.version.value == number)

        assert client.directions == [("en", "de")]
        assert_same(client.search([TEXT], target_language="de"), single.search([TEXT]))
        change_to(several / "onnx/1", 2)
        for one in client, other:
            assert_same(one.search([TEXT], target_language="fr"), local.search([f">>fr<< {TEXT}"]))
        change_to(trained / "onnx/1", 3)
        assert_same(client.search(iter([TEXT]), target_language="de"), single.search([TEXT]))
        with pytest.raises(UserError, match=r"does not translate to fr\. It has: en to de."):
            other.search([TEXT], target_language="fr")


def test_attention_is_drawn_for_the_chosen_direction(several, tmp_path):
    command("attention", several / "model", TEXT, "-o", tmp_path / "a.html", "--from", "de", "--to", "fr")
    wanted = Translator.load(several / "model").attention(f">>de:fr<< {TEXT}")
    assert (tmp_path / "a.html").read_bytes() == attention_page(wanted)
