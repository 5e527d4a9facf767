"""The commands `corpus`, `train` and `demo`."""

import itertools
import math
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from keras_transformer.artifacts import read_manifest
from keras_transformer.cli import options
from keras_transformer.cli.startup import import_frameworks
from keras_transformer.cli.streams import json_line, utf8_stdout
from keras_transformer.data.corpus import ParallelCorpus, declared_languages
from keras_transformer.data.generated import generated_pairs
from keras_transformer.data.selection import CorpusSelection, choose_validation, find_split
from keras_transformer.errors import UserError
from keras_transformer.formats.languages import describe_direction
from keras_transformer.formats.report import Report
from keras_transformer.progress import counted, say
from keras_transformer.runtime import require_decoding

_DEMO_SENTENCES = 4
_VALIDATION = "Validation (by default, a slice of the corpus is held out)"


def corpus(
    source: options.Source = None,
    target: options.Target = None,
    corpora: options.Corpora = None,
    dataset: options.Dataset = None,
    languages: options.Languages = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    split: options.Split = "train",
) -> None:
    """Print a corpus's pairs as they are read, as JSON Lines. What was skipped, and why, goes to stderr."""
    if dataset:
        import_frameworks()
    opened = CorpusSelection(source, target, corpora, dataset, languages, encoding, columns).open(split)
    with utf8_stdout() as stdout:
        for parallel in opened:
            report = Report()
            count = blank = first_blank = 0
            for pair in parallel.read(report):
                stdout.write(json_line({"source": pair.source, "target": pair.target}))
                count += 1
                if not (pair.source and pair.target):
                    blank, first_blank = blank + 1, first_blank or pair.line
            stdout.flush()
            if blank:
                report.note(
                    f"Blank on a side, so dropped in training: {blank:,}, first on line {first_blank}."
                )
            say(f"{parallel.name}: {counted(count, 'pair')}{describe_direction(parallel.languages)}")
            for line in report.lines():
                say(f"  {line}")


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
    selection = CorpusSelection(source, target, corpora, dataset, languages, encoding, columns)
    stored = None  # the direction of the model to fine-tune
    if dataset or parent:
        import_frameworks()
    if parent:
        stored = tuple(read_manifest(parent).get("languages") or ()) or None

    opened, validation = selection.open_for(stored), []
    if valid_source or valid_corpus:
        validation = CorpusSelection(
            valid_source,
            valid_target,
            valid_corpus,
            languages=languages or declared_languages(opened),
            encoding=encoding,
            columns=columns if valid_corpus else None,
        ).open()
    if weight and (len(weight) != len(opened) or not all(0 < share < math.inf for share in weight)):
        raise UserError(f"Give one positive --weight for each corpus ({len(opened)}), or none.")

    import_frameworks()
    from keras_transformer.training import run
    from keras_transformer.training.preparation import Inputs
    from keras_transformer.training.recipe import gather

    flags = {"preset": preset, "steps": steps, "minutes": minutes, "save_every": save_every, "seed": seed}
    given = gather(recipe, assignments or (), flags)
    validation, hold_out_of = choose_validation(opened, validation, dataset)
    inputs = Inputs(opened, weight, validation, hold_out_of, exclude or (), encoding, parent)
    if stopped_by := run.train(inputs, given, out, started):
        raise typer.Exit(128 + stopped_by)  # how a shell reports death by that signal


