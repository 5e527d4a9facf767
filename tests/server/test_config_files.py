"""The model, batching, monitoring and TLS files."""

import re
import shutil
import subprocess
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from keras_transformer.errors import Adapted, UserError
from keras_transformer.server.core import config
from keras_transformer.server.core.config import (
    METRICS_PATH,
    Batching,
    check_base_path,
    read_batching,
    read_credentials,
    read_metrics_path,
    read_models,
)
from tests.server.support import PATIENCE, connect, fails_with, publish, request, wait_until
from tests.support import unavailable

ALL = "model_version_policy { all {} }"


def only(*versions):
    return f"model_version_policy {{ specific {{ versions: {list(versions)} }} }}"


def label(name, version):
    return f'version_labels {{ key: "{name}" value: {version} }}'


def model(name, base_path, *more):
    return (
        f'config {{ name: "{name}" base_path: "{base_path}" model_platform: "tensorflow" {" ".join(more)} }}'
    )


def available(stubs, **spec):
    return [number for number, state in stubs.states(**spec) if state == "AVAILABLE"]


@pytest.fixture
def file(tmp_path):
    def file(text):
        (tmp_path / "scratch").write_bytes(text.encode() if isinstance(text, str) else text)
        return (tmp_path / "scratch").replace(tmp_path / "file.config")

    return file


@pytest.fixture
def models(file):
    return lambda *entries: file(f"model_config_list {{\n{chr(10).join(entries)}\n}}")


@pytest.fixture
def other(tmp_path, asking):
    return publish(asking, tmp_path / "other", 1).parent


def test_version_policies(start, models, base_path, asking):
    for number in (2, 3):
        publish(asking, base_path, number)
    latest = "model_version_policy { latest { num_versions: 2 } }"
    policies = {"ende": "", "two": latest, "all": ALL, "some": only(1, 3, 4)}
    stubs = start(config_file=models(*(model(name, base_path, policy) for name, policy in policies.items())))

    assert [available(stubs, name=name) for name in policies] == [[3], [3, 2], [3, 2, 1], [3, 1]]
    assert stubs.translate("a", name="some") == "A?"
    assert stubs.translate("a", name="some", version={"value": 1}) == "A!"
    publish(asking, base_path, 4)
    wait_until(lambda: [available(stubs, name=n) for n in policies] == [[4], [4, 3], [4, 3, 2, 1], [4, 3, 1]])


def test_a_canary_is_promoted_and_rolled_back_by_label(start, models, base_path, asking, caplog):
    def configure(*parts):
        return models(model("ende", base_path, *parts))

    with pytest.raises(UserError, match="--allow_version_labels_for_unavailable_models"):
        start(config_file=configure(only(1), label("stable", 1)))
    path = configure(only(1), label("stable", 1))
    stubs = start(config_file=path, config_poll_seconds=0.01, allow_early_labels=True, poll_seconds=0)
    publish(asking, base_path, 2)

    configure(only(1, 2), label("stable", 2))
    wait_until(lambda: "'stable' of 'ende' names version 2, which is not available" in caplog.text)
    assert available(stubs) == [1]

    configure(only(1, 2), label("stable", 1), label("canary", 2))
    wait_until(lambda: available(stubs) == [2, 1])
    assert [stubs.translate("a", version_label=name) for name in ("stable", "canary")] == ["A!", "A?"]
    assert stubs.metadata(version_label="stable").model_spec.version.value == 1
    assert stubs.states(version_label="stable") == stubs.states()

    for version, answer in ((2, "A?"), (1, "A!")):
        configure(only(1, 2), label("stable", version))
        wait_until(lambda answer=answer: stubs.translate("a", version_label="stable") == answer)
    with fails_with("INVALID_ARGUMENT", "canary"):
        stubs.translate("a", version_label="canary")


def test_a_policy_may_not_strand_the_model_or_a_label(start, models, base_path, asking, caplog):
    publish(asking, base_path, 2)
    path = models(model("ende", base_path, ALL, label("stable", 1)))
    stubs = start(config_file=path, config_poll_seconds=0.01, allow_early_labels=True)
    for version, complaint in ((11, "has none of the versions"), (2, "its policy leaves out")):
        models(model("ende", base_path, only(version), label("stable", 1)))
        wait_until(lambda complaint=complaint: complaint in caplog.text)
        assert stubs.translate("a", version_label="stable") == "A!"
    with fails_with("INVALID_ARGUMENT", "The labels are: stable"):
        stubs.translate("a", version_label="stabel")


