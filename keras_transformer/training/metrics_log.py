"""A run's figures, as `metrics.jsonl`, TensorBoard's events and a picture."""

import errno
import html
import json
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tensorboard.compat import tf  # TensorFlow if it is installed, else TensorBoard's stand-in for it
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from keras_transformer import atomic
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.keeper import Result, Samples
from keras_transformer.visualization.curves import learning_curves


class MetricsLog:
    """Writes each figure to all three."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        """Go on after `step`. What a killed run wrote about later steps is dropped: they will run again."""
        self._folder = folder
        self._rows: list[dict[str, Any]] = []
        for line in folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # as for a line that the kill cut short
                if (row := json.loads(line))["step"] <= step and "averaged" not in row:
                    self._rows.append(row)
        atomic.write_bytes(folder.metrics, b"".join(map(_line, self._rows)))
        with _full_disk_as_os_error():
            self._events = EventFileWriter(str(folder.tensorboard))
        # A session's start makes TensorBoard drop what it has from that step on.
        self._event(step + 1, session_log=SessionLog(status=SessionLog.START))

    def close(self) -> None:
        with _full_disk_as_os_error():
            self._events.close()

    def training(self, step: int, **figures: float) -> None:
        self._append({"step": step, **figures})
        self._scalars(step, {f"training/{name}": value for name, value in figures.items()})

    def validation(self, result: Result, samples: Samples) -> None:
        if result["validation"]:
            self._append(result)
        kind = "averaged" if "averaged" in result else "validation"
        for name, scores in result["validation"].items():
            self._scalars(result["step"], {f"{kind} {measure}/{name}": v for measure, v in scores.items()})
        if samples:
            # TensorBoard renders Markdown and HTML, and users' text must stay text.
            lines = (f"source:      {a}\nreference:   {b}\ntranslation: {c}" for a, b, c in samples)
            text = "<pre>" + html.escape("\n\n".join(lines)) + "</pre>"
            self._event(result["step"], summary=text_pb(f"{kind} samples", text))
        with warnings.catch_warnings(action="ignore"):  # the font may lack a letter of a corpus's name
            atomic.write_bytes(self._folder.curves, learning_curves(self._rows))

    def _append(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        with self._folder.metrics.open("ab") as file:
            file.write(_line(row))

    def _scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._event(step, summary=Summary(value=scalars))

    def _event(self, step: int, **content: Any) -> None:
        with _full_disk_as_os_error():
            self._events.add_event(Event(wall_time=time.time(), step=step, **content))
            self._events.flush()


@contextmanager
def _full_disk_as_os_error() -> Iterator[None]:
    """TensorBoard writes through TensorFlow, which reports a full disk as it does a device out of memory."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error


def _line(row: dict[str, Any]) -> bytes:
    return (json.dumps(row) + "\n").encode()
