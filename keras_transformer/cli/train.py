"""`keras-transformer train`."""

import dataclasses
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keras_transformer.cli import options
from keras_transformer.cli.corpora import CorpusFlags
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.data.corpus import ParallelCorpus, declared_languages
from keras_transformer.errors import UserError

if TYPE_CHECKING:
    from keras_transformer.training.preparation import Inputs

_VALIDATION = "Validation (by default, a slice of the corpus is held out)"


def train(
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model folder to write, or to resume.")],
    source: options.Source = None,
    target: options.Target = None,
    corpora: options.Corpora = None,
    dataset: options.Dataset = None,
    languages: options.Languages = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    weight: Annotated[
        list[float] | None,
        typer.Option(metavar="W", help="Each corpus's share of a batch, in order.", rich_help_panel="Corpus"),
    ] = None,
    exclude: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="F", help="Never train on this file's pairs or lines.", rich_help_panel="Corpus"
        ),
    ] = None,
    valid_source: Annotated[Path | None, typer.Option(metavar="F", rich_help_panel=_VALIDATION)] = None,
    valid_target: Annotated[Path | None, typer.Option(metavar="F", rich_help_panel=_VALIDATION)] = None,
    valid_corpus: Annotated[
        list[Path] | None, typer.Option(metavar="F", help="Repeatable.", rich_help_panel=_VALIDATION)
    ] = None,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="tiny, small, base or big. By default, one that suits.")
    ] = None,
    parent: Annotated[
        Path | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model folder.")
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="How many updates to make.")] = None,
    minutes: Annotated[float | None, typer.Option(metavar="M", help="Fit the run to this time.")] = None,
    save_every: Annotated[int | None, typer.Option(metavar="N", help="Steps between checkpoints.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Of weights, batches and dropout.")] = None,
    recipe: Annotated[Path | None, typer.Option(metavar="F.toml", help="Settings, from a file.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting. Repeatable.")
    ] = None,
) -> None:
    """Train a translator. The same command again resumes the run."""
    started = time.monotonic()
    if (valid_source is None) != (valid_target is None):
        raise UserError("--valid-source and --valid-target go together. For one file, use --valid-corpus.")
    corpus_flags, stored = CorpusFlags(source, target, corpora, dataset, languages, encoding, columns), None
    if dataset or parent:
        import_frameworks()
    if parent:
        from keras_transformer.artifacts import read_manifest

        stored = tuple(read_manifest(parent).get("languages") or ()) or None

    opened, validation = corpus_flags.open_for(stored), []
    if valid_source or valid_corpus:
        direction, picked = languages or declared_languages(opened), columns if valid_corpus else None
        validation = CorpusFlags(
            valid_source, valid_target, valid_corpus, None, direction, encoding, picked
        ).open()
    if weight and (len(weight) != len(opened) or not all(0 < share < math.inf for share in weight)):
        raise UserError(f"Give one positive --weight for each corpus ({len(opened)}), or none.")

    import_frameworks()
    from keras_transformer.training import run
    from keras_transformer.training.recipe import gather

    flags = {"preset": preset, "steps": steps, "minutes": minutes, "save_every": save_every, "seed": seed}
    given = gather(recipe, assignments or (), flags)
    inputs = training_inputs(opened, validation, dataset, weight, exclude or [], encoding)
    if stopped_by := run.train(dataclasses.replace(inputs, parent=parent), given, out, started):
        raise typer.Exit(128 + stopped_by)


def training_inputs(
    corpora: list[ParallelCorpus],
    validation: list[ParallelCorpus],
    dataset: str | None,
    weights: list[float] | None = None,
    exclude: list[Path] | None = None,
    encoding: str | None = None,
) -> "Inputs":
    """Without validation files, a data set (the last corpus) brings its split; the rest give a slice."""
    from keras_transformer.training.preparation import Inputs

    hold_out_of = [] if validation else list(corpora)
    if dataset and not validation:
        from keras_transformer.data.datasets import MissingSplit

        try:
            validation = [ParallelCorpus.from_dataset(dataset, "validation", languages=corpora[-1].languages)]
            hold_out_of.pop()
        except MissingSplit:
            pass
    return Inputs(corpora, weights, validation, hold_out_of, exclude or (), encoding)
