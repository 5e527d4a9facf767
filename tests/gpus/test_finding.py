"""Finding a GPU: TensorFlow's own check of the CUDA libraries, run on empty ones laid out as pip does."""

import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from keras_transformer import runtime
from tests.support import python, unavailable

# The libraries that the check opens, under the folders of their wheels.
LIBRARIES = [
    "cuda_runtime/lib/libcudart.so.12",
    "cublas/lib/libcublas.so.12",
    "cublas/lib/libcublasLt.so.12",
    "cufft/lib/libcufft.so.11",
    "cusolver/lib/libcusolver.so.11",
    "cusparse/lib/libcusparse.so.12",
    "cudnn/lib/libcudnn.so.9",
]
FRAMEWORK = "libtensorflow_framework.so.2"
SETTINGS = ["TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE"]
FRACTIONS = ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"]

# Without a driver TensorFlow never gets to its check, so call that directly. An absl::Status of 1 is OK.
CHECK = """
import ctypes, sys
sys.path.append(sys.argv[1])
framework = ctypes.CDLL(sys.argv[2])
exec(sys.argv[3])
status = ctypes.c_size_t()
framework._ZN3tsl8internal9DsoLoader22TryDlopenCUDALibrariesEv(ctypes.byref(status))
print(status.value == 1)
"""


def write_library(path):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("TensorFlow's CUDA wheel is for x86-64 Linux")
    if not shutil.which("cc"):
        unavailable("needs a C compiler")
    path.parent.mkdir(parents=True, exist_ok=True)
    words = "cc", "-shared", "-x", "c", "/dev/null", f"-Wl,-soname,{path.name}", "-o", path
    subprocess.run(words, check=True)


@pytest.fixture(autouse=True)
def nothing_chosen(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "JAX_PLATFORMS", *SETTINGS, *FRACTIONS):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """TensorFlow's search paths are relative to its library, so a link to it leads them to this folder."""
    if any(Path(one, "nvidia/cusolver").exists() for one in sys.path):
        pytest.skip("the real CUDA wheels would be found first; run `make gpu-test`")
    folder = tmp_path_factory.mktemp("site")
    for name in LIBRARIES:
        write_library(folder / "nvidia" / name)
    (folder / "tensorflow").mkdir()
    (folder / "tensorflow" / FRAMEWORK).symlink_to(Path(find_spec("tensorflow").origin).with_name(FRAMEWORK))
    return folder


def passes_the_check(site, program, **env):
    done = python("-c", CHECK, site, site / "tensorflow" / FRAMEWORK, program, fresh=True, **env)
    return {"True\n": True, "False\n": False}[done.stdout]


def test_the_wheels_alone_fail_the_check_and_pass_it_with_our_package(site):
    assert not passes_the_check(site, "")  # once this fails, `_load_cusolver` can go
    light = "assert not {'keras', 'tensorflow', 'jax', 'numpy'} & set(sys.modules)"
    assert passes_the_check(site, f"import keras_transformer; {light}")


def test_the_frameworks_may_be_imported_first(site):
    program = """
import tensorflow, tensorflow_text, keras
from tensorflow.python.eager.context import context
assert context()._physical_devices is None  # listing them would have run the check, which is run only once
import keras_transformer
"""
    assert passes_the_check(site, program)


def test_nothing_is_loaded_for_hidden_gpus_or_over_the_users_own_cuda(site, tmp_path):
    program = "import keras_transformer; assert 'cusolver' not in open('/proc/self/maps').read()"
    assert not passes_the_check(site, program, CUDA_VISIBLE_DEVICES="")
    write_library(tmp_path / "libcusolver.so.11")
    assert passes_the_check(site, program, LD_LIBRARY_PATH=tmp_path)


def test_a_broken_library_does_not_stop_the_import(tmp_path):
    (tmp_path / "nvidia/cusolver/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cusolver/lib/libcusolver.so.11").write_text("cut short")
    assert python("-c", "import keras_transformer", cwd=tmp_path, fresh=True).stderr == ""


@pytest.mark.parametrize(
    ("chosen", "wanted"),
    [
        ({}, "true false"),
        (dict(zip(SETTINGS, ("false", "true"), strict=True)), "false true"),
        *(({name: "0.5"}, "true None") for name in FRACTIONS),
    ],
)
def test_memory_grows_on_demand_unless_the_user_chose_otherwise(chosen, wanted):
    program = f"import os, keras_transformer; print(*map(os.getenv, {SETTINGS}))"
    assert python("-c", program, fresh=True, **chosen).stdout.strip() == wanted


def test_a_driver_is_known_by_its_library(tmp_path):
    write_library(tmp_path / "libcuda.so.1")
    program = "from keras_transformer import runtime; print(runtime._has_driver())"
    assert python("-c", program, LD_LIBRARY_PATH=tmp_path).stdout == "True\n"


@pytest.mark.parametrize(("backend", "remedy"), [("tensorflow", "[and-cuda]"), ("jax", "jax[cuda12]")])
def test_the_warning_is_only_for_a_driver_whose_gpu_goes_unseen(backend, remedy, monkeypatch):
    def warning(driver=True, seen=False):
        config = SimpleNamespace(list_physical_devices=lambda kind: [kind] if seen else [])
        frameworks = {
            "keras": SimpleNamespace(backend=SimpleNamespace(backend=lambda: backend)),
            "tensorflow": SimpleNamespace(config=config),
            "jax": SimpleNamespace(default_backend=lambda: "gpu" if seen else "cpu"),
        }
        for name in ("keras", backend):
            monkeypatch.setitem(sys.modules, name, frameworks[name])
        monkeypatch.setattr(runtime, "_has_driver", lambda: driver)
        return runtime.unseen_gpu_warning()

    assert remedy in warning()
    assert warning(seen=True) is warning(driver=False) is None
    for visible, warns in ("", False), ("-1", False), ("1", True):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert bool(warning()) == warns


@pytest.mark.parametrize(("capability", "warns"), [((8, 9), False), ((9, 0), False), ((12, 0), True)])
def test_a_gpu_that_is_newer_than_tensorflows_kernels_is_named_with_jax(capability, warns, monkeypatch):
    details = {"device_name": "RTX", "compute_capability": capability}
    config = SimpleNamespace(
        get_visible_devices=lambda kind: [kind],
        experimental=SimpleNamespace(get_device_details=lambda _: details),
    )
    build = SimpleNamespace(get_build_info=lambda: {"cuda_compute_capabilities": ["sm_89", "compute_90"]})
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(config=config, sysconfig=build))
    monkeypatch.setitem(
        sys.modules, "keras", SimpleNamespace(backend=SimpleNamespace(backend=lambda: "tensorflow"))
    )
    monkeypatch.setattr(runtime, "_has_driver", lambda: True)
    warning = runtime.too_new_gpu_warning() or ""
    assert bool(warning) == ("RTX has compute capability 12.0" in warning) == ("jax" in warning) == warns
