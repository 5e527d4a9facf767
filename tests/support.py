"""What tests of several areas share."""

import atexit
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import fork_server

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the real corpora in ../shared/data")
IN_CI = os.environ.get("CI") == "true"

SMALL_MODEL = ["--preset", "tiny"] + [
    word
    for setting in ("num_layers=1", "d_model=16", "d_ff=32", "vocab_size=400", "tokens=256")
    for word in ("--set", setting)
]


def unavailable(reason):
    """Skips a test that lacks a program, a font or a download. CI must have them all, so there it fails."""
    (pytest.fail if IN_CI else pytest.skip)(reason)


def environment(**more):
    """A user's environment: the tests' own log setting must not hide what the product prints."""
    inherited = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    return {**inherited, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in more.items()}}


for _name in ("KERAS_TRANSFORMER_DATA", "TF_CONFIG"):  # a developer's own must not reach the tests
    os.environ.pop(_name, None)
# Container images often set this, and each program would then compile our package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
if _workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # or their threads would spin against each other
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(max(1, (os.cpu_count() or 1) // int(_workers))))
SERVER_ENVIRONMENT = environment(PYTHONPATH="")  # taken now, before any test can change it


@functools.cache
def forking_python():
    """The start of a command line that does what `python` does, without importing the frameworks anew."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    address = f"{folder}/socket"
    server = subprocess.Popen(
        [sys.executable, fork_server.__file__, "serve", address],
        env=SERVER_ENVIRONMENT,
        # Pipes, because Python sets up its streams by their kind, and the programs' will be pipes.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    atexit.register(server.communicate)  # closing its stdin stops it
    assert server.stdout.readline() == b"ready\n", server.stderr.read().decode()
    return sys.executable, "-I", "-S", fork_server.__file__, "run", address


def forking_program(script, folder):
    """Writes to `folder` a program with the name of the Python `script`, which runs it in a fork."""
    program = folder / script.name
    program.write_text(f'#!/bin/sh\nexec {shlex.join([*forking_python(), str(script)])} "$@"\n')
    program.chmod(0o755)


def python(*args, status=0, stdin="", cwd=None, fresh=False, **env):
    """Runs `python ARGS` to its end, and checks the exit status.

    It runs in a fork that has the frameworks loaded, unless it is given variables or `fork_server.can_fork`
    objects. Pass `fresh=True` to test anything else about start-up, such as that it prints nothing.
    """
    args = list(map(str, args))
    forks = not fresh and not env and fork_server.can_fork(args)
    done = subprocess.run(
        [*forking_python(), *args] if forks else [sys.executable, *args],
        input=stdin,
        capture_output=True,
        text=True,
        env=environment(**env),
        cwd=cwd,
        timeout=900,
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def command(*args, **options):
    done = python("-m", "keras_transformer", *args, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def start(*args, **env):
    """Starts `python ARGS` in a new interpreter, which unlike a fork has a hash seed of its own."""
    return subprocess.Popen(
        [sys.executable, *map(str, args)], stderr=subprocess.PIPE, text=True, env=environment(**env)
    )


def write_pairs(stem, pairs):
    """Writes `stem`.en and `stem`.de, and returns the arguments that name them."""
    paths = [stem.with_suffix(suffix) for suffix in (".en", ".de")]
    for path, side in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("".join(f"{line}\n" for line in side), encoding="utf-8")
    return ["--source", paths[0], "--target", paths[1]]


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()
