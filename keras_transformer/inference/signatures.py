"""The serving signatures, and the one codec between their arrays and our requests and results.

`SignatureEngine` makes an engine of whatever runs signatures: a graph, a SavedModel or a server.
`run_signature` goes the other way, so that any engine can be served. Strings are object arrays of bytes.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.errors import UserError
from keras_transformer.inference.options import (
    IMPOSSIBLE,
    MAX_ALIGNED_WORDS,
    MAX_BEAM_SIZE,
    MAX_TEXT_BYTES,
    RANGES,
    SamplingOptions,
    SearchOptions,
)
from keras_transformer.inference.requests import UNHURRIED, Engine, Request, RunOptions
from keras_transformer.inference.results import Hypothesis, PairScore, Translation, Word
from keras_transformer.languages.directions import Directions
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.protection import Rules

Run = Callable[[str, Arrays, RunOptions], Arrays]  # From a signature's name and its inputs to its outputs.

# Each signature's inputs. REST clients must send them all, so a released signature never gains one.
SIGNATURES = {
    "serving_default": ("text",),
    "beam_search": (
        *("text", "beam_size", "max_length", "no_repeat_ngram", "length_penalty"),
        *("split", "target_prefix", "glossary"),
    ),
    "sample": ("text", "temperature", "top_k", "top_p", "seed"),
    "score": ("text", "target"),
    "with_examples": ("text", "examples"),
}
INPUT_TYPES = {
    **dict.fromkeys(("text", "target", "target_prefix", "glossary", "examples"), "string"),
    **{name: "int32" if isinstance(low, int) else "float32" for name, (low, _) in RANGES.items()},
    "split": "bool",
}
UNSET = {"string": b"", "int32": -1, "float32": -1.0, "bool": False}  # These ask for an input's default.
# `protect` has no input, so it travels as a line of `glossary` that has no source term.
PROTECT_LINES = {True: "\tprotect=on", False: "\tprotect=off"}
# In `beam_search` the examples do too, each after this. Exports of earlier releases ignore such lines.
EXAMPLE_LINE = "\texample\t"

# Each output's type, and its shape after the batch. A size of -1 varies, and such rows are padded with -1.
_BEST_ONLY = {"translation": ("string",), "score": ("float32",), "truncated": ("bool",)}
OUTPUTS: dict[str, Mapping[str, tuple]] = {
    "serving_default": _BEST_ONLY,
    "beam_search": {
        "translations": ("string", MAX_BEAM_SIZE),
        "scores": ("float32", MAX_BEAM_SIZE),
        "count": ("int32",),
        "truncated": ("bool",),
        "alignments": ("int32", -1, 4),
        "confidences": ("float32", -1),
    },
    "sample": _BEST_ONLY,
    "with_examples": _BEST_ONLY,
    "score": {"log_probability": ("float32",), "length": ("int32",), "truncated": ("bool",)},
}

# TF Serving's metadata holds nothing but signatures, so another one tells the model's directions, in one
# output of the same name. It takes a `text` that it ignores, since REST and batching need an input with rows.
DIRECTIONS = "directions"


@dataclass(frozen=True)
class SignatureEngine:
    """An `Engine` that sends its requests to the signatures of a model with these `directions`."""

    run: Run
    directions: Directions
    rules: Rules | None = None
    takes_examples: bool = True  # Exports of earlier releases lack `with_examples`, and get no examples.

    def translate(self, requests: Sequence[Request], run: RunOptions = UNHURRIED) -> list[Translation]:
        if requests[0].options.sampling:
            signature = "sample"
        elif any(one.options != SearchOptions() or one.glossary or one.target_prefix for one in requests):
            signature = "beam_search"
        elif self.takes_examples and any(one.examples for one in requests):
            signature = "with_examples"
        else:
            signature = "serving_default"  # It is the fastest, since it has no constraints or alignments.
        n_best, align = (
            max(one.options.n_best for one in requests),
            any(one.options.align for one in requests),
        )
        rows = self._rows(
            signature, list(map(self._inputs, requests)), replace(run, n_best=n_best, align=align)
        )
        if signature == "beam_search":
            return list(map(self._ranked, requests, rows))
        best = [Hypothesis(row["translation"].decode(), row["score"]) for row in rows]
        return [
            Translation(one.text, one.score, row["truncated"], (one,))
            for one, row in zip(best, rows, strict=True)
        ]

    def score(
        self, requests: Sequence[Request], targets: Sequence[str], run: RunOptions = UNHURRIED
    ) -> list[PairScore]:
        inputs = [
            self._inputs(one) | {"target": target} for one, target in zip(requests, targets, strict=True)
        ]
        return [
            PairScore(row["log_probability"], row["length"], row["truncated"])
            for row in self._rows("score", inputs, run)
        ]

    def _inputs(self, request: Request) -> dict[str, Any]:
        options = request.options
        lines = [] if options.protect is None else [PROTECT_LINES[options.protect]]
        lines += map("\t".join, request.glossary.terms)
        glossary = "".join(line + "\n" for line in lines)
        examples = request.examples if self.takes_examples else ()
        return {
            **vars(options.sampling or options),
            "text": self.directions.tag(request.direction) + request.text,
            "target_prefix": request.target_prefix,
            "glossary": glossary + example_lines(examples, EXAMPLE_LINE, len(glossary.encode())),
            "examples": example_lines(examples),
        }

    def _rows(self, signature: str, inputs: list[dict[str, Any]], run: RunOptions) -> list[dict[str, Any]]:
        columns = {
            name: _column([row[name] for row in inputs], INPUT_TYPES[name]) for name in SIGNATURES[signature]
        }
        outputs = self.run(signature, columns, run)
        rows = zip(*(column.tolist() for column in outputs.values()), strict=True)
        return [dict(zip(outputs, row, strict=True)) for row in rows]

    def _ranked(self, request: Request, row: dict[str, Any]) -> Translation:
        """One row of the outputs of `beam_search`."""
        count = min(row["count"], request.options.n_best)
        ranked = tuple(Hypothesis(row["translations"][k].decode(), row["scores"][k]) for k in range(count))
        padded = zip(row["alignments"], row["confidences"], strict=True) if request.options.align else ()
        shift = request.start - len(self.directions.tag(request.direction))
        words = tuple(
            Word(start, end, source_start + shift, source_end + shift, confidence)
            for (start, end, source_start, source_end), confidence in padded
            if confidence >= 0
        )
        return Translation(ranked[0].text, ranked[0].score, row["truncated"], ranked, words)


def example_lines(examples: Sequence[tuple[str, str]], lead: str = "", used_bytes: int = 0) -> str:
    """A line for each example that fits into an input, of which `used_bytes` are taken."""
    lines = []
    for pair in examples:
        line = lead + "\t".join(side.replace("\t", " ").replace("\n", " ") for side in pair) + "\n"
        if used_bytes + (size := len(line.encode())) <= MAX_TEXT_BYTES:
            lines.append(line)
            used_bytes += size
    return "".join(lines)


def read_examples(text: str, lead: str = "") -> tuple[tuple[str, str], ...]:
    """The examples in those lines that begin with `lead`."""
    lines = (line.removeprefix(lead).split("\t") for line in text.split("\n") if line.startswith(lead))
    return tuple((sides[0], sides[1]) for sides in lines if len(sides) > 1)


def run_signature(engine: Engine, signature: str, inputs: Arrays, run: RunOptions = UNHURRIED) -> Arrays:
    """The outputs that the SavedModel would give. A batch mixes clients' rows, so no row may fail it."""
    count = inputs["text"].size
    if signature == DIRECTIONS:
        return {DIRECTIONS: np.array([directions_answer(engine.directions)] * count, object)}
    # TF Serving does not check shapes, so an input may come with any rank and any number of values.
    rows: list[dict[str, Any]] = [{name: UNSET[INPUT_TYPES[name]] for name in inputs} for _ in range(count)]
    for name, column in inputs.items():
        for row, value in zip(rows, column.ravel().tolist(), strict=False):
            row[name] = value
    too_long = [
        any(isinstance(one, bytes) and len(one) > MAX_TEXT_BYTES for one in row.values()) for row in rows
    ]
    read = [_request(signature, row, engine.directions, run) for row in rows]
    refused = np.array([request is None for request in read], bool)
    requests = [request or Request("", engine.directions.default) for request in read]

    if signature == "score":
        scores = engine.score(requests, [_text(row["target"]) for row in rows], run)
        outputs = {
            name: _column([getattr(one, name) for one in scores], kind)
            for name, (kind,) in OUTPUTS["score"].items()
        }
        outputs["log_probability"][refused] = IMPOSSIBLE
    else:
        outputs = _translation_outputs(engine.translate(requests, run))
        outputs["scores"][refused] = IMPOSSIBLE
        outputs |= {"translation": outputs["translations"][:, 0], "score": outputs["scores"][:, 0]}
    outputs["truncated"] |= refused | np.array(too_long, bool)
    return {name: outputs[name] for name in OUTPUTS[signature]}


