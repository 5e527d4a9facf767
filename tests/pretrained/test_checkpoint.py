import collections
import hashlib
import http.server
import json
import pickle
import socket
import threading
import zipfile

import h5py
import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.torch
import torch

from keras_transformer.errors import UserError
from keras_transformer.pretrained.published import PublishedModel
from tests.support import python

COMMIT = "0123456789" * 4


def state(dtype=torch.float32):
    table = torch.arange(24.0).reshape(4, 6).div(7).to(dtype)
    return collections.OrderedDict(
        table=table,
        tied=table,
        turned=table.T,
        part=table[1:3, 1::2],
        parameter=torch.nn.Parameter(table[0] * 3),
        scalar=table[1, 1].clone(),
        empty=table[:0],
        position_ids=torch.arange(5).expand(1, -1),
    )


def write(folder, kind, tensors):
    if kind == "safetensors":
        path = folder / "model.safetensors"
        safetensors.torch.save_file({k: v.detach().contiguous().clone() for k, v in tensors.items()}, path)
    elif kind == "h5":
        path = folder / "tf_model.h5"
        with h5py.File(path, "w") as file:
            for name, tensor in tensors.items():
                file[name] = tensor.detach().numpy()
    else:
        path = folder / "pytorch_model.bin"
        torch.save(tensors, path, _use_new_zipfile_serialization=kind == "zip")
    return path


def assert_holds(folder, wanted):
    tensors = PublishedModel.open(folder).tensors()
    assert tensors.names() == sorted(wanted)
    for name, tensor in wanted.items():
        np.testing.assert_array_equal(tensors.take(name), tensor.detach().float().numpy(), strict=True)
    tensors.finish()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["safetensors", "zip", "legacy"])
def test_it_reads_what_pytorch_wrote(tmp_path, kind, dtype):
    write(tmp_path, kind, state(dtype))
    assert_holds(tmp_path, state(dtype))


def test_reading_imports_neither_pytorch_nor_keras(tmp_path):
    write(tmp_path, "zip", state(torch.bfloat16))
    script = """
import sys
sys.modules.update(torch=None, keras=None, tensorflow=None)
from keras_transformer.pretrained.published import PublishedModel
print(PublishedModel.open(sys.argv[1]).tensors().take("scalar"))
"""
    assert python("-c", script, tmp_path).stdout == "1.0\n"


@pytest.mark.parametrize("kind", ["safetensors", "zip"])
def test_shards(tmp_path, kind):
    for name, tensor in state().items():
        whole = write(tmp_path, kind, {name: tensor})
        whole.rename(tmp_path / f"{name}.shard")
    index = tmp_path / f"{whole.name}.index.json"
    index.write_text(json.dumps({"weight_map": {name: f"{name}.shard" for name in state()}}))
    assert_holds(tmp_path, state())
    (tmp_path / "tied.shard").unlink()
    with pytest.raises(UserError, match=r"has no tied\.shard"):
        PublishedModel.open(tmp_path).tensors()
    index.write_text(json.dumps({"weight_map": {"table": "../table.shard"}}))
    with pytest.raises(UserError, match="a file beside it"):
        PublishedModel.open(tmp_path).tensors()


T5, MARIAN, BERT = "tf_t5with_lm_head_model", "model/tf_marian_mt_model_1/model", "tf_bert_for_pre_training"


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (f"shared/{T5}/shared/weight", "shared.weight"),
        ("shared/shared/shared/embeddings", "shared.weight"),
        (
            f"encoder/{T5}/encoder/block_._0/layer_._0/SelfAttention/q/kernel",
            "encoder.block.0.layer.0.SelfAttention.q.weight",
        ),
        ("model/model.shared/model.shared/embeddings", "model.shared.weight"),
        ("final_logits_bias/final_logits_bias", "final_logits_bias"),
        (f"{MARIAN}/decoder/layers.1/fc1/kernel", "model.decoder.layers.1.fc1.weight"),
        (f"{MARIAN}/encoder/layers.0/final_layer_norm/beta", "model.encoder.layers.0.final_layer_norm.bias"),
        (f"bert/{BERT}/bert/embeddings/LayerNorm/gamma", "bert.embeddings.LayerNorm.weight"),
        (f"nsp___cls/{BERT}/nsp___cls/seq_relationship/kernel", "cls.seq_relationship.weight"),
    ],
)
def test_tensorflow_names_and_kernels_become_pytorchs(tmp_path, place, name):
    table = state()["table"]
    write(tmp_path, "h5", {f"{place}:0": table})
    assert_holds(tmp_path, {name: table.T if place.endswith("kernel") else table})


def test_an_h5_file_cannot_read_other_files(tmp_path):
    (tmp_path / "private").write_bytes(bytes(16))
    with h5py.File(tmp_path / "tf_model.h5", "w") as file:
        file.create_dataset("a/b/bias:0", (4,), "float32", external=[(tmp_path / "private", 0, 16)])
    with pytest.raises(UserError, match="from another file"):
        PublishedModel.open(tmp_path).tensors()


def test_every_tensor_must_be_taken_or_ignored(tmp_path):
    write(tmp_path, "safetensors", dict.fromkeys(["a", "ab", "b", "LayerNorm.gamma"], torch.ones(1)))
    tensors = PublishedModel.open(tmp_path).tensors()
    assert "b" in tensors and "c" not in tensors
    with pytest.raises(UserError, match=r"model\.safetensors of .* has no tensor c,"):
        tensors.take("c")
    tensors.take("LayerNorm.weight")
    tensors.ignore("a", "c.*")
    with pytest.raises(UserError, match=r"no place for: ab, b\."):
        tensors.finish()
    tensors.ignore("a?b")
    tensors.finish()