def demo(
    source: options.Source = None,
    target: options.Target = None,
    corpora: options.Corpora = None,
    dataset: options.Dataset = None,
    languages: options.Languages = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    minutes: Annotated[float, typer.Option(metavar="M", help="How long to train.")] = 3,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to write. By default, a new folder in demo/.")
    ] = None,
) -> None:
    """Train, score, export, serve and translate over gRPC. With no corpus it needs no network."""
    import_frameworks()
    require_decoding()
    from keras_transformer.client import Client
    from keras_transformer.data.datasets import local_multi30k
    from keras_transformer.evaluation.scores import bleu_metric, score, translate_all
    from keras_transformer.server.app import Server
    from keras_transformer.training import recipe, run
    from keras_transformer.training.preparation import Inputs
    from keras_transformer.translator import Translator

    settings = {"preset": "tiny", "minutes": minutes, "valid_size": 300}
    given = recipe.gather(None, (), settings)
    out = out or next(path for n in itertools.count(1) if not (path := Path("demo", str(n))).exists())
    model_folder, base_path = out / "model", out / "export"
    if not (source or target or corpora or dataset):
        if copy := local_multi30k():
            say(f"Using Multi30k, English to German, from {copy}.")
            dataset = "multi30k/en-de"
        else:
            say("No local Multi30k: using a generated corpus of numbers and dates, English to German.")
            corpora, languages = [_write_generated(out / "generated.jsonl")], ("en", "de")
            given["vocab_size"] = 500
    opened = CorpusSelection(source, target, corpora, dataset, languages, encoding, columns).open()

    say("\n1. Train")
    validation, hold_out_of = choose_validation(opened, [], dataset)
    if stopped_by := run.train(Inputs(opened, None, validation, hold_out_of), given, model_folder):
        say(f"Add --out {shlex.quote(str(out))} to resume this demo.")
        raise typer.Exit(128 + stopped_by)

    with utf8_stdout() as stdout:
        say("\n2. Score")
        translator = Translator.load(model_folder)
        name, pairs = _unseen(opened, dataset, model_folder)
        sources, references = zip(*pairs, strict=True)
        bleu = bleu_metric(translator.languages and translator.languages[1], references)
        scores = score(translate_all(translator, sources, "Translating"), references, bleu)
        print(f"{scores}  on {len(pairs):,} {name}", file=stdout, flush=True)

        say("\n3. Export")
        say(f"Wrote {translator.export(base_path)}.")

        say("\n4. Serve, and translate over gRPC")
        with Server("demo", base_path) as server, Client(server.address, "demo") as client:
            for text, translation in zip(sources, client.translate(sources[:_DEMO_SENTENCES]), strict=False):
                print(f"   {text}\n-> {translation}", file=stdout)
        print(_next_steps(model_folder, base_path, sources[0]), file=stdout)


def _write_generated(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        lines = (json_line({"translation": {"en": en, "de": de}}) for en, de in generated_pairs(20_000))
        path.write_text("".join(lines), encoding="utf-8")
    return path


def _unseen(
    opened: list[ParallelCorpus], dataset: str | None, model_folder: Path
) -> tuple[str, list[tuple[str, str]]]:
    """Pairs to score the demo on, and what to call them: a test split, or else what training held out."""
    from keras_transformer.training.plan import RunFolder
    from keras_transformer.training.preparation import Prepared

    test = find_split(dataset, "test", opened[-1].languages) if dataset else None
    if test is not None:
        return f"test pairs of {dataset}", list(test)
    if held_out := Prepared(RunFolder(model_folder).data).all_validation():
        return "pairs held out of training", held_out
    return "training pairs, as the corpus is too small to hold any out", list(opened[0])


def _next_steps(model_folder: Path, base_path: Path, sentence: str) -> str:
    script = Path(sys.argv[0]).name != "__main__.py"
    command = shlex.quote(sys.argv[0]) if script else f"{shlex.quote(sys.executable)} -m keras_transformer"
    echo = f"echo {shlex.quote(sentence)} |"
    model, base = shlex.quote(str(model_folder)), shlex.quote(str(base_path))
    return f"""
Next, translate with this model:
  {echo} {command} translate {model}
Serve it, and call it from another terminal:
  {command} serve --model_name=demo --model_base_path={base}
  {echo} {command} translate demo --server localhost:8500
Train on real sentences, which are downloaded, or on your own:
  {command} demo --dataset multi30k/en-de
  {command} train --source train.en --target train.de --out runs/mine"""
