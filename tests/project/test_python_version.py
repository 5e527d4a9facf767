"""The Makefile's choice of Python, among stand-ins that only report a version."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

STAND_IN = """#!/bin/sh
[ "$1" = -c ] || {{ echo "{version} ran $*"; exit 1; }}
exec {python} -S -c "import sys; sys.version_info = {version}; $2"
"""


@pytest.mark.parametrize(
    ("programs", "said"),
    [
        ({"python3": (3, 14)}, "needs Python 3.11 to 3.13"),
        ({"python3": (3, 10)}, "needs Python 3.11 to 3.13"),
        ({"python3": (3, 14), "python3.12": (3, 12)}, "(3, 12) ran -m venv"),
        ({"python3": (3, 13), "python3.12": (3, 12)}, "(3, 13) ran -m venv"),
        ({"python3": (3, 13), ".venv/bin/python": (3, 14)}, "Delete it"),
    ],
)
def test_make_installs_only_with_a_python_that_tensorflow_has_wheels_for(tmp_path, programs, said):
    for name, version in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(STAND_IN.format(python=sys.executable, version=version))
        (tmp_path / name).chmod(0o755)
    for name in ("setup.cfg", "constraints.txt"):
        (tmp_path / name).touch()
    words = shutil.which("make"), "-f", ROOT / "Makefile", "install"
    done = subprocess.run(words, cwd=tmp_path, env={"PATH": tmp_path}, capture_output=True, text=True)
    assert said in done.stdout + done.stderr
    assert (tmp_path / ".venv").exists() == (said == "Delete it")
