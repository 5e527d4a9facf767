"""`serve --memory_file` and `--glossary_file`: every route, changes to the files, and the metrics."""

import time

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keras_transformer import Client, Translator
from keras_transformer.errors import Adapted, UserError
from keras_transformer.server.app import Server
from keras_transformer.server.core import wording
from keras_transformer.server.core.config import METRICS_PATH, Batching
from tests.memory.support import cache_folder, memory_of, write  # noqa: F401
from tests.server.plain_http import PREDICT, answer, fetch
from tests.server.relay import relay_to
from tests.server.support import PATIENCE
from tests.support import command

BIRDS, APPROVED = "She has counted two birds.", "Zwei Vögel hat sie gezählt."
NEAR, BOOKS = "She has counted ten birds.", "We sold nine books."
MEMORY, TERMS = f"{BIRDS}\t{APPROVED}\n", "books\tKatzen\n"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(wording, "POLL_SECONDS", 0.02)
    return write(tmp_path / "memory.tsv", MEMORY), write(tmp_path / "terms.tsv", TERMS)


def serving(export, memory=None, glossary=None, **options):
    named = {"memory_files": [memory] if memory else [], "glossary_files": [glossary] if glossary else []}
    return Server("ende", export, rest_port=0, metrics_path=METRICS_PATH, onnx_threads=1, **named, **options)


@pytest.fixture
def server(trained, files):
    with serving(trained / "onnx", *files) as server:
        yield server


def predict(server, *texts):
    found = answer(server.rest_address, PREDICT, {"instances": texts})["predictions"]
    return [one["translation"] for one in found]


def libre(server, text, **more):
    return answer(server.rest_address, "/translate", {"q": text, "source": "en", "target": "de", **more})


def playground(server, *sentences, **more):
    body = {"model": "ende", "sentences": sentences, **more}
    return answer(server.rest_address, "/playground/translate", body)["sentences"]


def eventually(is_so):
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def counted(server, name):
    lines = fetch(server.rest_address, METRICS_PATH).body.decode().splitlines()
    own = "\n".join(line for line in lines if line.startswith(f"keras_transformer_{name}_total"))
    samples = (one for family in text_string_to_metric_families(own) for one in family.samples)
    return {tuple(value for _, value in sorted(one.labels.items())): one.value for one in samples}


@pytest.mark.filterwarnings("ignore:In texts")
def test_every_route_uses_both_files(server):
    with Client(server.address, "ende") as client:
        found = [
            predict(server, BIRDS, BOOKS),
            client.translate([BIRDS, BOOKS]),
            client.translate([BIRDS, BOOKS], beam_size=2, align=True),
            libre(server, [BIRDS, BOOKS], alternatives=2)["translatedText"],
            [one["text"] for one in playground(server, BIRDS, BOOKS)],
        ]
        assert client.sample([BIRDS], temperature=5)[0].text == APPROVED
        assert "Hunde" in client.translate([BOOKS], glossary={"books": "Hunde"})[0]
    assert [(first, "Katzen" in second) for first, second in found] == [(APPROVED, True)] * 5
    assert libre(server, f"<p>{BIRDS}</p>", format="html")["translatedText"] == f"<p>{APPROVED}</p>"


def test_a_row_gets_what_the_library_gives(server, trained):
    texts = [NEAR, f"{BIRDS} He has ten cats.", "On May 4 they buy dogs", ""]
    wanted = Translator.load(trained / "onnx").search(texts, memory=memory_of((BIRDS, APPROVED)), align=True)
    assert predict(server, *texts) == [one.text for one in wanted]
    with Client(server.address, "ende") as client:
        found = client.search(texts, align=True)
    assert [[word.source_start for word in one.words] for one in found] == [
        [word.source_start for word in one.words] for one in wanted
    ]


def test_sentences_of_one_row_do_not_count_against_the_batch_size(trained, files):
    batching = Batching(batch_rows=1, strict=True, request_rows=1)
    with serving(trained / "onnx", *files, batching=batching) as server:
        assert APPROVED in predict(server, f"He has ten cats. {BIRDS} He has two cats.")[0]
        assert fetch(server.rest_address, PREDICT, {"instances": [BIRDS, BIRDS]}).status == 400


def test_lookups_stop_at_the_deadline(trained, files):
    text = f"{BIRDS} " * 1000
    with serving(trained / "onnx", *files, rest_timeout_seconds=0.2) as server:
        assert fetch(server.rest_address, PREDICT, {"instances": [text] * 500}).status == 504
        began = time.process_time()
        eventually(lambda: not server.service.in_progress)
        assert time.process_time() - began < 5


