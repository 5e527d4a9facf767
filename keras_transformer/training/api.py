"""`train` for Python. Like the command, it gathers the inputs and the settings, and calls `run.train`."""

import signal
import time
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from keras_transformer.checks import as_path
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.errors import UserError
from keras_transformer.training import run
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.recipe import gather
from keras_transformer.training.synthesizer import Synthesizer
from keras_transformer.translator import Translator

Corpora = ParallelCorpus | Sequence[ParallelCorpus]
_Path = str | PathLike[str]


def train(
    corpus: Corpora,
    out: _Path,
    valid: Corpora | None = None,
    parent: _Path | None = None,
    *,
    weights: Sequence[float] | None = None,
    exclude: Sequence[_Path] = (),
    recipe: _Path | None = None,
    back_translate: _Path | Sequence[_Path] = (),
    reverse: _Path | None = None,
    teacher: _Path | None = None,
    monolingual: _Path | Sequence[_Path] = (),
    **settings: Any,
) -> Translator:
    """Train into the model folder `out`, and return its best model. The same call again resumes the run.

    Args:
        corpus: one corpus, or several to mix. Those in other languages make a model of several directions.
        out: the folder.
        valid: one validation set or several. By default, a slice of each corpus is held out.
        parent: a model folder to fine-tune.
        weights: each corpus's share of a batch.
        exclude: files whose pairs or lines are never trained on.
        recipe: a TOML file of settings, which `settings` override.
        back_translate: files of text in the target language, which become pairs.
        reverse: the model folder that translates those into the source language.
        teacher: a model folder whose translations replace the targets, as in the command `distill`.
        monolingual: files of further text in the source language, for the teacher.
        **settings: those of the command's `--set`, such as `preset`, `steps` or `both_ways`.
    """
    started = time.monotonic()
    corpora, validation = _as_corpora("corpus", corpus), [] if valid is None else _as_corpora("valid", valid)
    for name, model in {"parent": parent, "reverse": reverse, "teacher": teacher}.items():
        if not isinstance(model, str | PathLike | None):
            raise UserError(f"{name} is a {type(model).__name__}. Save it, and give the path of its folder.")
    inputs = Inputs(
        corpora,
        weights,
        validation,
        hold_out_of=[] if validation else corpora,
        exclude=_as_paths("exclude", exclude),
        parent=None if parent is None else as_path(parent),
        teacher=None if teacher is None else Synthesizer(as_path(teacher)),
        monolingual=_as_paths("monolingual", monolingual),
        reverse=None if reverse is None else Synthesizer(as_path(reverse)),
        back_translate=_as_paths("back_translate", back_translate),
    )
    given = gather(None if recipe is None else as_path(recipe), settings)
    if stopped_by := run.train(inputs, given, as_path(out), started):
        raise KeyboardInterrupt if stopped_by == signal.SIGINT else SystemExit(128 + stopped_by)
    return Translator.load(as_path(out))


def _as_paths(name: str, given: _Path | Sequence[_Path]) -> list[Path]:
    paths = [given] if isinstance(given, str | PathLike | ParallelCorpus) else list(given)
    if not all(isinstance(one, str | PathLike) for one in paths):
        raise UserError(f"{name} must be the path of a file, or a list of them.")
    return list(map(as_path, paths))


def _as_corpora(name: str, given: Corpora) -> list[ParallelCorpus]:
    corpora = list(given) if isinstance(given, list | tuple) else [given]
    if not corpora or not all(isinstance(one, ParallelCorpus) for one in corpora):
        raise UserError(
            f"{name} must be a ParallelCorpus or a list of them, as from ParallelCorpus.from_files(source, "
            "target) or ParallelCorpus.from_pairs(pairs)."
        )
    return corpora  # type: ignore[return-value]