def _request(signature: str, row: dict[str, Any], directions: Directions, run: RunOptions) -> Request | None:
    """None if the row's tag names a direction that the model lacks."""
    given = _text(row["text"])
    direction, text = directions.read(given)
    if direction is None:
        return None
    # A number out of range is clamped. A negative one, or NaN, asks for the default.
    numbers: dict[str, Any] = {
        name: min(max(value, RANGES[name][0]), RANGES[name][1])
        for name, value in row.items()
        if name in RANGES and value >= 0
    }
    request = Request(text, direction, start=len(given) - len(text))
    if signature == "sample":
        return request._replace(options=SearchOptions(sampling=SamplingOptions(**numbers)))
    if signature == "with_examples":
        return request._replace(examples=read_examples(_text(row["examples"])))
    if signature != "beam_search":
        return request
    lines = _text(row["glossary"]).split("\n")
    asked = [protect for protect, line in PROTECT_LINES.items() if line in lines]
    options = SearchOptions(
        **numbers,
        n_best=min(run.n_best, numbers.get("beam_size", MAX_BEAM_SIZE)),
        split=row["split"],
        align=run.align,
        protect=all(asked) if asked else None,
    )
    glossary = Glossary(line.split("\t")[:2] for line in lines if "\t" in line)
    return request._replace(
        options=options,
        glossary=glossary,
        target_prefix=_text(row["target_prefix"]),
        examples=read_examples("\n".join(lines), EXAMPLE_LINE),
    )


