"""`make gpu-test`, on logical CPUs."""

import re

from tests.support import ROOT, python

SCRIPT = ROOT / "pipelines/gpu_test.py"

# The script's processes import their parent's main file, so what this changes holds in all of them.
WRAPPER = """
import sys
sys.path.insert(0, {folder!r})
import gpu_test
from keras_transformer.data.batching import Batches
from keras_transformer.models.config import PRESETS
from keras_transformer.optimization.tensorflow_step import TensorFlowSteps

PRESETS["tiny"].update(num_layers=1, d_model=16, d_ff=32)
# Compiling would take most of the time.
TensorFlowSteps._uses_xla = lambda self: False
TensorFlowSteps._update_graph = lambda self, method, *_: method
{fault}
if __name__ == "__main__":
    gpu_test.main()
"""
SAME_SHARE_ON_EVERY_REPLICA = """
share = Batches.batch
Batches.batch = lambda self, number, part=0, parts=1: share(self, number, 0, parts)
"""
# The passing run starts its processes as a user's does. These two are forked before TensorFlow's first op,
# which saves importing it twice.
FORKED_PROCESSES = """
import multiprocessing
pools = [gpu_test.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for _ in range(2)]
for pool in pools:
    pool.submit(int).result()
gpu_test.ProcessPoolExecutor = lambda *_: pools.pop()
"""


def run(folder, *flags, fault="", status=0):
    (folder / "wrapper.py").write_text(WRAPPER.format(folder=str(SCRIPT.parent), fault=fault))
    return python(folder / "wrapper.py", "--logical-cpus", 2, *flags, status=status)


def test_it_passes_and_gives_each_number_of_devices_a_speed(tmp_path):
    printed = run(tmp_path, "--preset", "tiny", "--tokens", 128, "--steps", 2).stdout
    assert re.findall(r"^\| (\d) \| \S+ \| [\d,]+ \| [\d.]+ \|$", printed, re.MULTILINE) == ["1", "2"]
    assert printed.endswith("Passed.\n")


def test_it_fails_if_replicas_compute_another_update(tmp_path):
    done = run(tmp_path, "--steps", 0, fault=SAME_SHARE_ON_EVERY_REPLICA + FORKED_PROCESSES, status=1)
    assert re.findall("FAILED: (.*), the update differs", done.stderr) == ["On 2 devices"]


def test_it_fails_with_the_remedy_if_there_is_no_gpu():
    assert "tensorflow[and-cuda]" in python(SCRIPT, status=1, CUDA_VISIBLE_DEVICES=-1).stderr
