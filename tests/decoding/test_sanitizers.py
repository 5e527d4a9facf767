"""The kernels' tests and the conformance suite once more, under AddressSanitizer and UBSan."""

import platform
import re
import shutil
import subprocess

import pytest

from keras_transformer.engines.cpu.native import library
from tests.decoding.networks import INSTRUCTION_SETS
from tests.support import ROOT, python, unavailable

FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.mark.skipif(platform.system() != "Linux", reason="preloads GCC's libasan")
def test_no_test_makes_the_kernels_touch_memory_that_is_not_theirs(tmp_path):
    if not (shutil.which("gcc") and library.is_built()):
        unavailable("The sanitizers need GCC.")
    build = "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path
    python("setup.py", *build, cwd=ROOT, CC="gcc", CFLAGS=f"{FLAGS} -fno-wrapv", LDFLAGS=FLAGS)
    [built] = tmp_path.rglob("_kernels*.so")
    assert b"__asan_report" in built.read_bytes()
    # The sanitizer must find C++'s exceptions as it starts, or the first that a library throws would abort.
    preloaded = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    tests = "tests/decoding/test_native.py", "tests/decoding/test_conformance.py"
    # The kernels' own tests cover every instruction set. All share one source, so one does for conformance.
    chosen = f"(test_native and not other_threads) or (test_conformance and {INSTRUCTION_SETS[0]})"
    options = "-q", "--capture=sys", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests", "-k", chosen
    done = python(
        *("-m", "tests.decoding.with_kernels", built, *tests, *options),
        cwd=ROOT,
        LD_PRELOAD=" ".join(preloaded),
        # Those checks would report on other libraries.
        ASAN_OPTIONS="detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
        PYTEST_XDIST_WORKER="",
    )
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100
