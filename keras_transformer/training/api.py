"""`train` for Python. Like the command, it gathers the inputs and the settings, and calls `run.train`."""

import signal
import time
from collections.abc import Sequence
from os import PathLike
from typing import Any

from keras_transformer.checks import as_path
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.errors import UserError
from keras_transformer.training import run
from keras_transformer.training.preparation import Inputs
from keras_transformer.training.recipe import gather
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
        **settings: those of the command's `--set`, such as `preset`, `steps` or `both_ways`.
    """
    started = time.monotonic()
    corpora, validation = _as_corpora("corpus", corpus), [] if valid is None else _as_corpora("valid", valid)
    if not isinstance(parent, str | PathLike | None):
        raise UserError(f"parent is a {type(parent).__name__}. Save it, and give the path of its folder.")
    excluded = [exclude] if isinstance(exclude, str | PathLike) else exclude
    inputs = Inputs(
        corpora,
        weights,
        validation,
        hold_out_of=[] if validation else corpora,
        exclude=list(map(as_path, excluded)),
        parent=None if parent is None else as_path(parent),
    )
    given = gather(None if recipe is None else as_path(recipe), settings)
    if stopped_by := run.train(inputs, given, as_path(out), started):
        raise KeyboardInterrupt if stopped_by == signal.SIGINT else SystemExit(128 + stopped_by)
    return Translator.load(as_path(out))


def _as_corpora(name: str, given: Corpora) -> list[ParallelCorpus]:
    corpora = list(given) if isinstance(given, list | tuple) else [given]
    if not corpora or not all(isinstance(one, ParallelCorpus) for one in corpora):
        raise UserError(
            f"{name} must be a ParallelCorpus or a list of them, as from ParallelCorpus.from_files(source, "
            "target) or ParallelCorpus.from_pairs(pairs)."
        )
    return corpora  # type: ignore[return-value]
