"""What tests of several areas share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the real corpora in ../shared/data")

SMALL_MODEL = ["--preset", "tiny"] + [
    word
    for setting in ("num_layers=1", "d_model=16", "d_ff=32", "vocab_size=400", "tokens=256")
    for word in ("--set", setting)
]


def environment(**more):
    """A user's environment: the tests' own log setting must not hide what the product prints."""
    inherited = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    return {**inherited, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in more.items()}}


def python(*args, status=0, stdin="", cwd=None, **env):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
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