def test_a_base_path_one_level_too_high_names_the_right_one(base_path):
    with pytest.raises(UserError, match=f"one model's folder: .*{base_path.name}"):
        check_base_path(base_path.parent)


def test_without_the_flag_a_new_label_needs_an_available_version(start, models, base_path, caplog):
    stubs = start(config_file=models(model("ende", base_path)), config_poll_seconds=0.01)
    models(model("ende", base_path, label("next", 2)))
    wait_until(lambda: "not available" in caplog.text)
    models(model("ende", base_path, label("stable", 1)))
    labelled = request(text=["a"], spec={"version_label": "stable"})
    wait_until(lambda: stubs.Predict.future(labelled).code() == grpc.StatusCode.OK)


def test_models_come_move_and_go(start, models, base_path, other, gate):
    stubs = start(config_file=models(model("ende", base_path)), config_poll_seconds=0.01)
    models(model("ende", other), model("enfr", base_path))
    wait_until(lambda: stubs.translate("a") == "A?")
    wait_until(lambda: available(stubs, name="enfr"))
    assert stubs.translate("a", name="enfr") == "A!"

    call = stubs.enter_gate(gate)
    models(model("enfr", base_path))
    wait_until(lambda: stubs.server.service.models.names() == ["enfr"])
    with fails_with("NOT_FOUND", "This server has: enfr"):
        stubs.translate("a")
    (gate / "open").touch()
    assert call.result(PATIENCE).outputs["mark"].string_val == [b"?"]


def test_a_file_that_is_being_written_changes_nothing(start, models, file, base_path, caplog):
    stubs = start(config_file=models(model("ende", base_path)), config_poll_seconds=0.01)
    for text, complaint in (("", "no model_config_list"), ("model_config_list { config {", "line 1")):
        file(text)
        wait_until(lambda complaint=complaint: complaint in caplog.text)
        assert stubs.translate("a") == "A!"
    assert caplog.text.count("Keeping the configuration") == 2


@pytest.mark.parametrize(
    ("entries", "advice"),
    [
        ([model("a", "base"), model("a", "base")], "config 2: 'a' is listed twice"),
        ([model("", "base")], "no name"),
        ([model("a", "")], "no base_path"),
        ([model("a", "s3://bucket/a")], "not a local folder"),
        ([model("a", "base"), model("b", "missing")], "missing does not exist"),
        ([model("a", "base", only(5))], "none of the versions.*It has 1"),
        ([model("a", "base", only())], "names no version"),
        ([model("a", "base", "logging_config {}")], "never logs"),
        ([model("a", "base").replace("tensorflow", "torch")], "model_platform is 'torch'"),
        ([model("a", "base", "labels: 1")], 'line 2.*no field named "labels"'),
    ],
)
def test_mistakes_in_the_model_file(start, models, base_path, monkeypatch, entries, advice):
    monkeypatch.chdir(base_path.parent)
    with pytest.raises(UserError, match=advice):
        start(config_file=models(*entries))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_as_editors_save_it(file, encoding, line_end):
    text = f"# Ours\nmodel_config_list {{\n{model('süd', '/models/süd', label('stable', 1))}\n}}\n"
    clean = read_models(file(text))
    assert read_models(file(text.replace("\n", line_end).encode(encoding))) == clean
    assert (clean[0].name, clean[0].labels) == ("süd", {"stable": 1})


def test_the_compiled_messages_are_those_of_the_proto_file():
    """Writes config.binpb out as source. If this fails, run the command at the top of config.proto."""
    folder = Path(config.__file__).parent
    files = FileDescriptorSet.FromString((folder / "config.binpb").read_bytes()).file
    (compiled,) = [file for file in files if file.name == "config.proto"]
    source = [f'syntax = "{compiled.syntax}";', f"package {compiled.package};"]
    source += [f'import "{name}";' for name in compiled.dependency]
    for message in compiled.message_type:
        source.append(f"message {message.name} {{")
        for field in message.field:
            repeated = "repeated" if field.label == field.LABEL_REPEATED else ""
            scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind = field.type_name[1:].removeprefix(f"{compiled.package}.") or scalar
            source.append(f"{repeated} {kind} {field.name} = {field.number};")
        source.append("}")
    assert " ".join(source).split() == re.sub("//.*", "", (folder / "config.proto").read_text()).split()