@pytest.mark.parametrize("kind", ["zip", "legacy", "bare"])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, kind):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return exec, (f"open({str(marker)!r}, 'w').close()",)

    if kind == "bare":
        (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    else:
        write(tmp_path, kind, {"table": torch.ones(2), "payload": Payload()})
    with pytest.raises(UserError, match=r"refused: it asks for \w+\.exec"):
        PublishedModel.open(tmp_path).tensors()
    assert not marker.exists()
    pickle.loads(pickle.dumps(Payload()))
    assert marker.exists()


@pytest.mark.parametrize(
    "view", [(1, (4,), (1,)), (0, (2, 2), (3, 1)), (3, (2,), (-1,)), (-1, (1,), (1,)), (0, (2**40,), (0,))]
)
def test_a_tensor_cannot_reach_outside_its_storage(tmp_path, view):
    class Forged:
        def __reduce__(self):
            rebuild, (storage, _, _, _, *rest) = torch.ones(4).__reduce_ex__(2)
            return rebuild, (storage, *view, *rest)

    write(tmp_path, "zip", {"table": Forged()})
    with pytest.raises(UserError, match="table reaches outside"):
        PublishedModel.open(tmp_path).tensors().take("table")


@pytest.mark.parametrize("kind", ["safetensors", "zip", "legacy", "h5"])
def test_truncated_files_and_lfs_pointers_are_named(tmp_path, kind):
    path = write(tmp_path, kind, state())
    content = path.read_bytes()
    for length in (0, 5, len(content) // 3, len(content) - 30):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=f"{path.name} is damaged or cut short"):
            PublishedModel.open(tmp_path).tensors()
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 242065649\n")
    with pytest.raises(UserError, match=f"{path.name} is a Git LFS pointer.*git lfs pull"):
        PublishedModel.open(tmp_path).tensors()


def test_other_things_than_a_model_are_named(tmp_path):
    with pytest.raises(UserError, match=r"none of model\.safetensors, pytorch_model\.bin, tf_model\.h5"):
        PublishedModel.open(tmp_path).tensors()
    path = write(tmp_path, "zip", {"epoch": 3, "model": state()})
    with pytest.raises(UserError, match="not a model's state_dict"):
        PublishedModel.open(tmp_path).tensors()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(UserError, match=r"data\.pkl"):
        PublishedModel.open(tmp_path).tensors()
    with pytest.raises(UserError, match="is a file"):
        PublishedModel.open(path)
    for name in (tmp_path / "gone", "./gone", "a/b/c", ""):
        with pytest.raises(UserError, match="There is no folder"):
            PublishedModel.open(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config(tmp_path, encoding):
    with pytest.raises(UserError, match=r"has no config\.json"):
        PublishedModel.open(tmp_path).json("config.json")
    for text, complaint in [('{\n"a": 1 "b"}', "not valid JSON.*line 2"), ("[1]", "one JSON object")]:
        (tmp_path / "config.json").write_text(text, encoding)
        with pytest.raises(UserError, match=complaint):
            PublishedModel.open(tmp_path).json("config.json")
    (tmp_path / "config.json").write_text('{"label": "größer"}\r\n', encoding)
    checkpoint = PublishedModel.open(str(tmp_path))
    assert (checkpoint.config, checkpoint.revision) == ({"label": "größer"}, None)


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    """Points the hub's client at a loopback port, with an empty cache and no pauses between its retries."""

    def point(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return point


def test_an_unreachable_hub_is_named(hub_at):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub_at(closed.getsockname()[1])
        with pytest.raises(UserError, match=r"config\.json of some/model could not be downloaded.*refused"):
            PublishedModel.open("some/model")


@pytest.mark.parametrize("mirror", [False, True])
def test_the_hub_is_asked_only_for_what_is_needed_and_at_one_commit(hub_at, tmp_path, mirror):
    files = {"config.json": b'{"a": 1}', "pytorch_model.bin": write(tmp_path, "zip", state()).read_bytes()}
    files["tf_model.h5"] = b"unneeded"
    fetched = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            found = self.path.startswith("/some/model/") and name in files
            self.send_response(200 if found else 403 if name == "vocab.txt" else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(name.encode()).hexdigest())
            self.send_header("Content-Length", len(files[name]) if found else 0)
            if not found and not mirror and name != "vocab.txt":
                self.send_header("X-Error-Code", "RepoNotFound" if name in files else "EntryNotFound")
            self.end_headers()
            return files[name] if found else b""

        def do_GET(self):
            fetched.append(self.path.removeprefix("/some/model/resolve/"))
            self.wfile.write(self.do_HEAD())

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        checkpoint = PublishedModel.open("some/model")
        assert (checkpoint.name, checkpoint.revision, checkpoint.config) == ("some/model", COMMIT, {"a": 1})
        assert checkpoint.tensors().take("scalar") == 1
        assert fetched == ["main/config.json", f"{COMMIT}/pytorch_model.bin"]
        assert checkpoint.optional_file("spiece.model") is None
        with pytest.raises(UserError, match=r"some/model has no spiece\.model"):
            checkpoint.file("spiece.model")
        with pytest.raises(UserError, match=r"vocab\.txt of some/model could not be downloaded.*403"):
            checkpoint.optional_file("vocab.txt")
        with pytest.raises(UserError, match="some/typo is neither a folder nor"):
            PublishedModel.open("some/typo")
        server.shutdown()