def test_a_change_counts_and_a_broken_one_does_not(server, files, caplog):
    memory, glossary = files
    write(memory, f"{MEMORY}{BIRDS}\tSie zählte zwei.\n")
    write(glossary, "books\tHunde\n")
    eventually(
        lambda: predict(server, BIRDS) == ["Sie zählte zwei."] and "Hunde" in predict(server, BOOKS)[0]
    )
    write(memory, "<tmx><body><tu>")
    glossary.unlink()
    eventually(lambda: caplog.text.count("as last read") == 2)
    first, second = predict(server, BIRDS, BOOKS)
    assert (first, "Hunde" in second) == ("Sie zählte zwei.", True)
    write(memory, MEMORY)
    eventually(lambda: predict(server, BIRDS) == [APPROVED])


def test_a_folder_gains_files_and_keeps_one_that_breaks(trained, files, tmp_path, caplog):
    first = write(tmp_path / "all/first.tsv", MEMORY)
    with serving(trained / "onnx", first.parent) as server:
        write(tmp_path / "all/second.tsv", f"{BOOKS}\tNeun sind weg.\n")
        eventually(lambda: predict(server, BOOKS) == ["Neun sind weg."])
        write(first, "no longer a table")
        eventually(lambda: "first.tsv is no longer a corpus" in caplog.text)
        assert predict(server, BIRDS) == [APPROVED]


def test_a_file_without_languages_is_for_the_default_direction(several, files, tmp_path):
    french = write(tmp_path / "more.en-fr.tsv", f"{BOOKS}\tNeuf livres.\n")
    with Server("ende", several / "onnx", rest_port=0, memory_files=[files[0], french]) as server:
        in_french = predict(server, f">>fr<< {BIRDS}", f">>fr<< {BOOKS}", f">>it<< {BIRDS}")
        in_german = predict(server, BIRDS, BOOKS)
    assert in_french[0] != APPROVED == in_german[0]
    assert in_german[1] != "Neuf livres." == in_french[1]
    assert in_french[2] == ""


def test_the_playground_is_told_the_match(server):
    exact, near, none = (one["match"] for one in playground(server, BIRDS, NEAR, "On May 4 they buy dogs"))
    assert (exact, none) == ({"similarity": 1, "entries": []}, None)
    assert near == {"similarity": pytest.approx(5 / 6), "entries": [[BIRDS, APPROVED]]}


def test_metrics_count_matches_by_version_and_direction(server):
    predict(server, BIRDS, NEAR, "On May 4 they buy dogs")
    libre(server, BIRDS, alternatives=9)
    wanted = {
        ("en:de", match, "ende", "1"): count for match, count in (("exact", 2), ("near", 1), ("none", 1))
    }
    assert counted(server, "translations") == wanted


@pytest.mark.parametrize("has_files", [False, True])
def test_metrics_count_warnings(trained, files, has_files):
    text = "She has counted 73519 birds."
    with serving(trained / "onnx", *(files if has_files else ())) as server:
        assert "number" in libre(server, text)["warnings"]
        predict(server, text)
        assert counted(server, "warnings")["number", "en:de", "ende", "1"] == 2


def test_a_wrong_file_stops_the_start(trained, tmp_path):
    with pytest.raises(UserError, match="not a corpus"):
        serving(trained / "onnx", write(tmp_path / "notes.txt", "Just words"))
    said = command(
        "serve", "--model_base_path", trained / "onnx", "--glossary_file=missing.csv", status=1
    ).stderr
    assert "--glossary_file names 'missing.csv', which does not exist" in said


def test_a_client_sends_its_near_matches_and_keeps_its_exact_ones(export_server):
    with relay_to(export_server("onnx")) as relay, Client(relay.address, "ende") as client:
        found = client.search([BIRDS, NEAR], memory=memory_of((BIRDS, APPROVED)))
    assert (found[0].text, [one.match for one in found]) == (APPROVED, [1, pytest.approx(5 / 6)])
    sent = next(one for one in relay.requests[::-1] if "examples" in getattr(one, "inputs", ()))
    assert sent.model_spec.signature_name == "with_examples"
    assert [sent.inputs[name].string_val for name in ("text", "examples")] == [
        [NEAR.encode()],
        [MEMORY.encode()],
    ]


def test_a_client_warns_once_of_an_export_without_examples(export_server):
    memory, refusal = memory_of((BIRDS, APPROVED)), grpc.StatusCode.FAILED_PRECONDITION
    with relay_to(export_server("onnx")) as relay, Client(relay.address, "ende") as client:
        wanted = [APPROVED, *client.translate([NEAR])]
        relay.refusals = [None, refusal] * 3  # These are taken from the end.
        with pytest.warns(Adapted, match="takes no examples") as warned:
            assert [client.translate([BIRDS, NEAR], memory=memory) for _ in range(2)] == [wanted] * 2
    assert len(warned) == 1
