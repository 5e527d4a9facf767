"""Runs an export in the program of loader.cc, with the flags and variables of serving/Dockerfile.

    python -m tests.server.loader VERSION_FOLDER [--tensorflow_...=VALUE]...

As a command, it calls every signature of a translator's export, and then checks that a deadline stops a run.
"""

import math
import os
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest
from grpc import StatusCode

from keras_transformer.inference.signatures import DIRECTIONS, SIGNATURES
from keras_transformer.protocol import messages
from tests.server.image import ENVIRONMENT, FLAGS, LOADER, SERVING
from tests.server.translations import columns

CODES = {code.value[0]: code for code in StatusCode}
SESSION_FLAGS = [
    flag.replace("/etc/tensorflow-serving", str(SERVING))
    for flag in FLAGS
    if flag.startswith("--tensorflow_")
]
TRANSLATOR_INPUTS = {**SIGNATURES, DIRECTIONS: ("text",)}


class Refused(Exception):
    """A load or a request failed, with the `code` that TF Serving would give."""

    def __init__(self, code, message):
        super().__init__(f"{code.name}: {message}")
        self.code = code


class Loader:
    """A loaded and warmed-up version. Leaving its `with` fails unless every signature has been called."""

    PATIENCE = 900  # seconds for one answer; reached only by a hang

    def __init__(self, version, *flags):
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = psutil.Popen(
            [LOADER, *SESSION_FLAGS, *flags, version],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={**os.environ, **ENVIRONMENT, "TF_CPP_MIN_LOG_LEVEL": "1"},
        )

    def __enter__(self):
        try:
            self.tensorflow_version = self._reply().decode()
        except BaseException:
            self._end()
            raise
        return self

    def __exit__(self, kind, _error, _traceback):
        log = self._end()
        if kind is None:
            assert self.process.returncode == 0, log[-2000:]
            # TensorFlow only logs an attribute that it does not know, and goes on without it.
            assert not [line for line in log.splitlines() if "NodeDef mentions attr" in line], log[-2000:]

    def predict(self, signature, inputs, timeout=0):
        tensors = {name: messages.to_tensor(values) for name, values in inputs.items()}
        request = messages.PredictRequest(model_spec={"signature_name": signature}, inputs=tensors)
        body = request.SerializeToString()
        self.process.stdin.write(b"%d %d\n%s" % (math.ceil(1000 * timeout), len(body), body))
        self.process.stdin.flush()
        outputs = messages.PredictResponse.FromString(self._reply()).outputs
        return {name: messages.parse_tensor(tensor) for name, tensor in outputs.items()}

    def cpu_seconds(self):
        times = self.process.cpu_times()
        return times.user + times.system

    def _reply(self):
        watchdog = threading.Timer(self.PATIENCE, self.process.kill)
        watchdog.start()
        try:
            header = self.process.stdout.readline()
        finally:
            watchdog.cancel()
        assert header, f"The program crashed or hung: {self._read_log()[-2000:]}"
        code, size = map(int, header.split())
        body = self.process.stdout.read(size)
        if CODES[code] != StatusCode.OK:
            raise Refused(CODES[code], body.decode(errors="replace"))
        return body

    def _read_log(self):
        self.log.seek(0)
        return self.log.read()

    def _end(self):
        with self.log:
            try:
                self.process.communicate(timeout=self.PATIENCE)
            finally:
                if self.process.returncode is None:
                    self.process.kill()
            return self._read_log()


def share_done_after_a_deadline(loader, signature, inputs):
    """The CPU time of a run whose deadline comes after a fifth of it, as a share of the whole run's."""
    started, used = time.monotonic(), loader.cpu_seconds()
    loader.predict(signature, inputs)
    seconds, whole = time.monotonic() - started, loader.cpu_seconds() - used
    with pytest.raises(Refused, match="DEADLINE_EXCEEDED"):
        loader.predict(signature, inputs, timeout=min(seconds, whole) / 5)
    return (loader.cpu_seconds() - used - whole) / whole


def assert_a_deadline_stops_the_search(loader):
    """A forced prefix makes one search long, whatever the weights, so the deadline falls inside its loop."""
    inputs = {
        **{name: values[:1].repeat(2) for name, values in columns(SIGNATURES["beam_search"]).items()},
        "beam_size": np.array([4, 4], "int32"),
        "max_length": np.array([500, 500], "int32"),
        "target_prefix": np.array([b"Sie hat " * 200] * 2, object),
        "glossary": np.array([b""] * 2, object),
    }
    share = share_done_after_a_deadline(loader, "beam_search", inputs)
    assert share < 0.7, f"A run that was a fifth done at its deadline went on to {share:.0%}."
    return share


if __name__ == "__main__":
    started = time.monotonic()
    with Loader(*sys.argv[1:]) as loader:
        print(f"Ready after {time.monotonic() - started:.1f} s, {loader.cpu_seconds():.1f} s of CPU time.")
        for signature, names in TRANSLATOR_INPUTS.items():
            outputs = loader.predict(signature, columns(names))
            print(signature, {name: values.ravel()[:2].tolist() for name, values in outputs.items()})
        print(
            f"A deadline after 20% of a run stopped it at {assert_a_deadline_stops_the_search(loader):.0%}."
        )
