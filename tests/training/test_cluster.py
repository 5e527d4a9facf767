"""What `train` makes of GPUs. They are mocks."""

from types import SimpleNamespace

import pytest
import tensorflow as tf

from keras_transformer import runtime
from keras_transformer.errors import Adapted, UserError
from keras_transformer.training import sizing
from keras_transformer.training.cluster import Cluster
from tests.model.test_updates import worker_configs

KINDS = tf.distribute.experimental.CommunicationImplementation


def give_gpus(monkeypatch, names):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: names)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: names[:1])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda name: {"device_name": name})


def test_a_gpu_is_named(monkeypatch):
    give_gpus(monkeypatch, ["NVIDIA A100"])
    assert str(Cluster()) == "1 GPU (NVIDIA A100)"


@pytest.mark.parametrize(
    ("names", "nccl", "kind", "said"),
    [
        (["T4", "T4"], "", KINDS.NCCL, "4 GPUs of 2 workers (here 2 x T4)"),
        (["T4", "T4"], "0", KINDS.RING, "4 GPUs of 2 workers (here 2 x T4)"),
        ([], "", KINDS.AUTO, "4 CPUs of 2 workers"),
    ],
)
def test_workers_ask_for_nccl_only_with_gpus(monkeypatch, names, nccl, kind, said):
    monkeypatch.setenv("KERAS_TRANSFORMER_NCCL", nccl)
    asked = []

    def strategy(communication_options):
        asked.append(communication_options.implementation)
        return SimpleNamespace(extended=SimpleNamespace(should_checkpoint=True), num_replicas_in_sync=4)

    give_gpus(monkeypatch, names)
    monkeypatch.setenv("TF_CONFIG", worker_configs()[0])
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", strategy)
    assert (str(Cluster()), asked) == (said, [kind])


def test_one_machine_has_a_way_back_from_nccl_which_its_failure_names(monkeypatch):
    with pytest.raises(UserError, match="KERAS_TRANSFORMER_NCCL=0"), Cluster().explaining_failures():
        raise tf.errors.InternalError(None, None, "NCCL: unhandled system error")
    monkeypatch.setenv("KERAS_TRANSFORMER_NCCL", "0")
    with Cluster().scope():
        sums = tf.distribute.get_strategy().extended._cross_device_ops
    assert isinstance(sums, tf.distribute.ReductionToOneDevice)


def test_a_gpu_that_is_too_new_is_reported(monkeypatch):
    give_gpus(monkeypatch, ["RTX 5090"])
    monkeypatch.setattr(runtime, "too_new_gpu_warning", lambda: "It is too new.")
    with pytest.warns(Adapted, match="too new"):
        Cluster()


def test_an_unseen_gpu_is_reported_before_a_preset_is_chosen(train, corpus, monkeypatch):
    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(runtime, "unseen_gpu_warning", lambda: "No GPU is seen.")
    monkeypatch.setattr(sizing, "choose_settings", stop)
    with pytest.warns(Adapted, match="No GPU is seen"), pytest.raises(InterruptedError):
        train(*corpus, small=False)
