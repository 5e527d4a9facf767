"""A run's figures: `metrics.jsonl`, TensorBoard events and the learning-curve picture."""

import html
import json
import os
import time
import warnings
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from keras_transformer import atomic
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.validation import Result, Samples
from keras_transformer.visualization.curves import learning_curves


class Logbook:
    def __init__(self, folder: RunFolder, step: int) -> None:
        """Opens at `step`. What a lost run wrote about later steps is dropped, as they will be run again."""
        self._folder = folder
        self._rows = [row for row in self._read() if row["step"] <= step and "averaged" not in row]
        atomic.write_bytes(folder.metrics, b"".join(map(_line, self._rows)))
        folder.tensorboard.mkdir(exist_ok=True)
        self._events = folder.tensorboard / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._event(0, file_version="brain.Event:2")
        self._event(step + 1, session_log=SessionLog(status=SessionLog.START))  # tells TensorBoard the same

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
        with warnings.catch_warnings(action="ignore"):  # a name in a script that the font lacks
            atomic.write_bytes(self._folder.curves, learning_curves(self._rows))

    def _read(self) -> list[dict[str, Any]]:
        rows = []
        for line in self._folder.metrics.read_bytes().splitlines() if self._folder.metrics.exists() else ():
            try:
                row = json.loads(line)
            except ValueError:
                continue  # cut short by a kill
            if isinstance(row, dict) and "step" in row:
                rows.append(row)
        return rows

    def _append(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        with self._folder.metrics.open("ab") as file:
            file.write(_line(row))

    def _scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._event(step, summary=Summary(value=scalars))

    def _event(self, step: int, **content: Any) -> None:
        with self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


def _line(row: dict[str, Any]) -> bytes:
    return (json.dumps(row) + "\n").encode()
