"""What a server and its clients share: how directions are told and remembered, and outputs joined."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer import artifacts
from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Directions, LanguageRequest
from keras_transformer.languages.tags import Languages

# The name of the signature, of its one output, and of the entry in our server's metadata. TF Serving's own
# metadata holds nothing but signatures. This one takes a `text` that it ignores, since REST and batching need
# an input with rows.
DIRECTIONS = "directions"

# A version's number usually stands for one model, but a server may be restarted with another under it.
_TRUSTED_SECONDS = 10.0

ExpectedDirection = tuple[
    str, Languages | None
]  # the tag that a row is sent with, and the direction that it must give


class DirectionsChanged(UserError):
    """Rows were answered by a version that does not read them as they were meant."""


def joined(parts: list[artifacts.Arrays]) -> artifacts.Arrays:
    """The outputs of several runs. Confidences and alignments differ in width, and are padded with -1."""

    def widened(arrays: list[np.ndarray]) -> list[np.ndarray]:
        widest = np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
        gaps = ([(0, 0), *((0, gap) for gap in widest - array.shape[1:])] for array in arrays)
        return [
            np.pad(a, gap, constant_values=-1) if np.any(gap) else a
            for a, gap in zip(arrays, gaps, strict=True)
        ]

    return {name: np.concatenate(widened([part[name] for part in parts])) for name in parts[0]}


def summary(directions: Directions) -> dict[str, Any]:
    """For people and other programs. Pairs are grouped, since 200 languages make 40,000 of them."""
    groups = [(list(group.sources), list(group.targets)) for group in directions.groups]
    if directions.languages and not groups:
        groups = [([directions.languages[0]], [directions.languages[1]])]
    return {
        "default": list(directions.languages) if directions.languages else None,
        "reads_tags": bool(directions.groups),
        "groups": [{"sources": sources, "targets": targets} for sources, targets in groups],
    }


def from_summary(told: Mapping[str, Any]) -> Directions:
    """Only an export without the signature is known by its summary, and that has one direction at most."""
    return Directions(tuple(told["default"]) if told.get("default") else None)


def as_answer(directions: Directions) -> bytes:
    """The signature's output for each row."""
    told = {**summary(directions), "record": directions.as_record()}
    return json.dumps(told, separators=(",", ":")).encode()


def from_answer(answer: bytes) -> Directions:
    try:
        return Directions.from_record(json.loads(answer)["record"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The served model's directions cannot be read ({error!r:.100}). Upgrade keras_transformer."
        ) from None


def stored_directions(folder: Path) -> Directions | None:
    """Those in the manifest of a model folder or an exported version. None if no manifest tells them."""
    try:
        extra = folder / "assets.extra"
        manifest = json.loads(((extra if extra.is_dir() else folder) / artifacts.MANIFEST).read_bytes())
        model = manifest.get("model", manifest)
        if model["format"] != artifacts.MODEL_FORMAT.name:
            return None
        return Directions.from_record(artifacts.MODEL_FORMAT.upgrade(model, folder))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None  # a server takes any SavedModel, with any files beside it


class ServedDirections:
    """The directions of each version that has answered a client. Threads may share it.

    `fetch` asks the server about a version, or with None about the one that would answer now. It returns
    that version's number and its directions.
    """

    def __init__(self, fetch: Callable[[int | None], tuple[int, Directions]]) -> None:
        self._fetch = fetch
        self._known: dict[int | None, tuple[float, Directions]] = {}  # with the time at which each was told
        self._latest: int | None = None

    def at_hand(self) -> Directions | None:
        """Those of the version that answered last, if the server need not be asked for them."""
        return self._remembered(self._latest)

    def current(self) -> Directions:
        return self.at_hand() or self.refresh()

    def refresh(self) -> Directions:
        self._latest, directions = self._ask(None)
        return directions

    def answered(self, version: int, promises: Collection[ExpectedDirection]) -> None:
        """Note that `version` has answered some rows, and raise unless it keeps their `promises`."""
        self._latest = version
        if promises:
            directions = self._remembered(version) or self._ask(version)[1]
            if not all(_keeps(directions, *promise) for promise in promises):
                raise DirectionsChanged(
                    f"The server has changed to version {version}, which has other directions "
                    f"({str(directions) or 'not recorded'}). Try again, or ask for one version."
                )

    def _remembered(self, version: int | None) -> Directions | None:
        told, directions = self._known.get(version, (0.0, None))
        return directions if time.monotonic() - told < _TRUSTED_SECONDS else None

    def _ask(self, version: int | None) -> tuple[int, Directions]:
        version, directions = self._fetch(version)
        recent = {number: one for number, one in self._known.items() if self._remembered(number)}
        self._known = {**recent, version: (time.monotonic(), directions)}
        return version, directions


def _keeps(directions: Directions, tag: str, languages: Languages | None) -> bool:
    found = directions.find(LanguageRequest(*languages or ())) if directions.groups else directions.default
    return found is not None and (directions.tag(found), found.languages) == (tag, languages)