def _translation_outputs(found: list[Translation]) -> Arrays:
    """The outputs of `beam_search`."""
    shape = len(found), MAX_BEAM_SIZE
    translations, scores = np.full(shape, b"", object), np.full(shape, IMPOSSIBLE, "float32")
    width = min(max((len(one.words) for one in found), default=0), MAX_ALIGNED_WORDS)
    words = np.full((len(found), width, 5), -1, "float32")
    for row, one in enumerate(found):
        for k, hypothesis in enumerate(one.alternatives):
            translations[row, k], scores[row, k] = hypothesis.text.encode(), hypothesis.score
        for index, word in enumerate(one.words[:width]):
            words[row, index] = word.start, word.end, word.source_start, word.source_end, word.confidence
    return {
        "translations": translations,
        "scores": scores,
        "count": _column([len(one.alternatives) for one in found], "int32"),
        "truncated": _column([one.truncated for one in found], "bool"),
        "alignments": words[:, :, :4].astype("int32"),
        "confidences": words[:, :, 4],
    }


def _column(values: list[Any], kind: str) -> np.ndarray:
    if kind == "string":
        return np.array([text.encode() for text in values], object)
    return np.array([UNSET[kind] if value is None else value for value in values], kind)


def _text(value: bytes) -> str:
    """A string input within its limit. Bytes that are not UTF-8 become U+FFFD."""
    return value[:MAX_TEXT_BYTES].decode(errors="replace")


def joined(parts: list[Arrays]) -> Arrays:
    """The outputs of several runs. Confidences and alignments differ in width, and are padded with -1."""

    def widened(arrays: list[np.ndarray]) -> list[np.ndarray]:
        widest = np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
        gaps = ([(0, 0), *((0, gap) for gap in widest - array.shape[1:])] for array in arrays)
        return [
            np.pad(array, gap, constant_values=-1) if np.any(gap) else array
            for array, gap in zip(arrays, gaps, strict=True)
        ]

    return {name: np.concatenate(widened([part[name] for part in parts])) for name in parts[0]}


def directions_answer(directions: Directions) -> bytes:
    """The output of the `directions` signature, for each row."""
    told = {**directions.summary(), "record": directions.as_record()}
    return json.dumps(told, separators=(",", ":")).encode()


def read_directions_answer(answer: bytes) -> Directions:
    try:
        found = Directions.from_record(json.loads(answer)["record"])
        # An export of T5 in format version 2 tells no default. As in its folder, the first becomes that.
        return (
            replace(found, languages=found.pairs()[0]) if found.has_choice and not found.languages else found
        )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The served model's directions cannot be read ({error!r:.100}). Upgrade keras_transformer."
        ) from None
