"""An export is the same whatever the machine that writes it: its GPU, cores, kernels and settings."""

import hashlib

import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__

from tests.support import python

EXPORT = """
import sys
import tensorflow as tf
from keras_transformer import Translator

def with_gpu(real, gpu):
    return lambda device_type=None: real(device_type) + ([gpu] if device_type in (None, "GPU") else [])

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
model, base_path, device = sys.argv[1:]
if device != "CPU:0":  # the second CPU stands in for the GPU that would hold the weights
    for name, kind in ("logical", tf.config.LogicalDevice), ("physical", tf.config.PhysicalDevice):
        function = f"list_{name}_devices"
        setattr(tf.config, function, with_gpu(getattr(tf.config, function), kind("/device:GPU:0", "GPU")))
    tf.config.threading.set_intra_op_parallelism_threads(3)
    tf.config.threading.set_inter_op_parallelism_threads(5)
    tf.config.optimizer.set_experimental_options({"constant_folding": False})
with tf.device(device):
    translator = Translator.load(model, engine="tensorflow")
translator.export(base_path)
"""

# Stops the command where it first needs a framework, which has then not yet looked for devices.
VISIBLE_TO_THE_COMMAND = """
import os
from keras_transformer.cli import export, main

def report():
    print(os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("JAX_PLATFORMS"))
    raise SystemExit

export.import_frameworks = report
main.main()
"""


def digests(version):
    files = (path for path in version.rglob("*") if path.is_file())
    found = {str(path.relative_to(version)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    del found["fingerprint.pb"]  # hashes of the other files, and an id that is random for each export
    return found


def test_translator_export_writes_the_same_bytes(trained, tmp_path):
    older_cpu = {"ONEDNN_MAX_CPU_ISA": "AVX2", "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__)}
    python("-c", EXPORT, trained / "model", tmp_path / "without", "CPU:0", TF_ENABLE_ONEDNN_OPTS=1)
    python("-c", EXPORT, trained / "model", tmp_path / "with", "CPU:1", TF_ENABLE_ONEDNN_OPTS=0, **older_cpu)
    found, wanted = digests(tmp_path / "with/1"), digests(tmp_path / "without/1")
    assert "saved_model.pb" in found
    assert found == wanted


@pytest.mark.parametrize(
    "flags", [["--format", "savedmodel"], ["--format", "ctranslate2"]], ids=lambda flags: flags[-1]
)
def test_the_command_works_on_the_cpu(flags, trained, tmp_path):
    words = "export", trained / "model", tmp_path, *flags
    assert python("-c", VISIBLE_TO_THE_COMMAND, *words, CUDA_VISIBLE_DEVICES=0).stdout == "-1 cpu\n"