def test_a_model_file_is_judged_as_tf_serving_would(file):
    path = file("model_config_list {")
    with pytest.raises(UserError, match=re.escape(f"Invalid protobuf file: '{path}'")):
        read_models(path)
    with pytest.warns(Adapted, match="'a' lacks model_platform"):
        assert read_models(file('model_config_list { config { name: "a" base_path: "/a" } }'))


def test_batching_parameters(file):
    text = """
        max_batch_size { value: 128 } batch_timeout_micros { value: 5000 } max_enqueued_batches { value: 3 }
        num_batch_threads { value: 7 } thread_pool_name { value: "mine" } pad_variable_length_inputs: true
        allowed_batch_sizes: 16 allowed_batch_sizes: 128
    """
    expected = {"queued_batches": 3, "threads": 7, "wait_seconds": 0.005, "strict": True, "request_rows": 128}
    assert read_batching(file(text)) == Batching(batch_rows=128, **expected)
    text += "enable_large_batch_splitting { value: true } max_execution_batch_size { value: 16 }"
    assert read_batching(file(text)) == Batching(batch_rows=16, **expected)


def test_monitoring(file):
    assert read_metrics_path(file("prometheus_config { enable: true }")) == METRICS_PATH
    assert read_metrics_path(file('prometheus_config: { enable: true, path: "/metrics" }')) == "/metrics"
    assert read_metrics_path(file("prometheus_config { enable: false }")) is None


@pytest.mark.parametrize(
    ("read", "text", "advice"),
    [
        (read_batching, "max_batch_size: 32", r"line 1.*like this: max_batch_size \{ value: 32 \}"),
        (read_batching, "num_batch_threads { value: 0 }", "num_batch_threads is 0"),
        (read_batching, "max_batch_size { value: 8 } allowed_batch_sizes: 4", "must equal"),
        (read_batching, " " * (2**20 + 1), "limit of 1,048,576 bytes"),
        (read_metrics_path, 'prometheus_config { enable: true path: "/v1/models" }', "outside /v1/"),
        (read_credentials, 'server_key: "server.key" server_cert: "server.crt"', "contents, not its name"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_mistakes_in_the_other_files(file, read, text, advice):
    with pytest.raises(UserError, match=advice):
        read(file(text))


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A key and a self-signed certificate each, for the server, a client and a stranger."""
    if not shutil.which("openssl"):
        unavailable("openssl makes the certificates, and is not installed")
    folder, pems = tmp_path_factory.mktemp("pems"), {}
    for name in ("server", "client", "stranger"):
        flags = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN={name}"
        flags += " -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            ["openssl", "req", "-x509", *flags.split()], cwd=folder, check=True, capture_output=True
        )
        pems[name] = (folder / "key").read_bytes(), (folder / "cert").read_bytes()
    return pems


def ssl_config(key, certificate, authority=None):
    text = f"server_key: {key.decode()!r}\nserver_cert: {certificate.decode()!r}\n"
    return text + (f"custom_ca: {authority.decode()!r} client_verify: true" if authority else "")


@pytest.mark.parametrize("verify", [False, True])
def test_tls(start, file, pems, verify):
    path = file(ssl_config(*pems["server"], pems["client"][1] if verify else None))
    plain = start(credentials=read_credentials(path)[0])

    def outcome(*identity):
        with connect(
            plain.server.address, grpc.ssl_channel_credentials(pems["server"][1], *identity)
        ) as stubs:
            return stubs.send("a").code().name

    assert plain.send("a").code().name == "UNAVAILABLE"
    assert outcome(*pems["client"]) == "OK"
    assert outcome() == outcome(*pems["stranger"]) == ("UNAVAILABLE" if verify else "OK")


def test_a_wrong_tls_file_is_explained_without_quoting_the_key(file, pems):
    key, certificate = pems["server"]
    for text, advice in {
        ssl_config(pems["client"][0], certificate): "belongs to server_cert",
        ssl_config(key, certificate) + "client_verify: true": "custom_ca holds no PEM",
        ssl_config(key, certificate, b"-----BEGIN nothing"): "cannot be used",
        ssl_config(key, certificate).replace("server_key", "key"): "line 1",
        ssl_config(key, certificate).replace("'", "", 1): "line 1",
    }.items():
        with pytest.raises(UserError, match=advice) as caught:
            read_credentials(file(text))
        assert key.decode().splitlines()[1] not in str(caught.value)
